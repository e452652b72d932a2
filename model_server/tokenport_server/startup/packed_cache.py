"""A CPU's fused decoder is packed and checked once. Later starts map it, and import none of transformers' models.

A file is used only with the weights, options, code, libraries and processor that it was made with. A fault here costs
only the time of a first start.
"""

import logging
import os
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from msgspec.structs import asdict

from tokenport_server.decoder.reader import Orders
from tokenport_server.errors import one_line
from tokenport_server.files.fingerprint import fingerprint, identity, settings_paths, short_digest, weight_paths
from tokenport_server.files.packed import PackedFile
from tokenport_server.hardware import free_memory
from tokenport_server.options import SIZING_OPTIONS, EngineOptions
from tokenport_server.startup.loaded import Facts, Loaded, adapter_setter
from tokenport_server.startup.tiers import code_digest

if TYPE_CHECKING:
    from tokenport_server.decoder.cpu_program import Program

_log = logging.getLogger(__name__)

# With any other option set, a model is not run on the fused decoder in one process, or more than its files shapes it.
_PLAIN_OPTIONS = {
    *("path", "device", "dtype", "quantize", "runner", "engine", "repeatable", "kv_cache_dtype", "trust_remote_code"),
    *SIZING_OPTIONS,
}


@dataclass(frozen=True)
class _Header:
    """It is pickled. Like numba's cache beside it, the folder is trusted as the user's own code is."""

    facts: Facts
    program: "Program"  # without its arena
    orders: Orders
    context_length: int | None  # that was asked for


class PackedCache:
    """One model's place in the cache. Make it before anything reads the model. No method raises."""

    def __init__(self, options: EngineOptions, device: torch.device, threads: int) -> None:
        self._options, self._device, self._threads = options, device, threads
        self._file: PackedFile | None = None
        defaults = asdict(EngineOptions(path=options.path))
        changed = {name for name, value in asdict(options).items() if value != defaults[name]}
        plain = changed <= _PLAIN_OPTIONS and options.runner in (None, "fused")
        if not (options.packed_cache_bytes and plain and device.type == "cpu"):
            return
        try:
            self._sources = self._identities()
            self._file = PackedFile(_model_digest(options), short_digest(code_digest()))
        except Exception:  # what is wrong with a model is for the full load to explain
            _log.debug("This model has no place in the cache of packed models.", exc_info=True)

    def load(self) -> Loaded | None:
        if not (self._file and os.path.exists(self._file.path)):
            return None
        try:
            return self._load(self._file)
        except Exception as error:
            _log.warning(f"The packed model in {self._file.path} is not used: {_cause(error)}")
            return None

    def save(self, loaded: Loaded) -> bool:
        """Whether it was saved."""
        if not (self._file and loaded.packed):
            return False
        program, orders = loaded.packed
        try:
            if self._identities() != self._sources:
                raise ValueError("the model's files have changed meanwhile")
            header = _Header(
                loaded.facts, replace(program, arena=program.arena[:0]), orders, self._options.context_length
            )
            self._file.write(program.arena, pickle.dumps(header), self._options.packed_cache_bytes or 0)
        except Exception as error:
            _log.warning(
                f"The next start will be as slow, since the packed model cannot be kept in {self._file.path.parent}: "
                f"{_cause(error)}"
            )
            return False
        return True

    def _load(self, file: PackedFile) -> Loaded | None:
        from tokenport_server.decoder.cpu import CpuDecoder

        if file.needed_memory() > free_memory(self._device):
            return None
        arena, pickled = file.read()
        header: _Header = pickle.loads(pickled)
        facts = header.facts
        if facts.shaped_by_context and header.context_length != self._options.context_length:
            return None
        assert facts.description
        model = CpuDecoder(facts.description, replace(header.program, arena=arena), self._threads)
        return Loaded(model, adapter_setter(model, facts.description, header.orders), facts)

    def _identities(self) -> list[object]:
        checkpoint = Path(self._options.path)
        return list(map(identity, [*settings_paths(checkpoint), *weight_paths(checkpoint)]))


def _model_digest(options: EngineOptions) -> str:
    checkpoint = Path(options.path)
    code = [file.read_bytes().hex() for file in sorted(checkpoint.glob("*.py"))] if options.trust_remote_code else None
    processor = dict(torch.cpu.get_capabilities()), os.environ.get("NUMBA_CPU_FEATURES")
    return fingerprint(checkpoint) + short_digest(code, options.dtype, options.quantize, processor)


def _cause(error: Exception) -> str:
    return f"{error.strerror}." if isinstance(error, OSError) and error.strerror else one_line(error)
