"""Takes planned steps through a runner: one at a time, or each begun before the last one's tokens have come."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from typing import cast

from msgspec.structs import replace

from tokenport_server.engine.drafts import Drafter
from tokenport_server.engine.jobs import Jobs
from tokenport_server.engine.scheduler import Scheduler
from tokenport_server.engine.step import Chunk, DraftingRunner, Outcome, OverlappingRunner, Runner
from tokenport_server.errors import is_out_of_memory

logger = logging.getLogger(__name__)

_MEMORY_ADVICE = "Lower the server's --step-tokens or --kv-cache-size."


class LockStep:
    """A step is planned, run and recorded before the next."""

    def __init__(self, runner: Runner, scheduler: Scheduler, jobs: Jobs, drafter: Drafter) -> None:
        self._runner, self._scheduler, self._jobs, self._drafter = runner, scheduler, jobs, drafter
        self._masking = ThreadPoolExecutor(1, "masks")
        self.steps = self.drafted_tokens = self.accepted_tokens = 0
        self._warned_of_memory = False

    def step(self) -> None:
        if chunks := self._plan():
            self.steps += 1
            self._run(chunks)

    def _plan(self) -> list[Chunk]:
        chunks = self._scheduler.plan()
        for chunk, draft in self._drafter.propose(chunks):
            self._scheduler.add_draft(chunk, draft)
            self.drafted_tokens += len(chunk.draft)
        return chunks

    def _run(self, chunks: list[Chunk]) -> None:
        # Both llguidance and the model release the interpreter lock, so masks are made while the model runs.
        constrained = any(chunk.sequence.constraint for chunk in chunks)
        masks = self._masking.submit(self._masks, chunks) if constrained else None
        try:
            self._runner.forward(chunks)
            outcomes = self._runner.sample(masks.result() if masks else {})
        except Exception as error:
            if masks:
                wait([masks])  # a matcher is for one thread at a time
            if self._blame(chunks, error):
                return
        else:
            self._jobs.record(chunks, outcomes)
            self._follow_drafts(chunks)
            return
        self._run_halves(chunks)

    def _follow_drafts(self, chunks: list[Chunk]) -> None:
        """Where the drawn token is the drafted one, its row is computed already, and only needs to be sampled.

        So each token is drawn and recorded just as in a step of its own, and there is never anything to undo.
        """
        for offset in count():
            chunks = [
                chunk
                for chunk in chunks
                if offset < len(chunk.draft)
                and chunk.draft[offset] == chunk.sequence.tokens[-1]
                and chunk.sequence in self._scheduler.running
            ]
            if not chunks:
                return
            rows = [Chunk(chunk.sequence, chunk.end + offset, chunk.end + offset + 1, 1) for chunk in chunks]
            try:
                outcomes = cast(DraftingRunner, self._runner).sample_drafted(rows, self._masks(rows))
            except Exception:  # the next step computes these rows again, and finds the one at fault
                logger.exception("A draft could not be sampled")
                return
            self.accepted_tokens += len(rows)
            self._jobs.record(rows, outcomes)

    def _blame(self, chunks: list[Chunk], error: Exception) -> bool:
        """Fail the request of a step that raised, if nothing else can be the cause."""
        self._warn_of_memory(error)
        if len(chunks) > 1 or chunks[0].draft:
            return False
        if job := self._scheduler.running.get(chunks[0].sequence):
            logger.error("The model failed on a request", exc_info=error)
            short = is_out_of_memory(error)
            cause = f"ran out of memory on this request. {_MEMORY_ADVICE}" if short else "failed on this request."
            self._jobs.fail_in_model(job, f"The model {cause}")
        return True

    def _warn_of_memory(self, error: Exception) -> None:
        if is_out_of_memory(error) and not self._warned_of_memory:
            self._warned_of_memory = True
            logger.warning(f"A step ran out of memory. Such steps are run in parts, which is slow. {_MEMORY_ADVICE}")

    def _run_halves(self, chunks: list[Chunk]) -> None:
        """Halve a step until the chunk at fault is alone. This also gets a step past a lack of memory.

        It is not for an `except` block, where the traceback holds on to the failed step's tensors.
        """
        for half in chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]:
            if alive := [replace(chunk, draft=()) for chunk in half if chunk.sequence in self._scheduler.running]:
                self._run(alive)

    def _masks(self, chunks: list[Chunk]) -> dict[int, bytes]:
        """For the constrained chunks that draw a token. Those masks see to `min_tokens`, and to `ignore_eos`."""
        masks = {}
        for index, chunk in enumerate(chunks):
            sequence = chunk.sequence
            if sequence.constraint and chunk.end == len(sequence.tokens) and sequence in self._scheduler.running:
                request = sequence.request
                mask = sequence.constraint.mask(request.stop_tokens, may_stop=sequence.made >= request.min_tokens)
                if mask is not None:
                    masks[index] = mask
        return masks


class Overlapped(LockStep):
    """Keeps a device busy: the model starts on a step, then the last step is recorded, and then this one is sampled.

    Only the model's input is needed early, and the runner has that on the device. Masks and penalties see every token.
    No sequence changes until its step is recorded, so a step that was begun in vain is simply dropped.
    """

    _runner: OverlappingRunner
    _in_flight: tuple[list[Chunk], Callable[[], list[Outcome]]] | None = None

    def step(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            chunks = self._plan()
        else:  # a draft needs the last token on the host, so where one is likely, that token is waited for
            chunks = [] if self._drafter.would_draft(in_flight[0]) else self._scheduler.plan(after=in_flight[0])
        self.steps += bool(chunks)
        if any(chunk.draft for chunk in chunks):
            self._run(chunks)
            return
        begun = bool(chunks) and self._begin(chunks)
        if (in_flight and not self._land(*in_flight)) or not chunks:
            return
        if not (begun and self._start_sampling(chunks)):
            self._run_halves(chunks)

    def _begin(self, chunks: list[Chunk]) -> bool:
        try:
            self._runner.forward(chunks)
        except Exception as error:  # it is met again, and reported, when the chunk at fault runs alone
            self._warn_of_memory(error)
            return False
        return True

    def _start_sampling(self, chunks: list[Chunk]) -> bool:
        try:
            self._in_flight = chunks, self._runner.start_sampling(self._masks(chunks))
        except Exception as error:
            self._warn_of_memory(error)
            return False
        return True

    def _land(self, chunks: list[Chunk], fetch: Callable[[], list[Outcome]]) -> bool:
        """Record a step. False if it had to be run again, which spoils any step that was begun after it."""
        try:
            outcomes = fetch()
        except Exception:
            outcomes = None
        if outcomes is None:
            self._run_halves(chunks)
            return False
        self._jobs.record(chunks, outcomes)
        return True
