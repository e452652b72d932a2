"""Answers that are read as they are made."""

from typing import Self

from tokenport import _results
from tokenport._pool import Generation, finish
from tokenport._results import Choice, Echo, Usage
from tokenport.v1 import inference_pb2 as pb


class _StreamState:
    """What a stream knows, apart from how it waits."""

    def __init__(self, generation: Generation, client: object) -> None:
        self._generation = generation
        self._client = client  # which disconnects once nothing refers to it
        self.request_id: str = generation.accepted.request_id
        self.model: str = generation.accepted.model
        self.seed: int = generation.accepted.seed
        self.fingerprint: str = generation.accepted.fingerprint
        self.echo: Echo | None = None
        """The prompt, if it was asked for. It arrives before the first piece."""
        self.usage: Usage | None = None
        """Set once the stream has been read to its end."""

    def __del__(self) -> None:
        self._cancel()

    async def _next_piece(self) -> Choice | None:
        while event := await self._generation.read():
            if piece := self._take(event):
                return piece
        return None

    def _take(self, event: pb.GenerateStreamResponse) -> Choice | None:
        match event.WhichOneof("event"):
            case "delta":
                return _results.choice(event.delta)
            case "echo":
                self.echo = _results.echo(event.echo)
            case "usage":
                self.usage = _results.usage(event.usage)
        return None

    def _cancel(self) -> None:
        self._generation.cancel()


class Stream(_StreamState):
    """The pieces of an accepted request's choices. Closing it, or leaving its `with`, stops the work."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Choice:
        if piece := finish(self._next_piece()):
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

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Choice:
        if piece := await self._next_piece():
            return piece
        raise StopAsyncIteration

    async def close(self) -> None:
        self._cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancel()
