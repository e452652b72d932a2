"""Tells when the gateway has more work than its core can do, so that it takes no more."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICK_SECONDS = 0.05
_LATE_SECONDS = 0.15
_LATE_TICKS = 4  # in a row: one long pause, such as the collector's, is no overload


class Lag:
    """Each turn of the event loop serves every stream that has a delta, so a timer is as late as their tokens are."""

    def __init__(self) -> None:
        self._late_ticks = 0

    @property
    def overloaded(self) -> bool:
        return self._late_ticks >= _LATE_TICKS

    def note(self, seconds_late: float) -> None:
        self._late_ticks = self._late_ticks + 1 if seconds_late > _LATE_SECONDS else 0

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        ticks = asyncio.create_task(self._tick())
        try:
            yield
        finally:
            ticks.cancel()

    async def _tick(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            due = loop.time() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            self.note(loop.time() - due)
