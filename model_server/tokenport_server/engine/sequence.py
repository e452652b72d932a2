"""What an engine remembers of a request and of each of its choices."""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.engine.constraint import Constraint
from tokenport_server.engine.messages import Score, TokenRequest


@dataclass(slots=True, eq=False, weakref_slot=True)
class Sequence:
    """One choice. The cache holds `tokens[:computed]`; once the gap is closed, the next token is drawn."""

    id: int  # never used twice by an engine
    request: TokenRequest
    choice: int
    tokens: list[int]  # the prompt, then what has been made; only ever appended to
    computed: int = 0
    # Its block tables, which may reach past `computed`. Each step copies them, which is far faster from an array.
    blocks: MutableSequence[int] = field(default_factory=lambda: array("i"))
    window_blocks: MutableSequence[int] = field(default_factory=lambda: array("i"))
    window_start: int = 0  # the entries of `window_blocks` before this one have been given back
    room: int = 0  # the tokens that both tables reach
    # Its state slots, by the number of tokens that the state has read: `computed`, and those that steps will write.
    states: dict[int, int] = field(default_factory=dict)
    landmarks: frozenset[int] = frozenset()  # the lengths at which another prompt is likely to part from it
    latest_snapshot: int = 0  # the length at its last snapshot that is not at a landmark
    digests: list[bytes] = field(default_factory=list)  # of its first full blocks
    constraint: Constraint | None = None  # it has accepted all that was made
    embeddings: dict[bytes, Any] = field(default_factory=dict)  # of its images, by digest, as far as it has needed them

    @property
    def made(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def digest(self, index: int) -> bytes:
        """Names a full block by its tokens and images, all those before it, and the request's adapter and salt."""
        digests, request = self.digests, self.request
        while len(digests) <= index:
            start = len(digests) * BLOCK_SIZE
            last = digests[-1] if digests else sha256(f"salt{request.adapter}:".encode() + request.cache_salt).digest()
            digest = sha256(b"next" + last + array("i", self.tokens[start : start + BLOCK_SIZE]))
            for image in request.images:
                if start <= image.runs[0][0] < start + BLOCK_SIZE:
                    digest.update(image.digest + repr(image.runs).encode())
            digests.append(digest.digest())
        return digests[index]

    def span_around(self, end: int) -> tuple[int, int] | None:
        """The tokens that see each other both ways, if a chunk that ends here would part them."""
        runs = (run for image in self.request.images if image.both_ways for run in image.runs)
        return next((run for run in runs if run[0] < end < run[1]), None)


@dataclass(slots=True, eq=False)
class Job:
    """A request in progress. Its first open choice reads the prompt, and the others wait for that."""

    id: int
    choices: dict[int, Sequence]  # those still open
    cached_tokens: int  # the prompt's tokens that no step has had to compute
    scores: list[Score] | None  # the prompt's so far; None if no more are wanted
    read: bool = False
