"""The LoRAs that requests can name. Each is loaded onto its parent's engine when it is first needed there."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokenport_server.catalog.load_lora import OnWeights, load_adapter, unload_adapter
from tokenport_server.catalog.residency import State
from tokenport_server.errors import StartupError
from tokenport_server.options import ModelOptions
from tokenport_server.text.model import ServedModel


@dataclass(eq=False)
class Lora:
    name: str
    parent: str
    path: str
    model: ServedModel | None = None  # while its parent's engine holds it
    on_weights: OnWeights | None = None
    failure: StartupError | None = None  # it is not read again for each request, which would hold up the engine
    open: int = 0  # requests that are using it
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)
    freed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def state(self) -> State:
        if self.loading.locked():
            return State.LOADING
        return State.LOADED if self.model else State.FAILED if self.failure else State.UNLOADED


class Loras:
    def __init__(self, models: Iterable[ModelOptions] = ()) -> None:
        """Raises StartupError."""
        self._parents = {options.name: options for options in models}
        self.listed: dict[str, Lora] = {}
        for options in self._parents.values():
            for name, path in options.adapters:
                self.add(name, options.name, path)

    def add(self, name: str, parent: str, path: str) -> Lora:
        if not name or name in self.listed or name in self._parents:
            raise StartupError(f"An adapter needs a name that no other model has, which {name[:100]!r} is not.")
        if not path:
            raise StartupError(f"The adapter {name[:100]!r} needs a path.")
        if parent not in self._parents:
            raise StartupError(f"{parent[:100]!r} is not a model here that takes adapters.")
        self.listed[name] = Lora(name, parent, path)
        return self.listed[name]

    def remove(self, lora: Lora) -> None:
        """No new request finds it. It is `freed` when its open ones have ended."""
        if self.listed.get(lora.name) is lora:
            del self.listed[lora.name]
        self._free_if_done(lora)

    @contextmanager
    def hold(self, lora: Lora) -> Iterator[None]:
        lora.open += 1
        try:
            yield
        finally:
            lora.open -= 1
            self._free_if_done(lora)

    async def attach(self, lora: Lora, parent: ServedModel) -> ServedModel:
        """For a caller that holds both. Raises StartupError."""
        async with lora.loading:
            if lora.failure:
                raise StartupError(str(lora.failure))
            if lora.model is None or lora.model.backend is not parent.backend:
                try:
                    lora.on_weights = await load_adapter(parent, self._parents[lora.parent], lora.name, lora.path)
                    lora.model = lora.on_weights(parent)
                except StartupError as error:
                    lora.failure = error
                    raise
            return lora.model

    def follow(self, name: str, parent: ServedModel) -> None:
        """A parent has new weights."""
        for lora in self.listed.values():
            if lora.parent == name and lora.model and lora.on_weights:
                lora.model = lora.on_weights(parent)

    def put_in_place(self, lora: Lora) -> None:
        """Of the listed one with its name, which its open requests keep."""
        old, self.listed[lora.name] = self.listed.get(lora.name), lora
        if old:
            self._free_if_done(old)

    def forget(self, parent: str) -> None:
        """A parent's engine has ended, and its adapters with it."""
        for lora in self.listed.values():
            if lora.parent == parent:
                lora.model = lora.on_weights = lora.failure = None

    def _free_if_done(self, lora: Lora) -> None:
        if not lora.open and self.listed.get(lora.name) is not lora:
            if lora.model:
                unload_adapter(lora.model)
            lora.model = None
            lora.freed.set()
