"""The models and LoRAs that the operator listed: the one place where a request's model is looked up."""

import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tokenport_server.catalog.lifecycle import Lifecycle, Loader
from tokenport_server.catalog.load_failure import load_failure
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
        if lora := self._loras.listed.get(name):
            with self._loras.hold(lora):
                async with self._models.use(self._find(lora.parent)) as parent:
                    yield await self._attach(lora, parent)
        else:
            async with self._models.use(self._find(name)) as model:
                yield model

    async def load(self, name: str) -> Listing:
        """Load a model now, even one that has just failed."""
        if lora := self._loras.listed.get(name):
            lora.failure = None
            return await self._load_lora(lora)
        name = self._find(name)
        async with self._models.load(name):
            return self._listing(name)

    async def add_lora(self, name: str, parent: str, path: str) -> Listing:
        """List a LoRA and load it. One that cannot be loaded is not listed."""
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

    async def _load_lora(self, lora: Lora) -> Listing:
        """For the admin, who may be told all of why it fails."""
        with self._loras.hold(lora):
            async with self._models.use(self._find(lora.parent)) as parent:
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

    def _lora_listing(self, lora: Lora) -> Listing:
        return Listing(lora.name, lora.state, self._created, lora.model, lora.parent)

    def _listing(self, name: str) -> Listing:
        return Listing(name, self._models.state(name), self._created, self._models.model(name))

    def _find(self, name: str) -> str:
        if not name or name in self._names:
            return name or self._names[0]
        names = ", ".join([*self._names, *self._loras.listed])
        message = f"There is no model {name[:100]!r} here. The served models are: {names}."
        raise RequestError(message, "model", Reason.MODEL_NOT_FOUND)
