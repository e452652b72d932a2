"""Tells an engine that has broken or hung from one that is merely busy, or has met a bad request."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from tokenport_server.engine.messages import EngineStats, TokenMade

_PROBE = -1  # no request has this id
_MOST_SECONDS_BETWEEN_PINGS = 1.0


class Engine(Protocol):
    """One that generates or one that encodes, each with its own requests and events."""

    @property
    def busy(self) -> bool: ...

    def stats(self) -> EngineStats: ...

    def add(self, request_id: int, request: Any) -> None: ...

    def cancel(self, request_id: int, choice: int | None = None) -> None: ...

    def step(self) -> list[tuple[int, Any]]: ...


class Probed:
    """An engine that blames a request for a failure only once something else has worked.

    After a sticky CUDA error every step fails. A trivial request then fails too, and `step` raises: the engine ends,
    and the requests that it would have blamed go on at another replica.
    """

    def __init__(self, engine: Engine, trivial_request: object) -> None:
        self._engine = engine
        self.add, self.cancel, self.stats = engine.add, engine.cancel, engine.stats
        self._trivial_request = trivial_request
        self._held: list[tuple[int, Any]] = []  # while it has any, the probe is in the engine

    @property
    def busy(self) -> bool:
        return self._engine.busy

    def step(self) -> list[tuple[int, Any]]:
        was_probing, events = bool(self._held), []
        for request_id, event in self._engine.step():
            if _failed(event):
                if request_id == _PROBE:
                    raise RuntimeError("The model fails even on a trivial request.")
                self._held.append((request_id, event))
                continue
            if self._held:
                events += self._held
                self._held = []
            if request_id != _PROBE:
                events.append((request_id, event))
        if events and was_probing:
            self._engine.cancel(_PROBE)
        if self._held and (events or not was_probing):
            self._engine.add(_PROBE, self._trivial_request)
        return events


def _failed(event: object) -> bool:
    return event.finish == "error" if isinstance(event, TokenMade) else bool(getattr(event, "error", ""))


class Pulse:
    """Pings an engine, which answers between two steps."""

    def __init__(self, ping: Callable[[], None], timeout: float) -> None:
        self._ping = ping
        self._interval = min(timeout / 4, _MOST_SECONDS_BETWEEN_PINGS)
        self._most_missed = math.ceil(timeout / self._interval)
        self._missed = 0

    def beat(self) -> None:
        self._missed = 0

    async def lasts_until(self, end: asyncio.Event) -> bool:
        """Pings are counted, not seconds, so that a machine that wakes from sleep does not blame its engine."""
        while self._missed < self._most_missed and not end.is_set():
            self._missed += 1
            self._ping()
            with suppress(TimeoutError):
                await asyncio.wait_for(end.wait(), self._interval)
        return end.is_set()
