"""Sends the deltas of a caller's many calls in one message, which costs both sides far less than a message for each.

Everything else about a call stays on its own stream: its refusal, its end, its deadline and its cancellation.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import RequestError
from tokenport_server.rpc.status import Context

_MOVED = pb.GenerateStreamResponse(moved=pb.Moved())
_MOST_UNCOLLECTED = 2**13  # events. What a call leaves on a feed outlasts it, so past that no call joins.


class _Feed:
    def __init__(self) -> None:
        self.writers: dict[int, FeedWriter] = {}  # of the calls that are on it, by number
        self.collected = asyncio.Event()  # replaced with each batch
        self._batch = pb.FeedResponse()
        self._filled = asyncio.Event()

    def takes(self, number: int) -> bool:
        return number not in self.writers and len(self._batch.calls) < _MOST_UNCOLLECTED

    def add(self, number: int, event: pb.GenerateStreamResponse) -> None:
        self._batch.calls.append(number)
        self._batch.events.append(event.SerializeToString())
        self._filled.set()

    async def collect(self) -> pb.FeedResponse:
        """The calls that one step woke all run before this does, so a batch holds the whole step."""
        await self._filled.wait()
        self._filled.clear()
        self.collected.set()
        batch, self._batch, self.collected = self._batch, pb.FeedResponse(), asyncio.Event()
        return batch


class FeedWriter:
    """Writes one call's events, each to its own stream or to its feed. A `moved` event marks every switch."""

    def __init__(self, context: Context, feeds: dict[str, _Feed], feed_id: str, number: int) -> None:
        self._context = context
        self._feeds, self._feed_id, self._number = feeds, feed_id, number
        self._feed: _Feed | None = None
        self._begun = False
        self._batch_of: dict[int, asyncio.Event] = {}  # by choice: set once its last delta has been collected
        self.slow = False

    async def write(self, event: pb.GenerateStreamResponse) -> None:
        if self.slow or not event.HasField("delta"):
            self.leave()
        elif not self._begun:  # a first token takes the shortest way
            self._begun = True
        elif feed := self._feed or await self._join():
            # One delta for each choice in a batch. A caller that falls behind gets longer deltas, and no backlog.
            # If the feed has ended, this waits until the caller cancels the call, or it is cut off as stalled.
            index = event.delta.index
            if collected := self._batch_of.get(index):
                await collected.wait()
            self._batch_of[index] = feed.collected
            return feed.add(self._number, event)
        await self._context.write(event)

    def leave(self) -> None:
        if feed := self._feed:
            self._feed = None
            del feed.writers[self._number]
            feed.add(self._number, _MOVED)

    async def _join(self) -> _Feed | None:
        feed = self._feeds.get(self._feed_id)
        if feed is None or not feed.takes(self._number):
            return None
        self._feed, feed.writers[self._number] = feed, self
        await self._context.write(_MOVED)
        return feed


class Feeds:
    """The open feeds of one port."""

    def __init__(self) -> None:
        self._open: dict[str, _Feed] = {}

    async def serve(self, context: Context) -> None:
        request = await context.read()
        if request is grpc.aio.EOF or not (feed_id := request.id) or feed_id in self._open:
            raise RequestError("A feed needs an id of its own.", field="id")
        feed = self._open[feed_id] = _Feed()
        try:
            while request is not grpc.aio.EOF:
                for number in request.slow_calls:
                    if writer := feed.writers.get(number):
                        writer.slow = True
                await context.write(await feed.collect())
                request = await context.read()
        finally:
            del self._open[feed_id]

    @contextmanager
    def writer(self, context: Context) -> Iterator[FeedWriter | Context]:
        """For a call that names no feed, this is its own stream."""
        named = next(
            (str(value) for name, value in context.invocation_metadata() or () if name == "tokenport-feed"), ""
        )
        if not named:
            yield context
            return
        feed_id, _, number = named.rpartition("/")
        if not (number.isdecimal() and len(number) <= 18):
            raise RequestError("The metadata `tokenport-feed` must be a feed's id, a slash and the call's number.")
        writer = FeedWriter(context, self._open, feed_id, int(number))
        try:
            yield writer
        finally:
            writer.leave()
