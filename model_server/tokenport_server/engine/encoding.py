"""The engine of a model that reads each input once, and gives a vector or a score for it."""

import logging
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from tokenport_server.engine.messages import EngineStats

logger = logging.getLogger(__name__)

_FREE_PADDING = 8  # tokens for each input, which cost less than another step


class Input(Struct, array_like=True, gc=False):
    tokens: list[int]  # never empty
    types: list[int]  # which text of a pair each token is in
    pooled_from: int = 0  # the tokens before are a prompt, which pooling leaves out


class EncodeRequest(Struct, frozen=True, tag=True):
    inputs: list[Input]  # never empty
    tenant: bytes = b""


class Encoded(Struct, array_like=True, tag=2, gc=False):
    """One input's result. An error ends its whole request."""

    index: int
    values: bytes = b""  # float32
    error: str = ""


Encode = Callable[[list[Input]], list[bytes | None]]  # None for a result that is not all numbers


@dataclass
class _Job:
    inputs: list[Input]
    tenant: bytes
    waiting: list[int]  # indices of inputs, shortest first
    served: float  # tokens, counted on from the engine's clock at its arrival

    def length(self, index: int) -> int:
        return len(self.inputs[index].tokens)

    def longest_within(self, limit: int) -> int:
        at = bisect_right(self.waiting, limit, key=self.length) - 1
        return self.length(self.waiting[at]) if at >= 0 else 0

    def take(self, shortest: int, longest: int) -> int | None:
        at = bisect_right(self.waiting, longest, key=self.length) - 1
        return self.waiting.pop(at) if at >= 0 and self.length(self.waiting[at]) >= shortest else None


class EncodingEngine:
    """For one thread. A step is a rectangle: inputs of about one length, from any requests.

    Requests share the model by tokens. The one that has had least sets that length, so a small request is done
    in a few steps however much waits before it, and a large one goes on however many small ones come. Tenants take
    turns to go first, so the number of one's requests does not hold up another's.
    """

    def __init__(self, encode: Encode, step_tokens: int, step_inputs: int) -> None:
        self._encode = encode
        self._step_tokens = step_tokens  # with padding; a longer input gets a step to itself
        self._step_inputs = step_inputs
        self._jobs: dict[int, _Job] = {}
        self._clock = 0.0  # the tokens that a request would have had by now, had it always been here
        self._steps = self._tokens_read = 0

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def stats(self) -> EngineStats:
        waiting = sum(len(job.waiting) for job in self._jobs.values())
        return EngineStats(waiting=waiting, steps=self._steps, step_tokens=self._tokens_read)

    def add(self, request_id: int, request: EncodeRequest) -> None:
        job = self._jobs[request_id] = _Job(request.inputs, request.tenant, [], self._clock)
        job.waiting = sorted(range(len(request.inputs)), key=job.length)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        self._jobs.pop(request_id, None)

    def step(self) -> list[tuple[int, Encoded]]:
        events = self._run(self._plan()) if self._jobs else []
        self._jobs = {request_id: job for request_id, job in self._jobs.items() if job.waiting}
        return events

    def _plan(self) -> list[tuple[int, int]]:
        """The requests and indices of the next step's inputs."""
        tenants = sorted({job.tenant for job in self._jobs.values()})
        leader = tenants[self._steps % len(tenants)]
        turns = deque(
            sorted(
                self._jobs.items(), key=lambda item: (item[1].tenant != leader, item[1].served, len(item[1].waiting))
            )
        )
        first = turns[0][1]
        length = first.length(first.waiting[-1])
        width = max(job.longest_within(length + max(_FREE_PADDING, length // 4)) for _, job in turns)
        shortest = width - max(_FREE_PADDING, width // 4)
        room = min(self._step_inputs, max(1, self._step_tokens // width))
        picks: list[tuple[int, int]] = []
        while turns and len(picks) < room:
            request_id, job = turns.popleft()
            if (index := job.take(shortest, width)) is not None:
                picks.append((request_id, index))
                job.served += width
                turns.append((request_id, job))
        fewest = min(job.served for job in self._jobs.values())
        self._clock = max(self._clock + len(picks) * width / len(self._jobs), fewest)
        self._steps += 1
        self._tokens_read += len(picks) * width
        return picks

    def _run(self, picks: list[tuple[int, int]]) -> list[tuple[int, Encoded]]:
        try:
            results = self._encode([self._jobs[request_id].inputs[index] for request_id, index in picks])
        except Exception:
            if len(picks) == 1:
                logger.exception("The model failed on an input")
                return [self._fail(*picks[0], "The model failed")]
        else:
            return [
                (request_id, Encoded(index, values)) if values else self._fail(request_id, index, "The model gave NaN")
                for (request_id, index), values in zip(picks, results, strict=True)
            ]
        # Halves find the input at fault, and need less memory.
        return self._run(picks[: len(picks) // 2]) + self._run(picks[len(picks) // 2 :])

    def _fail(self, request_id: int, index: int, cause: str) -> tuple[int, Encoded]:
        self._jobs[request_id].waiting.clear()
        return request_id, Encoded(index, error=f"{cause} on the input at index {index}.")
