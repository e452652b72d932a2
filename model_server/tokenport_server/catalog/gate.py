"""Keeps new requests back while the admin changes a model."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Gate:
    """A request is in the gate from before it gets its model until the engine has it, or until it ends.

    So while the gate is shut, the engine has every request that was promised the old weights. Nothing waits for a slow
    reader.
    """

    def __init__(self) -> None:
        self._turn = asyncio.Lock()  # first come, first served
        self._inside: set[object] = set()  # tasks
        self._empty = asyncio.Event()
        self._empty.set()

    @asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        task = asyncio.current_task()
        async with self._turn:
            self._inside.add(task)
            self._empty.clear()
        try:
            yield
        finally:
            self.leave(task)

    def leave(self, task: object) -> None:
        self._inside.discard(task)
        if not self._inside:
            self._empty.set()

    @asynccontextmanager
    async def shut(self) -> AsyncIterator[None]:
        async with self._turn:
            await self._empty.wait()
            yield
