"""The models that the operator listed: the one place where a request's model is looked up, loaded and held."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tokenport_server.errors import MemoryShortage, Reason, RequestError, StartupError
from tokenport_server.rpc.load_failure import load_failure
from tokenport_server.rpc.loras import Lora, Loras
from tokenport_server.rpc.residency import Limits, Residency, State
from tokenport_server.text.model import ServedModel

log = logging.getLogger(__name__)

Loader = Callable[[], Awaitable[ServedModel]]


@dataclass(frozen=True)
class Listing:
    name: str
    state: State
    created: int
    model: ServedModel | None  # while it is loaded
    parent: str = ""  # of a LoRA


@dataclass
class _Entry:
    name: str
    load: Loader
    model: ServedModel | None = None
    life: asyncio.Task[None] | None = None  # from the start of a load to the end of the unload
    leave: asyncio.Event = field(default_factory=asyncio.Event)
    waiters: dict[asyncio.Future[ServedModel], float] = field(default_factory=dict)  # each with when it came
    failure: Exception | None = None  # of the last load


class Catalog:
    """Carries out the plans of a `Residency`. All of it runs on one event loop."""

    def __init__(
        self, loaders: Mapping[str, Loader], limits: Limits, preload: bool = False, loras: Loras | None = None
    ) -> None:
        """The first model is the default. With `preload`, there is no service until `start` has loaded it."""
        self._entries = {name: _Entry(name, load) for name, load in loaders.items()}
        self._loras = loras or Loras()
        self._residency = Residency(loaders, limits)
        self._residency.slots[next(iter(loaders))].owed = self._starting = preload
        self._created = int(time.time())
        self._timer: asyncio.TimerHandle | None = None
        self._closed = self._draining = False
        self._drained = asyncio.Event()
        self._was_serving = self.serving
        self.serving_changed = asyncio.Event()

    @property
    def serving(self) -> bool:
        return not self._draining and not all(slot.owed for slot in self._residency.slots.values())

    async def start(self) -> ServedModel | None:
        """Returns the preloaded model, if there is to be one. Raises StartupError."""
        if not self._starting:
            return None
        entry = self._find("")
        try:
            async with self._hold(entry) as model:
                for lora in list(self._loras.listed.values()):
                    with self._loras.hold(lora):
                        await self._loras.attach(lora, model)
                return model
        except RequestError as error:
            raise entry.failure or StartupError(str(error)) from None
        finally:
            self._starting = False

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
    async def use(self, name: str) -> AsyncIterator[ServedModel]:
        """Wait for a model, which then stays loaded until the block ends. An empty name means the default model."""
        if lora := self._loras.listed.get(name):
            with self._loras.hold(lora):
                async with self.use(lora.parent) as parent:
                    yield await self._attach(lora, parent)
            return
        entry = self._find(name)
        slot = self._residency.slots[entry.name]
        if not self.serving:
            raise _unavailable("The server is shutting down." if self._draining else "The model is loading.")
        if slot.state is State.FAILED and time.monotonic() < slot.retry_at:
            raise load_failure(entry.name, entry.failure)
        async with self._hold(entry) as model:
            yield model

    async def load(self, name: str) -> Listing:
        """Load a model now, even one that has just failed."""
        if lora := self._loras.listed.get(name):
            lora.failure = None
            return await self._load_lora(lora)
        entry = self._find(name)
        slot = self._residency.slots[entry.name]
        slot.retry_at, slot.too_large = 0, False
        async with self._hold(entry):
            return self._listing(entry)

    async def add_lora(self, name: str, parent: str, path: str) -> Listing:
        """List a LoRA and load it. One that cannot be loaded is not listed."""
        try:
            lora = self._loras.add(name, parent or next(iter(self._entries)), path)
        except StartupError as error:
            raise RequestError(str(error), "model") from None
        try:
            return await self._load_lora(lora)
        except BaseException:
            self._loras.remove(lora)
            raise

    async def _load_lora(self, lora: Lora) -> Listing:
        """For the admin, who may be told all of why it fails."""
        with self._loras.hold(lora):
            async with self.use(lora.parent) as parent:
                try:
                    await self._loras.attach(lora, parent)
                except StartupError as error:
                    raise RequestError(str(error), "adapter_path") from None
                return self._lora_listing(lora)

    async def _attach(self, lora: Lora, parent: ServedModel) -> ServedModel:
        try:
            return await self._loras.attach(lora, parent)
        except StartupError as error:
            log.error("%s could not be loaded. %s", lora.name, error)
            raise load_failure(lora.name, error) from None

    async def unload(self, name: str) -> Listing:
        """Return once the model's open requests have ended and its memory is free. A later request loads it again."""
        if lora := self._loras.listed.get(name):  # but a LoRA's name goes with it
            self._loras.remove(lora)
            await lora.freed.wait()
            return self._lora_listing(lora)
        entry = self._find(name)
        slot, life = self._residency.slots[entry.name], entry.life
        slot.owed, slot.dismissed = False, slot.state in (State.LOADING, State.LOADED)
        self._advance()
        if life:
            await asyncio.wait([life])
        return self._listing(entry)

    def listings(self) -> list[Listing]:
        """The default model first."""
        return [*map(self._listing, self._entries.values()), *map(self._lora_listing, self._loras.listed.values())]

    def _lora_listing(self, lora: Lora) -> Listing:
        return Listing(lora.name, lora.state, self._created, lora.model, lora.parent)

    def _listing(self, entry: _Entry) -> Listing:
        return Listing(entry.name, self._residency.slots[entry.name].state, self._created, entry.model)

    def _find(self, name: str) -> _Entry:
        if entry := self._entries.get(name or next(iter(self._entries))):
            return entry
        names = ", ".join([*self._entries, *self._loras.listed])
        message = f"There is no model {name[:100]!r} here. The served models are: {names}."
        raise RequestError(message, "model", Reason.MODEL_NOT_FOUND)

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
            self._loras.forget(entry.name)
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
