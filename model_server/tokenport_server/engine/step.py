"""One planned step, and the protocol of whatever runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from tokenport_server.engine.messages import Score
from tokenport_server.engine.sequence import Sequence

NO_TOKEN = -1  # stands for a drawn token where the logits had NaN, or allowed nothing


@dataclass(slots=True)
class Chunk:
    """Compute `sequence.tokens[start:end]`, and return logits for the last `logit_rows` of them.

    A row whose next token is known scores that token. The row of the sequence's last token draws one.
    """

    sequence: Sequence
    start: int
    end: int
    logit_rows: int


@dataclass(slots=True)
class Outcome:
    """What a chunk's logits gave: a drawn token where the next one is unknown, and the scores asked for."""

    token: int | None
    scores: list[Score]


class Runner(Protocol):
    def forward(self, chunks: list[Chunk]) -> None:
        """Start the model on a step. On a GPU this returns before the step is done.

        If this or `sample` raises, the step's chunks are run again in smaller groups, to find the one at fault.
        """

    def sample(self, masks: Mapping[int, bytes]) -> list[Outcome]:
        """One outcome for each chunk. `masks` holds a bit for each allowed token, by the chunk's index."""

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has ended or was preempted."""
