"""What an engine remembers of a request and of each of its choices."""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field

from tokenport_server.engine.constraint import Constraint
from tokenport_server.engine.messages import Score, TokenRequest


@dataclass(slots=True, eq=False, weakref_slot=True)
class Sequence:
    """One choice. The KV cache holds `tokens[:computed]`; once the gap is closed, the next token is drawn."""

    id: int  # never used twice by an engine
    request: TokenRequest
    choice: int
    tokens: list[int]  # the prompt, then what has been made; only ever appended to
    computed: int = 0
    # May reach past `computed`. Each step copies all of them, which numpy does far faster from an array.
    blocks: MutableSequence[int] = field(default_factory=lambda: array("i"))
    digests: list[bytes] = field(default_factory=list)  # of its first full blocks
    constraint: Constraint | None = None  # it has accepted all that was made

    @property
    def made(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


@dataclass(slots=True, eq=False)
class Job:
    """A request in progress. Its first open choice reads the prompt, and the others wait for that."""

    id: int
    choices: dict[int, Sequence]  # those still open
    cached_tokens: int  # the prompt's tokens that no step has had to compute
    scores: list[Score] | None  # the prompt's so far; None if no more are wanted
    read: bool = False
