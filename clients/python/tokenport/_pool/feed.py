"""Reads the deltas of many calls at one replica from one stream. gRPC's cost is by the message, whatever it holds."""

import asyncio
import itertools
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc

from tokenport._errors import TokenportError, UnavailableError
from tokenport._pool.waiting import Waiting
from tokenport.v1 import inference_pb2 as pb

_MOST_UNREAD = 256  # past that, a call goes back to its own stream, where gRPC's flow control holds the server back


class Feed:
    """It ends with its last call, since an open one would hold up a server that stops. Only for an event loop."""

    def __init__(self, stub: Any, metadata: Sequence[tuple[str, str]], waiting: Waiting) -> None:
        self.id = secrets.token_hex(16)
        self.waiting = waiting
        self.ended = False
        self._readers: dict[int, FeedReader] = {}
        self._numbers = itertools.count()
        self._call = stub.Feed(metadata=metadata)
        waiting.spawn(self._deal())

    def join(self) -> "FeedReader":
        number = next(self._numbers)
        reader = self._readers[number] = FeedReader(self, number)
        return reader

    def leave(self, number: int) -> None:
        self._readers.pop(number).wake()
        if not self._readers:
            self._end()

    async def _deal(self) -> None:
        """A batch is asked for only once the last has been dealt, so none can pile up on the way."""
        request = pb.FeedRequest(id=self.id)
        try:
            with suppress(grpc.RpcError, TokenportError, asyncio.InvalidStateError):  # the last: a write after the end
                await self._call.write(request)
                while batch := await self.waiting.read(self._call):
                    request = pb.FeedRequest()
                    for number, event in zip(batch.calls, batch.events, strict=False):
                        if reader := self._readers.get(number):
                            reader.unread.append(event)
                            reader.wake()
                            if len(reader.unread) == _MOST_UNREAD:
                                request.slow_calls.append(number)
                    await self._call.write(request)
        finally:
            self._end()

    def _end(self) -> None:
        self.ended = True
        self._call.cancel()
        for reader in self._readers.values():
            reader.wake()


class FeedReader:
    """Reads one call's events in order, from its own stream and from the feed. A `moved` event marks every switch."""

    def __init__(self, feed: Feed, number: int) -> None:
        self.metadata = ("tokenport-feed", f"{feed.id}/{number}")
        self.unread: list[bytes] = []  # still encoded: a parsed part of a batch would keep all of it in memory
        self._feed, self._number = feed, number
        self._on_feed = self._left = False
        self._arrival: asyncio.Future[None] | None = None

    async def read(self, call: Any) -> pb.GenerateStreamResponse | None:
        while True:
            if not self._on_feed:
                event = await self._feed.waiting.read(call)
            elif self.unread:
                event = pb.GenerateStreamResponse.FromString(self.unread.pop(0))
            elif self._left or self._feed.ended:
                raise UnavailableError("The stream that carried the answer has ended.", reason="UNAVAILABLE")
            else:
                self._arrival = asyncio.Future()
                await self._arrival
                continue
            if event is None or not event.HasField("moved"):
                return event
            self._on_feed = not self._on_feed

    def wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def leave(self) -> None:
        self._left = True
        self.unread.clear()
        self._feed.leave(self._number)
