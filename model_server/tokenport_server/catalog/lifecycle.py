"""Loads, holds and unloads the listed models, as a `Residency` plans. All of it runs on one event loop."""

import asyncio
import gc
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field

from tokenport_server.catalog.load_failure import load_failure
from tokenport_server.catalog.residency import Limits, Residency, State
from tokenport_server.errors import MemoryShortage, Reason, RequestError, StartupError
from tokenport_server.heap import release_memory
from tokenport_server.text.model import ServedModel

log = logging.getLogger(__name__)

Loader = Callable[[], Awaitable[ServedModel]]


@dataclass
class _Entry:
    name: str
    load: Loader
    model: ServedModel | None = None
    life: asyncio.Task[None] | None = None  # from the start of a load to the end of the unload
    leave: asyncio.Event = field(default_factory=asyncio.Event)
    waiters: dict[asyncio.Future[ServedModel], float] = field(default_factory=dict)  # each with when it came
    failure: Exception | None = None  # of the last load


class Lifecycle:
    """Every name given to it must be one of the loaders'."""

    def __init__(
        self, loaders: Mapping[str, Loader], limits: Limits, starting: bool, on_end: Callable[[str], None]
    ) -> None:
        """If it is `starting`, there is no service until `started`. `on_end` is told of each engine that goes."""
        self._entries = {name: _Entry(name, load) for name, load in loaders.items()}
        self._residency = Residency(loaders, limits)
        self._on_end = on_end
        self._starting = starting
        self._timer: asyncio.TimerHandle | None = None
        self._closed = self._draining = False
        self._drained = asyncio.Event()
        self._was_serving = self.serving
        self.serving_changed = asyncio.Event()

    @property
    def serving(self) -> bool:
        return not (self._starting or self._draining or all(slot.owed for slot in self._residency.slots.values()))

    def state(self, name: str) -> State:
        return self._residency.slots[name].state

    def model(self, name: str) -> ServedModel | None:
        return self._entries[name].model

    def update(self, name: str, model: ServedModel) -> None:
        """A loaded model has changed, on the engine that it had."""
        entry = self._entries[name]
        if entry.model and entry.model.backend is model.backend:
            entry.model = model

    @asynccontextmanager
    async def starting(self, name: str) -> AsyncIterator[ServedModel]:
        """Load and hold a model as a part of the server's start. Raises StartupError."""
        entry = self._entries[name]
        try:
            async with self._hold(entry) as model:
                yield model
        except RequestError as error:
            raise entry.failure or StartupError(str(error)) from None

    def started(self) -> None:
        self._starting = False
        self._advance()

    def use(self, name: str) -> AbstractAsyncContextManager[ServedModel]:
        """Wait for a model, which then stays loaded until the block ends."""
        entry, slot = self._entries[name], self._residency.slots[name]
        if not self.serving:
            raise _unavailable("The server is shutting down." if self._draining else "The model is loading.")
        if slot.state is State.FAILED and time.monotonic() < slot.retry_at:
            raise load_failure(name, entry.failure)
        return self._hold(entry)

    def load(self, name: str) -> AbstractAsyncContextManager[ServedModel]:
        """Like `use`, even for a model that has just failed."""
        slot = self._residency.slots[name]
        slot.retry_at, slot.too_large = 0, False
        return self._hold(self._entries[name])

    async def unload(self, name: str) -> None:
        slot, life = self._residency.slots[name], self._entries[name].life
        slot.owed, slot.dismissed = False, slot.state in (State.LOADING, State.LOADED)
        self._advance()
        if life:
            await asyncio.wait([life])

    async def drain(self) -> None:
        """Refuse new requests, and return once the open ones have ended."""
        self._draining = True
        self._advance()
        await self._drained.wait()

    async def close(self) -> None:
        self._closed = self._draining = True
        self._advance()
        lives = [entry.life for entry in self._entries.values() if entry.life]
        for life in lives:
            life.cancel()
        await asyncio.gather(*lives, return_exceptions=True)

    @asynccontextmanager
    async def _hold(self, entry: _Entry) -> AsyncIterator[ServedModel]:
        turn: asyncio.Future[ServedModel] = asyncio.get_running_loop().create_future()
        entry.waiters[turn] = time.monotonic()
        try:
            self._advance()
            yield await turn
        finally:
            # A caller can leave in the very moment that it is admitted, so the future says whether it was.
            if turn.done() and not turn.cancelled() and not turn.exception():
                self._residency.released(entry.name, time.monotonic())
            entry.waiters.pop(turn, None)
            self._advance()

    def _in_use(self) -> bool:
        return any(entry.waiters or self._residency.slots[name].open for name, entry in self._entries.items())

    def _advance(self) -> None:
        """Called after anything has happened."""
        if self.serving != self._was_serving:
            self._was_serving = self.serving
            self.serving_changed.set()
        if self._draining and (self._starting or not self._in_use()):
            self._drained.set()
        if self._timer:
            self._timer.cancel()
        if self._closed:
            for entry in self._entries.values():
                for turn in _take_waiters(entry):
                    turn.set_exception(_unavailable("The server is shutting down."))
            return
        now = time.monotonic()
        since = {name: next(iter(entry.waiters.values())) for name, entry in self._entries.items() if entry.waiters}
        plan = self._residency.plan(sorted(since, key=since.__getitem__), now)
        for name in plan.admit:
            entry = self._entries[name]
            assert entry.model
            for turn in _take_waiters(entry):
                self._residency.admitted(name, now)
                turn.set_result(entry.model)
        for name in plan.unload:
            self._entries[name].leave.set()
        if plan.load:
            entry = self._entries[plan.load]
            entry.leave.clear()
            entry.life = asyncio.create_task(self._live(entry))
        if plan.wake_at < math.inf:
            self._timer = asyncio.get_running_loop().call_later(plan.wake_at - now, self._advance)

    async def _live(self, entry: _Entry) -> None:
        """A task of its own, so that no caller takes the load with it when it leaves."""
        try:
            model = await entry.load()
        except Exception as error:
            self._fail(entry, error)
        else:
            await self._keep(entry, model)
            del model
            gc.collect()  # its text layer is in cycles, and the collector counts objects, not a tokenizer's megabytes
            release_memory()
        self._advance()

    async def _keep(self, entry: _Entry, model: ServedModel) -> None:
        if not self._starting:
            log.info("Loaded %s.", entry.name)
        entry.model = model
        self._residency.loaded(entry.name, time.monotonic())
        self._advance()
        endings = [asyncio.create_task(model.backend.lost()), asyncio.create_task(entry.leave.wait())]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for ending in endings:
                ending.cancel()
            entry.model, self._residency.slots[entry.name].state = None, State.UNLOADING
            self._on_end(entry.name)
            if not (entry.leave.is_set() or self._closed):  # killing an engine that hangs in a driver can take long
                self._residency.slots[entry.name].owed = True
                self._advance()
            await model.backend.close()
        if entry.leave.is_set():
            log.info("Unloaded %s.", entry.name)
            self._residency.unloaded(entry.name)
        else:
            log.error("The engine of %s has stopped, and will be started again.", entry.name)
            self._residency.lost(entry.name, time.monotonic())

    def _fail(self, entry: _Entry, error: Exception) -> None:
        entry.failure = error
        if not self._residency.failed(entry.name, time.monotonic(), isinstance(error, MemoryShortage)):
            log.info("%s does not fit beside the loaded models, so one of them will make way.", entry.name)
            return
        if not self._starting:
            bug = None if isinstance(error, StartupError) else error
            log.error("%s could not be loaded. %s", entry.name, error, exc_info=bug)
        for turn in _take_waiters(entry):
            turn.set_exception(load_failure(entry.name, error))


def _take_waiters(entry: _Entry) -> list[asyncio.Future[ServedModel]]:
    waiters, entry.waiters = entry.waiters, {}
    return [turn for turn in waiters if not turn.done()]


def _unavailable(message: str) -> RequestError:
    return RequestError(message, reason=Reason.UNAVAILABLE)
