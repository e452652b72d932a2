"""Decides which tokens each step computes.

There is no prefill or decode phase. Each sequence has a gap between `computed` and its length, and a step
spends one budget on closing gaps, oldest running sequence first. Only the newest is ever preempted, so the
oldest always moves on, and no request starves.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from tokenport_server.engine.blocks import BLOCK_SIZE, BlockPool
from tokenport_server.engine.sequence import Job, Sequence
from tokenport_server.engine.step import Chunk

SCORED_ROWS = 256  # the most prompt rows with logits in one step: each is as wide as the vocabulary


@dataclass(frozen=True)
class Limits:
    blocks: int
    sequences: int  # in one step
    rows: int  # in one step
    prefix_caching: bool = True


class Scheduler:
    def __init__(self, limits: Limits, on_release: Callable[[Sequence], None]) -> None:
        self._limits = limits
        self._on_release = on_release
        self.pool = BlockPool(limits.blocks, limits.prefix_caching)
        self.waiting: OrderedDict[Sequence, Job] = OrderedDict()  # these hold no blocks
        self.running: dict[Sequence, Job] = {}  # oldest first

    def enqueue(self, sequence: Sequence, job: Job, *, first: bool = False) -> None:
        self.waiting[sequence] = job
        self.waiting.move_to_end(sequence, last=not first)

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        if self.running.pop(sequence, None):
            self.pool.release(sequence)
            self._on_release(sequence)

    def plan(self) -> list[Chunk]:
        """The next step. It is empty only when there is no work."""
        self._make_room()
        chunks = []
        rows, scored_rows = self._limits.rows, SCORED_ROWS
        running = iter(list(self.running.items()))
        while rows and (entry := next(running, None) or self._admit(may_score=scored_rows > 0)):
            sequence, job = entry
            start, length = sequence.computed, len(sequence.tokens)
            end = min(length, start + rows)
            if job.scores is not None and (scored := len(job.scores)) < len(sequence.request.prompt) - 1:
                # Row p scores token p + 1. A resumed choice's own tokens are not scored again.
                last = len(sequence.request.prompt) - 1 if sequence.made else length
                end = min(end, last, scored + scored_rows)
                logit_rows = max(0, end - scored)
                scored_rows -= logit_rows
            else:
                logit_rows = 1 if end == length else 0
            if end > start:
                chunks.append(Chunk(sequence, start, end, logit_rows))
                rows -= end - start
        # Neighbours with the same adapter share one pass over its weights.
        return sorted(chunks, key=lambda chunk: chunk.sequence.request.adapter)

    def advance(self, chunk: Chunk) -> None:
        """Record that a chunk's keys and values are in the cache."""
        chunk.sequence.computed = chunk.end
        if chunk.end // BLOCK_SIZE > chunk.start // BLOCK_SIZE:
            self.pool.publish(chunk.sequence, chunk.start)

    def _make_room(self) -> None:
        """Give each running sequence a slot for its newest token. A preempted one is computed again later."""
        for sequence in [each for each in self.running if len(each.tokens) > len(each.blocks) * BLOCK_SIZE]:
            while sequence in self.running and not self.pool.grow(sequence):
                newest, job = next(reversed(self.running.items()))
                self.remove(newest)
                self.enqueue(newest, job, first=True)

    def _admit(self, may_score: bool) -> tuple[Sequence, Job] | None:
        """Start the first waiting sequence if it fits. None overtakes it, or a long prompt could wait forever."""
        if not self.waiting or len(self.running) >= self._limits.sequences:
            return None
        sequence, job = next(iter(self.waiting.items()))
        reusable = len(sequence.tokens) - 1  # a draw needs the last row's logits
        if job.scores is not None:
            if not may_score:
                return None
            reusable = min(reusable, len(job.scores))
        # Leave each running sequence a block to grow into, or the newcomer would be preempted at once.
        if not self.pool.admit(sequence, reusable, spare=len(self.running)):
            return None
        self.running[sequence] = self.waiting.pop(sequence)
        job.cached_tokens = min(job.cached_tokens, sequence.computed)
        return sequence, job
