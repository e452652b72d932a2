"""The LoRAs that an engine holds, and the slot that each has in its model."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path

import torch

from tokenport_server.errors import StartupError, one_line
from tokenport_server.weights.lora import LowRank, Shapes, read_lora

# Puts a LoRA's terms, which are by module, in one of a model's slots, from 1. Without any terms it frees the slot.
SetAdapter = Callable[[int, Mapping[str, LowRank]], None]


class Adapters:
    """For the engine's thread, between steps. Adapters with equal content share a slot and their cached prefixes."""

    def __init__(self, set_adapter: SetAdapter, shapes: Shapes, dtype: torch.dtype) -> None:
        self._set_adapter, self._shapes, self._dtype = set_adapter, shapes, dtype
        self._loads: Counter[str] = Counter()
        self.slots = {"": 0}  # by digest
        self._only: str | None = None
        self._terms: dict[int, dict[str, LowRank]] = {}  # by slot, for new weights: an adapter's files may be gone

    def take_over(self, other: "Adapters") -> None:
        """Hold what the same model held under its earlier weights."""
        for slot, terms in other._terms.items():
            self._set(slot, terms)
        self.slots.update(other.slots)
        self._loads.update(other._loads)

    def keep_to(self, path: str, *, applied: bool) -> None:
        """Run every request under one adapter, which may be `applied` to the model already, and take no others."""
        if not applied:
            self.slots[""] = self.slots[self.load(path)]
        self._only = path

    def load(self, path: str) -> str:
        """The digest that requests name the adapter by. Raises StartupError, and the others are unharmed."""
        if self._only:
            raise StartupError(
                f"The model, {self._only}, is itself an adapter. Serve its base, and give each with --adapter."
            )
        try:
            lora = read_lora(Path(path), self._shapes)
            if lora.digest not in self.slots:
                slot = next(slot for slot in count(1) if slot not in self.slots.values())
                self._set(slot, lora.terms)
                self.slots[lora.digest] = slot
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"The adapter in {path} cannot be loaded: {one_line(error)}") from error
        self._loads[lora.digest] += 1
        return lora.digest

    def unload(self, digest: str) -> None:
        """Undo one `load`."""
        self._loads[digest] -= 1
        if not self._loads[digest]:
            del self._loads[digest]
            self._set(self.slots.pop(digest), {})

    def _set(self, slot: int, terms: dict[str, LowRank]) -> None:
        terms = {name: LowRank(term.a.to(self._dtype), term.b.to(self._dtype)) for name, term in terms.items()}
        self._set_adapter(slot, terms)
        self._terms[slot] = terms
