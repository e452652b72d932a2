"""Tells when the gateway has more work than its core can do, so that it takes no more."""

import asyncio
from collections.abc import Callable

_TICK_SECONDS = 0.05
_LATE_SECONDS = 0.2  # as a moving average, since a tick that falls between two batches is on time even under load
_WEIGHT, _MOST_COUNTED_SECONDS = 0.25, 0.75  # so one pause, such as the collector's, is no overload however long
_FEW_REQUESTS = 32  # cannot fill a core, so the lateness has another cause, which a refusal would not cure


class Lag:
    """Each turn of the event loop serves every stream that has a delta, so a timer is as late as their tokens are."""

    def __init__(self, open_requests: Callable[[], int]) -> None:
        self._open_requests = open_requests
        self._seconds_late = 0.0

    @property
    def overloaded(self) -> bool:
        return self._seconds_late > _LATE_SECONDS and self._open_requests() > _FEW_REQUESTS

    def note(self, seconds_late: float) -> None:
        self._seconds_late += _WEIGHT * (min(seconds_late, _MOST_COUNTED_SECONDS) - self._seconds_late)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            due = loop.time() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            self.note(loop.time() - due)
