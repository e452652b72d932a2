"""A text model's modules have other names inside a vision wrapper, and an adapter may be trained on either class."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_PEFT = "base_model.model."  # begins each key of an adapter's file
# Where a wrapper keeps its text model's layers, and its head.
_WRAPPERS = {
    "model.language_model.": "lm_head",
    "model.text_model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "text_model.model.": "text_model.lm_head",
}


@dataclass(frozen=True)
class _Places:
    body: str = "model."
    head: str = "lm_head"

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        names = list(names)
        bodies = (body for body in _WRAPPERS if any(name.startswith(body) for name in names))
        return next((cls(body, _WRAPPERS[body]) for body in bodies), cls())

    def move(self, name: str, to: "_Places") -> str | None:
        if name.startswith(self.body):
            return to.body + name.removeprefix(self.body)
        if re.match(rf"({re.escape(self.head)}|lm_head)(\.|$)", name):
            return to.head + name.partition("lm_head")[2]
        return None if self.body in _WRAPPERS else name


def text_names(names: Iterable[str]) -> dict[str, str]:
    """What each of a model's tensors or modules is called in its text model alone. A tower's are left out."""
    names = list(names)
    places = _Places.of(names)
    return {name: moved for name in names if (moved := places.move(name, _Places()))}


class WrapperNames:
    """Translates between an adapter's names and its base's. None is for a tower, which no text goes through."""

    def __init__(self, adapter_keys: Iterable[str], base_names: Iterable[str]) -> None:
        self._adapter = _Places.of(key.removeprefix(_PEFT) for key in adapter_keys)
        self._base = _Places.of(base_names)
        self.differ = self._adapter != self._base

    def in_base(self, name: str) -> str | None:
        return self._adapter.move(name, self._base)

    def in_adapter(self, name: str) -> str | None:
        return self._base.move(name, self._adapter)

    def key_in_base(self, key: str) -> str | None:
        if not key.startswith(_PEFT):  # such as a prompt's embeddings
            return key
        name = self.in_base(key.removeprefix(_PEFT))
        return name and _PEFT + name
