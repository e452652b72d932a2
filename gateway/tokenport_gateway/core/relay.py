"""Generation calls, whole or relayed as server-sent events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from starlette.types import Send

from tokenport import InvalidRequestError
from tokenport._pool import Generation
from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.errors import ApiError
from tokenport_gateway.core.keyed_pool import KeyedPool
from tokenport_gateway.core.watch import current_pace, note_error

T = TypeVar("T")
_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
)


class Encoder(ABC):
    """Writes one stream's events in a dialect. `prompt` is a position in the batch. Empty bytes send nothing."""

    media_type = b"text/event-stream; charset=utf-8"
    ping = b": ping\n\n"

    @abstractmethod
    def start(self, accepted: pb.Accepted) -> bytes: ...

    def begin(self, prompt: int, accepted: pb.Accepted) -> None:  # noqa: B027 (few need it)
        """Is told of each prompt, before `start`."""

    async def echo(self, prompt: int, echo: pb.Echo) -> AsyncIterator[bytes]:
        """An event at a time, since each may take megabytes."""
        yield b""

    @abstractmethod
    def delta(self, prompt: int, piece: pb.Choice) -> bytes: ...

    @abstractmethod
    def end(self, usage: pb.Usage) -> bytes: ...

    @abstractmethod
    def fail(self, error: ApiError) -> bytes | None:
        """None leaves the reply unfinished, which a client sees as a broken connection."""


@dataclass(frozen=True)
class Streamed:
    """What a handler returns to have its requests answered as one stream."""

    requests: Sequence[pb.GenerateRequest]
    encoder: Encoder


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Wait for all of the work. The first failure cancels the rest."""
    if len(work := list(work)) == 1:  # the usual case, which a task would only slow down
        return [await work[0]]
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def for_each_prompt(
    call: Callable[[pb.GenerateRequest], Awaitable[T]], requests: Sequence[pb.GenerateRequest]
) -> list[T]:
    """Where there are several, the refusal of a prompt names its index."""

    async def naming(index: int) -> T:
        try:
            return await call(requests[index])
        except InvalidRequestError as error:
            if len(requests) > 1 and error.field in ("prompt", "token_ids"):
                error.args = (f"prompt[{index}]: {error}",)
            raise

    return await all_of(map(naming, range(len(requests))))


def total(usages: Sequence[pb.Usage]) -> pb.Usage:
    return pb.Usage(**{name: sum(getattr(u, name) for u in usages) for name in pb.Usage.DESCRIPTOR.fields_by_name})


class Relay:
    """One streamed reply. A chunk costs a read, an encoding and a write: no task, queue or timer."""

    def __init__(self, encoder: Encoder, send: Send, explain: Callable[[Exception], ApiError]) -> None:
        self._encoder = encoder
        self._send = send
        self._explain = explain
        self._quiet = False

    async def run(self, pool: KeyedPool, requests: Sequence[pb.GenerateRequest], ping_seconds: float) -> None:
        """Raise a refusal while the status can still say so; after that, a failure is the stream's last event."""
        opened: list[Generation] = []

        async def begin(request: pb.GenerateRequest) -> Generation:
            opened.append(call := await pool.stream(request))
            return call

        try:
            calls = await for_each_prompt(begin, requests)
            for prompt, call in enumerate(calls):
                self._encoder.begin(prompt, call.accepted)
            headers = ((b"content-type", self._encoder.media_type), *_HEADERS)
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            pings = asyncio.create_task(self._ping(ping_seconds))
            try:
                await self._write(self._encoder.start(calls[0].accepted))
                usages = await all_of(self._forward(prompt, call) for prompt, call in enumerate(calls))
                last: bytes | None = self._encoder.end(total(usages))
            except Exception as error:
                failure = self._explain(error)
                note_error(failure.code)
                last = self._encoder.fail(failure)
            finally:
                pings.cancel()
            if last is not None:
                await self._send({"type": "http.response.body", "body": last})
        finally:
            for call in opened:
                call.cancel()

    async def _forward(self, prompt: int, call: Generation) -> pb.Usage:
        usage, pace = pb.Usage(), current_pace()
        while event := await call.read():
            kind = event.WhichOneof("event")
            if kind == "delta":
                piece = event.delta
                pace.tick((prompt, piece.index))
                await self._write(self._encoder.delta(prompt, piece))
            elif kind == "echo":
                async for data in self._encoder.echo(prompt, event.echo):
                    await self._write(data)
                    await asyncio.sleep(0)  # a write lets others run only once the caller has fallen behind
            elif kind == "usage":
                usage = event.usage
        return usage

    async def _write(self, data: bytes) -> None:
        if data:
            self._quiet = False
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _ping(self, seconds: float) -> None:
        while True:
            self._quiet = True
            await asyncio.sleep(seconds)
            if self._quiet:
                await self._write(self._encoder.ping)
