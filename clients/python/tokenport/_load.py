"""How both tiers keep large requests from crowding out small ones: in memory, and in their threads."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

NO_ROOM = "The server holds as many large requests as it has memory for. Try again shortly."
_SMALL = 2**16  # bytes: the number of such requests has its own limits
_LARGE = 2**18
# Parsing or tokenizing takes many times a text's size in memory, so large ones take turns.
_FOR_LARGE = ThreadPoolExecutor(1, "large-requests")


async def in_thread(size: int, work: Callable[[], T]) -> T:
    """Do work on `size` bytes. That of a small request never waits behind a large one's."""
    return await asyncio.get_running_loop().run_in_executor(_FOR_LARGE if size > _LARGE else None, work)


class ByteBudget:
    """The bytes of the requests in progress. It belongs to one event loop.

    A request may take a seventh of what the others leave, so large ones are refused long before smaller ones are. Any
    size fits while the others hold no more than an eighth.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._held = 0

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            self._held -= share.size


class Share:
    """One request's part of a budget."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self.size = 0

    def could_hold(self, size: int) -> bool:
        others, most = self._budget._held - self.size, self._budget._size
        return size <= _SMALL or others + 7 * min(size, most // 8) <= most

    def hold(self, size: int) -> bool:
        """Grow to `size` bytes in all, if there is room."""
        if fits := self.could_hold(size):
            self._budget._held += size - self.size
            self.size = size
        return fits
