"""The models and LoRAs that the operator listed: the one place where a request's model is looked up."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from tokenport_server.backends.wire import SwapWeights
from tokenport_server.catalog.gate import Gate
from tokenport_server.catalog.lifecycle import Lifecycle, Loader
from tokenport_server.catalog.load_failure import load_failure
from tokenport_server.catalog.load_weights import find_weights, load_weights
from tokenport_server.catalog.loras import Lora, Loras
from tokenport_server.catalog.residency import Limits, State
from tokenport_server.errors import Reason, RequestError, StartupError
from tokenport_server.text.model import ServedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    name: str
    state: State
    created: int
    model: ServedModel | None  # while it is loaded
    parent: str = ""  # of a LoRA


class Catalog:
    def __init__(
        self,
        loaders: Mapping[str, Loader],
        limits: Limits,
        preload: bool | Sequence[str] = False,
        loras: Loras | None = None,
    ) -> None:
        """The first model is the default. There is no service until `start` has loaded those that `preload` names.

        True stands for the default model.
        """
        self._names = list(loaders)
        self._preloaded = self._names[:1] if preload is True else list(preload or ())
        self._loras = loras or Loras()
        self._gates = {name: Gate() for name in loaders}
        self._asleep: set[str] = set()
        self._updates: dict[str, SwapWeights] = {}  # the newest weights, which each later load gets too
        loaders = {name: partial(self._load_updated, name, load) for name, load in loaders.items()}
        self._models = Lifecycle(loaders, limits, bool(preload), self._loras.forget)
        self._created = int(time.time())
        self.serving_changed = self._models.serving_changed

    @property
    def serving(self) -> bool:
        return self._models.serving

    async def start(self) -> ServedModel | None:
        """Returns the model, if there is only one and it is preloaded. Raises StartupError."""
        for name in self._preloaded:
            async with self._models.starting(name) as model:
                for lora in [each for each in self._loras.listed.values() if each.parent == name]:
                    with self._loras.hold(lora):
                        await self._loras.attach(lora, model)
        self._models.started()
        return model if self._preloaded and len(self._names) == 1 else None

    async def drain(self) -> None:
        """Refuse new requests, and return once the open ones have ended."""
        await self._models.drain()

    async def close(self) -> None:
        await self._models.close()

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[ServedModel]:
        """Wait for a model, which then stays loaded until the block ends. An empty name means the default model."""
        lora = self._loras.listed.get(name)
        async with self._using(self._find(lora.parent if lora else name)) as model:
            if lora is None:
                yield model
                return
            if (lora := self._loras.listed.get(name)) is None:  # it may have been replaced or removed meanwhile
                raise self._not_found(name)
            with self._loras.hold(lora):
                yield await self._attach(lora, model)

    def handed_over(self) -> None:
        """The engine has this task's request, which therefore ends on the weights that it was promised."""
        for gate in self._gates.values():
            gate.leave(asyncio.current_task())

    async def load(self, name: str) -> Listing:
        """Load a model now, even one that is asleep or has just failed."""
        if lora := self._loras.listed.get(name):
            lora.failure = None
            return await self._load_lora(lora)
        name = self._find(name)
        gate = self._gates[name]
        async with gate.shut() if name in self._asleep else gate.passing(), self._models.load(name):
            self._asleep.discard(name)
            return self._listing(name)

    async def sleep(self, name: str) -> Listing:
        """Unload a model, and refuse requests for it until `load`."""
        if lora := self._loras.listed.get(name):
            raise RequestError(f"{name} is a LoRA. Put its parent to sleep, {lora.parent}.", "model")
        name = self._find(name)
        async with self._gates[name].shut():
            self._asleep.add(name)
        return await self.unload(name)

    async def update_weights(self, name: str, weights: str | SwapWeights) -> Listing:
        """From a path, or from a model in memory. If they are refused, all is as it was."""
        if name in self._loras.listed and isinstance(weights, str):
            return await self.add_lora(name, "", weights, replace=True)
        name = self._find(name)
        try:
            found = await find_weights(weights) if isinstance(weights, str) else weights
            # Once the engine has the order it carries it out, so a caller that leaves must not stop the rest.
            return await asyncio.shield(self._swap(name, found))
        except StartupError as error:
            raise RequestError(str(error), "path") from None

    async def add_lora(self, name: str, parent: str, path: str, replace: bool = False) -> Listing:
        """List a LoRA and load it. One that cannot be loaded is not listed, and does not `replace` another."""
        if old := self._loras.listed.get(name):
            if not replace:
                advice = "To replace it, set `replace`, or over HTTP `load_inplace`."
                raise RequestError(f"There is already a LoRA named {name!r}. {advice}", "model")
            if not path or parent not in ("", old.parent):
                raise RequestError(
                    f"To replace {name}, give the path of another LoRA for {old.parent}.", "adapter_path"
                )
            return await self._load_lora(Lora(name, old.parent, path), replacing=True)
        try:
            lora = self._loras.add(name, parent or self._names[0], path)
        except StartupError as error:
            raise RequestError(str(error), "model") from None
        try:
            return await self._load_lora(lora)
        except BaseException:
            self._loras.remove(lora)
            raise

    async def unload(self, name: str) -> Listing:
        """Return once the model's open requests have ended and its memory is free. A later request loads it again."""
        if lora := self._loras.listed.get(name):  # but a LoRA's name goes with it
            self._loras.remove(lora)
            await lora.freed.wait()
            return self._lora_listing(lora)
        name = self._find(name)
        await self._models.unload(name)
        return self._listing(name)

    def listings(self) -> list[Listing]:
        """The default model first."""
        return [*map(self._listing, self._names), *map(self._lora_listing, self._loras.listed.values())]

    @asynccontextmanager
    async def _using(self, name: str) -> AsyncIterator[ServedModel]:
        async with self._gates[name].passing():
            if name in self._asleep:
                raise RequestError(
                    f"The model {name!r} is asleep until the admin wakes it.", "model", Reason.MODEL_ASLEEP
                )
            async with self._models.use(name) as model:
                yield model

    async def _swap(self, name: str, weights: SwapWeights) -> Listing:
        async with self._gates[name].shut():
            # A model that is not loaded skips its last update, whose files may be gone.
            skipped = None if self._models.model(name) else self._updates.pop(name, None)
            try:
                async with self._models.load(name) as model:
                    model = await load_weights(model, weights)
                    self._models.update(name, model)
                    self._loras.follow(name, model)
            except Exception:
                if skipped:
                    self._updates[name] = skipped
                if skipped or name in self._asleep:
                    await self._models.unload(name)
                raise
            self._updates[name] = weights
            self._asleep.discard(name)
            log.info("%s has new weights, with the fingerprint %s.", name, model.fingerprint)
            return self._listing(name)

    async def _load_updated(self, name: str, load: Loader) -> ServedModel:
        model = await load()
        try:
            return await load_weights(model, self._updates[name]) if name in self._updates else model
        except BaseException:
            await model.backend.close()
            raise

    async def _load_lora(self, lora: Lora, replacing: bool = False) -> Listing:
        """For the admin, who may be told all of why it fails."""
        with self._loras.hold(lora):
            async with self._using(self._find(lora.parent)) as parent:
                try:
                    await self._loras.attach(lora, parent)
                except StartupError as error:
                    raise RequestError(str(error), "adapter_path") from None
                if replacing:
                    self._loras.put_in_place(lora)
                return self._lora_listing(lora)

    async def _attach(self, lora: Lora, parent: ServedModel) -> ServedModel:
        try:
            return await self._loras.attach(lora, parent)
        except StartupError as error:
            log.error("%s could not be loaded. %s", lora.name, error)
            raise load_failure(lora.name, error) from None

    def _lora_listing(self, lora: Lora) -> Listing:
        return Listing(lora.name, lora.state, self._created, lora.model, lora.parent)

    def _listing(self, name: str) -> Listing:
        state = self._models.state(name)
        if name in self._asleep and state in (State.UNLOADED, State.FAILED):
            state = State.ASLEEP
        return Listing(name, state, self._created, self._models.model(name))

    def _find(self, name: str) -> str:
        if not name or name in self._names:
            return name or self._names[0]
        raise self._not_found(name)

    def _not_found(self, name: str) -> RequestError:
        names = ", ".join([*self._names, *self._loras.listed])
        message = f"There is no model {name[:100]!r} here. The served models are: {names}."
        return RequestError(message, "model", Reason.MODEL_NOT_FOUND)
