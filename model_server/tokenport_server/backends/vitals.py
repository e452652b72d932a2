"""Tells an engine that has broken or hung from one that is merely busy, or has met a bad request."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from tokenport_server.engine.messages import EngineStats, TokenMade

_PROBE = -1  # no request has this id
_MOST_SECONDS_BETWEEN_PINGS = 1.0
_LEAST_LOAD = 0.02  # of one core; taking in pings is a hundredth of this
MOST_TIMEOUTS = 30  # a step that computes for so many timeouts is going round in circles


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
    """Pings an engine, which answers between two steps. Within a step, one on a CPU shows progress by computing.

    That says nothing of one on a GPU, whose host spins while it waits for a device that has hung.
    """

    def __init__(self, ping: Callable[[], None], timeout: float) -> None:
        self._ping = ping
        self._interval = min(timeout / 4, _MOST_SECONDS_BETWEEN_PINGS)
        self._most_idle = math.ceil(timeout / self._interval)
        self._least_work = timeout * _LEAST_LOAD
        self._missed = self._idle = 0  # pings since the last answer, and since the last progress
        self._cpu_seconds: list[float] = []  # of each rank, at the last progress

    def beat(self) -> None:
        self._missed = self._idle = 0

    async def lasts_until(self, end: asyncio.Event, cpu_seconds: Callable[[], list[float]] = list) -> bool:
        """Pings are counted, not seconds, so that a machine that wakes from sleep does not blame its engine."""
        while self._idle < self._most_idle and self._missed < self._most_idle * MOST_TIMEOUTS and not end.is_set():
            self._missed += 1
            self._idle += 1
            self._ping()
            with suppress(TimeoutError):
                await asyncio.wait_for(end.wait(), self._interval)
            if self._missed:
                self._note(cpu_seconds())
        return end.is_set()

    def _note(self, cpu_seconds: list[float]) -> None:
        """Every rank must have computed, since the others may spin while they wait for one that is frozen."""
        work = [now - before for now, before in zip(cpu_seconds, self._cpu_seconds, strict=False)]
        if self._missed == 1:
            self._cpu_seconds = cpu_seconds
        elif work and min(work) >= self._least_work:
            self._cpu_seconds, self._idle = cpu_seconds, 0
