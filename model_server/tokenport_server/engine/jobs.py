"""The requests in progress: how each begins and ends, and the events that its tokens make."""

import itertools

from tokenport_server.engine.constraint import Constraint
from tokenport_server.engine.messages import Finish, PromptRead, TokenEvent, TokenMade, TokenRequest
from tokenport_server.engine.scheduler import Scheduler
from tokenport_server.engine.sequence import Job, Sequence
from tokenport_server.engine.step import NO_TOKEN, Chunk, Outcome

Events = list[tuple[int, TokenEvent]]  # each with its request's id


class Jobs:
    """A failure ends every open choice of its request, even before the prompt is read."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._cache = scheduler, scheduler.cache
        self._sequence_ids = itertools.count()
        self.open: dict[int, Job] = {}
        self.events: Events = []  # not yet sent
        self.computed_tokens = 0

    def begin(self, request_id: int, request: TokenRequest, constraints: dict[int, Constraint]) -> None:
        """`constraints` is by choice, and may be empty."""
        choices = {
            choice: Sequence(
                next(self._sequence_ids), request, choice, request.prompt + made, constraint=constraints.get(choice)
            )
            for choice, made in request.choices.items()
        }
        if not choices:
            return
        job = Job(request_id, choices, len(request.prompt), scores=[] if request.score_prompt else None)
        self.open[request_id] = job
        needed = len(request.prompt) + max(request.max_tokens, *map(len, request.choices.values()))
        held = self._cache.most_tokens
        if needed > held:  # it would block the queue for good
            self.fail(job, f"The request needs {needed:,} tokens; the KV cache holds {held:,}.")
        else:
            self._scheduler.enqueue(next(iter(choices.values())), job)

    def cancel(self, request_id: int, choice: int | None) -> None:
        job, scheduler = self.open.get(request_id), self._scheduler
        if job is None:
            return
        if choice is None:
            for sequence in list(job.choices.values()):
                self._close(job, sequence)
        elif choice in job.choices:
            self._close(job, job.choices[choice])
            reader = next(iter(job.choices.values()), None)
            if reader and not job.read and reader not in scheduler.running and reader not in scheduler.waiting:
                scheduler.enqueue(reader, job)

    def record(self, chunks: list[Chunk], outcomes: list[Outcome]) -> None:
        running = self._scheduler.running
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            if job := running.get(chunk.sequence):  # else it has ended since the step was planned
                self._record(job, chunk, outcome)

    def fail(self, job: Job, message: str, finish: Finish = "error") -> None:
        for sequence in list(job.choices.values()):
            self.events.append((job.id, TokenMade(sequence.choice, None, finish=finish, error=message)))
            self._close(job, sequence)

    def fail_in_model(self, job: Job, message: str) -> None:
        """What the request has read or written in the cache may be spoiled, so no other gets it."""
        for sequence in job.choices.values():
            self._scheduler.distrust(sequence)
        self.fail(job, message)

    def _record(self, job: Job, chunk: Chunk, outcome: Outcome) -> None:
        sequence, token = chunk.sequence, outcome.token
        request = sequence.request
        constraint = sequence.constraint
        if constraint and token is not None:
            if token != NO_TOKEN:
                constraint.accept(token)
            if constraint.error:
                self.fail(job, constraint.error, "grammar_error")
                return
        if token == NO_TOKEN:
            self.fail_in_model(job, "The model gave logits that are not numbers, or that allow no token.")
            return
        self._cache.advance(chunk)
        self.computed_tokens += chunk.end - chunk.start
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
            self.events.append((job.id, event))
            event = TokenMade(sequence.choice, None, finish="stop")
        self.events.append((job.id, event))
        if event.finish:
            self._close(job, sequence)

    def _share_prompt(self, job: Job) -> None:
        """The prompt's blocks are in the prefix cache now. The other choices go next, while that is so."""
        self.events.append((job.id, PromptRead(job.cached_tokens, job.scores)))
        job.read, job.scores = True, None
        for sibling in list(job.choices.values())[1:]:
            self._scheduler.enqueue(sibling, job)

    def _close(self, job: Job, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        del job.choices[sequence.choice]
        if not job.choices:
            del self.open[job.id]
