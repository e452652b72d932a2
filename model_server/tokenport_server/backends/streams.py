"""Hands an engine's events to the requests that wait for them. All of it runs on one event loop."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from tokenport_server.backends.wire import Add, Cancel, Stepped
from tokenport_server.engine.encoding import Encoded, EncodeRequest
from tokenport_server.engine.messages import EngineStats, TokenEvent, TokenRequest
from tokenport_server.errors import Reason, RequestError


def lost_engine() -> RequestError:
    return RequestError("The model's engine has stopped.", reason=Reason.UNAVAILABLE)


class _Stream:
    def __init__(self, cancel: Callable[[int | None], None]) -> None:
        self._cancel = cancel
        self._events: list[Any] = []  # of the kind that its request makes
        self._arrived = asyncio.Event()
        self._lost = False

    def put(self, event: TokenEvent | Encoded) -> None:
        self._events.append(event)
        self._arrived.set()

    def lose(self) -> None:
        self._lost = True
        self._arrived.set()

    async def read(self) -> list[Any]:
        while not self._events:
            if self._lost:
                raise lost_engine()
            self._arrived.clear()
            await self._arrived.wait()
        events, self._events = self._events, []
        return events

    def stop(self, choice: int) -> None:
        self._cancel(choice)

    def close(self) -> None:
        self._cancel(None)


class Streams:
    """The open requests of one engine."""

    def __init__(self, send: Callable[[Add | Cancel], None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._open: dict[int, _Stream] = {}
        self.stats: EngineStats | None = None
        self._lost = False

    def open(self, request: TokenRequest | EncodeRequest) -> _Stream:
        if self._lost:
            raise lost_engine()
        request_id = next(self._ids)
        self._send(Add(request_id, request))
        stream = self._open[request_id] = _Stream(lambda choice: self._cancel(request_id, choice))
        return stream

    def deliver(self, step: Stepped) -> None:
        self.stats = step.stats
        for request_id, event in step.events:
            if stream := self._open.get(request_id):
                stream.put(event)

    def lose(self) -> None:
        """Fail every request, open or to come. Events that have arrived can still be read."""
        self._lost = True
        for stream in self._open.values():
            stream.lose()
        self._open.clear()

    def _cancel(self, request_id: int, choice: int | None) -> None:
        if request_id in self._open:
            self._send(Cancel(request_id, choice))
            if choice is None:
                del self._open[request_id]
