"""Answers that are read as they are made."""

from typing import Any, Self

import grpc

from tokenport import _results
from tokenport._errors import UnavailableError, typed_errors
from tokenport._results import Choice, Echo, Usage
from tokenport.v1 import inference_pb2 as pb


def cut_short() -> UnavailableError:
    return UnavailableError("The stream ended before its answer did.", reason="UNAVAILABLE")


class _StreamState:
    """What a stream knows, apart from how it waits."""

    request_id: str
    model: str
    seed: int

    def __init__(self, call: Any) -> None:
        self.echo: Echo | None = None
        """The prompt, if it was asked for. It arrives before the first piece."""
        self.usage: Usage | None = None
        """Set once the stream has been read to its end."""
        self._call = call
        self._open = True

    def _take(self, event: pb.GenerateStreamResponse | None) -> Choice | None:
        if event is None:
            self._open = False
            if self.usage is None:
                raise cut_short()
            return None
        match event.WhichOneof("event"):
            case "delta":
                return _results.choice(event.delta)
            case "accepted":
                accepted = event.accepted
                self.request_id, self.model, self.seed = accepted.request_id, accepted.model, accepted.seed
            case "echo":
                self.echo = _results.echo(event.echo)
            case "usage":
                self.usage = _results.usage(event.usage)
        return None

    def _cancel(self) -> None:
        self._open = False
        self._call.cancel()


class Stream(_StreamState):
    """The pieces of an accepted request's choices. Closing it, or leaving its `with`, stops the work."""

    def _read(self) -> Choice | None:
        with typed_errors():
            return self._take(next(self._call, None))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Choice:
        while self._open:
            if piece := self._read():
                return piece
        raise StopIteration

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()


class AsyncStream(_StreamState):
    """The pieces of an accepted request's choices. Closing it, or leaving its `async with`, stops the work."""

    async def _read(self) -> Choice | None:
        with typed_errors():
            event = await self._call.read()
        return self._take(None if event is grpc.aio.EOF else event)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Choice:
        while self._open:
            if piece := await self._read():
                return piece
        raise StopAsyncIteration

    async def close(self) -> None:
        self._cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancel()
