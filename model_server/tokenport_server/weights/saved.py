"""A model's folder as a source of weights."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from tokenport_server.files.locating import stored_weights
from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.quantized import mxfp4
from tokenport_server.weights.quantized.quantization import Quantization, Saved
from tokenport_server.weights.source import ALL, Source, Stored, renamed

_MOST_MAPPED = 128 << 20  # bytes


def saved_source(folder: Path, quantization: Quantization | None) -> Source:
    saved = saved_tensors(folder)
    if quantization and quantization.name == mxfp4.NAME:
        saved = mxfp4.join_stacks(saved)
    elif quantization and quantization.read:
        saved = _quantized_modules(saved, quantization.read)
    return renamed(saved)


def saved_tensors(folder: Path) -> Source:
    """Just as the files have them."""
    names = stored_weights(folder)
    if not names:
        raise FileNotFoundError("it has no file named model.safetensors, or other weights")
    saved: dict[str, Stored] = {}
    for name in names:
        if name.endswith(".safetensors"):
            saved |= _Safetensors(folder / name).tensors()
        else:
            from transformers.modeling_utils import load_state_dict

            saved |= {key: Stored.of(tensor) for key, tensor in load_state_dict(str(folder / name)).items()}
    return saved


def by_module(saved: Source) -> dict[str, dict[str, Stored]]:
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, stored in saved.items():
        module, _, last = name.rpartition(".")
        modules[module][last] = stored
    return modules


class _Safetensors:
    """Maps its file anew now and then, since the pages that were read count as this process's memory until it does."""

    def __init__(self, path: Path) -> None:
        self._path, self._file, self._mapped = path, safe_open(path, "pt"), 0

    def tensors(self) -> Source:
        shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in self._file.keys()}  # noqa: SIM118
        readers = {name: partial(self._read, name) for name in shapes}
        return {name: Stored(partial(tuple, shapes[name]), read, read) for name, read in readers.items()}

    def _read(self, name: str, rows: Any) -> Tensor:
        if self._mapped > _MOST_MAPPED:
            self._file, self._mapped = safe_open(self._path, "pt"), 0
        whole = self._file.get_tensor(name)
        part = whole[rows] if whole.ndim else whole
        self._mapped += math.prod(part.shape) * part.itemsize
        return part


def _quantized_modules(saved: Source, read: Callable[[Saved], Quantized | None]) -> Source:
    """A module with more than a weight and a bias is the format's to read. Its shape is known only then."""
    modules = by_module(saved)

    @lru_cache(maxsize=2)  # pieces of a gate and of an up projection are read in turn
    def weight(module: str) -> Tensor | Quantized:
        tensors = {name: stored.widen(ALL) for name, stored in modules[module].items()}
        try:
            return read(tensors) or tensors["weight"]
        except KeyError as error:
            raise ValueError(f"{module} lacks its {error.args[0]}") from error

    def stored(module: str) -> Stored:
        return Stored(
            lambda: tuple(weight(module).shape),
            lambda rows: weight(module)[rows],
            lambda rows: weight(module)[rows].float(),
        )

    source = dict(saved)
    for module, tensors in modules.items():
        if tensors.keys() & {"qweight", "weight_packed", "weight_scale", "weight_scale_inv"}:
            for name in tensors.keys() - {"bias"}:
                del source[f"{module}.{name}"]
            source[f"{module}.weight"] = stored(module)
    return source
