"""The engine: requests go in, and each step's token events come out."""

import itertools
import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait

from llguidance import LLMatcher

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.engine.constraint import Grammars
from tokenport_server.engine.messages import EngineStats, Finish, PromptRead, TokenEvent, TokenMade, TokenRequest
from tokenport_server.engine.scheduler import Limits, Scheduler
from tokenport_server.engine.sequence import Job, Sequence
from tokenport_server.engine.step import NO_TOKEN, Chunk, Outcome, Runner

logger = logging.getLogger(__name__)

Events = list[tuple[int, TokenEvent]]  # each with its request's id


class Engine:
    """For one thread. A failure ends every open choice of its request, even before the prompt is read."""

    def __init__(self, runner: Runner, limits: Limits, grammars: Grammars | None = None) -> None:
        self._grammars = grammars or Grammars((), ())
        self._compiling: dict[int, tuple[TokenRequest, Future[LLMatcher]]] = {}
        self._masking = ThreadPoolExecutor(1, "masks")
        self._runner = runner
        self._blocks = limits.blocks
        self._steps = self._step_tokens = 0
        self._cache_tokens = limits.blocks * BLOCK_SIZE
        self._sequence_ids = itertools.count()
        self._jobs: dict[int, Job] = {}
        self._events: Events = []
        self.scheduler = Scheduler(limits, runner.release)

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._events or self._compiling)

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            waiting=len(scheduler.waiting) + len(self._compiling),
            running=len(scheduler.running),
            blocks_used=self._blocks - scheduler.pool.free,
            blocks=self._blocks,
            steps=self._steps,
            step_tokens=self._step_tokens,
            preemptions=scheduler.preemptions,
        )

    def add(self, request_id: int, request: TokenRequest) -> None:
        if request.grammar:
            self._compiling[request_id] = request, self._grammars.compile(request.grammar)
        else:
            self._begin(request_id, request, None)

    def _begin(self, request_id: int, request: TokenRequest, matcher: LLMatcher | None) -> None:
        choices = {
            choice: Sequence(next(self._sequence_ids), request, choice, request.prompt + made)
            for choice, made in request.choices.items()
        }
        if not choices:
            return
        for sequence in choices.values() if matcher or request.thought_budget else ():
            sequence.constraint = self._grammars.constraint(matcher, request.thought_budget)
            for token in request.choices[sequence.choice]:
                sequence.constraint.accept(token)
        job = Job(request_id, choices, len(request.prompt), scores=[] if request.score_prompt else None)
        self._jobs[request_id] = job
        needed = len(request.prompt) + max(request.max_tokens, *map(len, request.choices.values()))
        if needed > self._cache_tokens:  # it would block the queue for good
            self._fail(job, f"The request needs {needed:,} tokens; the KV cache holds {self._cache_tokens:,}.")
        else:
            self.scheduler.enqueue(next(iter(choices.values())), job)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        """End a request, or one choice of it, with no event. What has ended already is ignored."""
        if request_id in self._compiling:
            request, _ = self._compiling[request_id]
            for index in list(request.choices) if choice is None else [choice]:
                request.choices.pop(index, None)
        job = self._jobs.get(request_id)
        if job is None:
            return
        if choice is None:
            for sequence in list(job.choices.values()):
                self._close(job, sequence)
        elif choice in job.choices:
            self._close(job, job.choices[choice])
            reader = next(iter(job.choices.values()), None)
            if (
                reader
                and not job.read
                and reader not in self.scheduler.running
                and reader not in self.scheduler.waiting
            ):
                self.scheduler.enqueue(reader, job)

    def step(self) -> Events:
        if self._compiling:
            self._begin_compiled()
        if chunks := self.scheduler.plan():
            self._steps += 1
            self._run(chunks)
        events, self._events = self._events, []
        return events

    def _begin_compiled(self) -> None:
        """With nothing else to do, wait a moment for the next grammar: not long, since commands may come."""
        if not self._jobs:
            wait([next(iter(self._compiling.values()))[1]], timeout=0.005)
        for request_id, (request, compiled) in list(self._compiling.items()):
            if compiled.done():
                del self._compiling[request_id]
                self._begin(request_id, request, compiled.result())

    def _run(self, chunks: list[Chunk]) -> None:
        # Both llguidance and the model release the interpreter lock, so masks are made while the model runs.
        constrained = any(chunk.sequence.constraint for chunk in chunks)
        masks = self._masking.submit(_masks, chunks) if constrained else None
        try:
            self._runner.forward(chunks)
            outcomes = self._runner.sample(masks.result() if masks else {})
        except Exception:
            if masks:
                wait([masks])  # a matcher is for one thread at a time
            if len(chunks) == 1:
                logger.exception("The model failed on a request")
                self._fail(self.scheduler.running[chunks[0].sequence], "The model failed on this request.")
                return
        else:
            for chunk, outcome in zip(chunks, outcomes, strict=True):
                if job := self.scheduler.running.get(chunk.sequence):  # else it failed with a sibling
                    self._record(job, chunk, outcome)
            return
        # Halve the step until the chunk at fault is alone. This also gets a step past a lack of memory.
        for half in chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]:
            if alive := [chunk for chunk in half if chunk.sequence in self.scheduler.running]:
                self._run(alive)

    def _record(self, job: Job, chunk: Chunk, outcome: Outcome) -> None:
        sequence, token = chunk.sequence, outcome.token
        request = sequence.request
        constraint = sequence.constraint
        if constraint and token is not None:
            if token != NO_TOKEN:
                constraint.accept(token)
            if constraint.error:
                self._fail(job, constraint.error, "grammar_error")
                return
        if token == NO_TOKEN:
            self._fail(job, "The model gave logits that are not numbers, or that allow no token.")
            return
        self.scheduler.advance(chunk)
        self._step_tokens += chunk.end - chunk.start
        if job.scores is not None:
            job.scores += outcome.scores if token is None else outcome.scores[:-1]
        if token is None:
            return
        if not job.read:
            self._share_prompt(job)

        left = request.max_tokens - sequence.made
        finish: Finish | None
        if left > 0:
            sequence.tokens.append(token)
            finish = "stop" if token in request.stop_tokens else "length" if left == 1 else None
            event = TokenMade(sequence.choice, token, outcome.scores[-1] if outcome.scores else None, finish)
        else:
            event = TokenMade(sequence.choice, None, finish="length")
        if constraint and constraint.complete and left > 0 and event.finish != "stop":
            event.finish = None
            self._events.append((job.id, event))
            event = TokenMade(sequence.choice, None, finish="stop")
        self._events.append((job.id, event))
        if event.finish:
            self._close(job, sequence)

    def _share_prompt(self, job: Job) -> None:
        """The prompt's blocks are in the prefix cache now. The other choices go next, while that is so."""
        self._events.append((job.id, PromptRead(job.cached_tokens, job.scores)))
        job.read, job.scores = True, None
        for sibling in list(job.choices.values())[1:]:
            self.scheduler.enqueue(sibling, job)

    def _fail(self, job: Job, message: str, finish: Finish = "error") -> None:
        for sequence in list(job.choices.values()):
            self._events.append((job.id, TokenMade(sequence.choice, None, finish=finish, error=message)))
            self.scheduler.pool.distrust(sequence)
            self._close(job, sequence)

    def _close(self, job: Job, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        del job.choices[sequence.choice]
        if not job.choices:
            del self._jobs[job.id]


def _masks(chunks: list[Chunk]) -> dict[int, bytes]:
    """For the constrained chunks that draw a token. Those masks see to `min_tokens`, and to `ignore_eos`."""
    masks = {}
    for index, chunk in enumerate(chunks):
        sequence, stop_tokens = chunk.sequence, chunk.sequence.request.stop_tokens
        if sequence.constraint and chunk.end == len(sequence.tokens):
            mask = sequence.constraint.mask(stop_tokens, may_stop=sequence.made >= sequence.request.min_tokens)
            if mask is not None:
                masks[index] = mask
    return masks
