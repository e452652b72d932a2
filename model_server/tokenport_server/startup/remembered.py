"""A check at load that has passed need not run again, which spares the seconds that importing transformers takes.

A record holds no weights. It is used only with the files, options, code, libraries and processor that it was made with,
and only if the decoder then gives the very logits that the checked one gave. In any other case the check runs.
"""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from msgspec import json
from msgspec.structs import asdict
from platformdirs import user_cache_path

from tokenport_server.decoder.contract import PagedModel
from tokenport_server.decoder.reader import Reader
from tokenport_server.files.fingerprint import fingerprint
from tokenport_server.files.locating import read_settings
from tokenport_server.hardware import free_memory
from tokenport_server.options import SIZING_OPTIONS, EngineOptions
from tokenport_server.startup.loaded import Facts, Loaded, make_decoder
from tokenport_server.startup.probe import first_logits
from tokenport_server.startup.tiers import code_digest
from tokenport_server.weights.quantized.table import choose_quantization
from tokenport_server.weights.saved import saved_source

_log = logging.getLogger(__name__)

_LONGEST_HEADER = 10**8  # that safetensors reads
# With any other option set, a model is not read as `_rebuild` reads it, or is not run on the fused decoder.
_PLAIN_OPTIONS = {
    *("path", "device", "dtype", "quantize", "runner", "engine", "repeatable", "kv_cache_dtype"),
    *SIZING_OPTIONS,
}


@dataclass(frozen=True)
class _Record:
    facts: Facts
    answer: str


def recall(options: EngineOptions, device: torch.device, threads: int) -> Loaded | None:
    """Never raises: what is wrong with a model is for the full load to explain."""
    try:
        if not (file := _file(options, device)):
            return None
        seal, _, body = file.read_bytes().partition(b"\n")
        if seal != _seal(body):
            return None
        record = json.decode(body, type=_Record)
        return _rebuild(record, options, device, threads)
    except Exception:
        _log.debug("No earlier check of this model holds.", exc_info=True)
        return None


def remember(options: EngineOptions, device: torch.device, loaded: Loaded) -> None:
    """Never raises either. This replaces the model's KV cache, so it comes before the real one is made."""
    try:
        saved_quantized = loaded.facts.quantization and not options.quantize
        if loaded.facts.description and not saved_quantized and (file := _file(options, device)):
            body = json.encode(_Record(loaded.facts, _answer(loaded)))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(_seal(body) + b"\n" + body)
    except Exception:
        _log.debug("The check of this model cannot be remembered.", exc_info=True)


def _rebuild(record: _Record, options: EngineOptions, device: torch.device, threads: int) -> Loaded:
    facts, dtype = record.facts, getattr(torch, record.facts.dtype)
    assert facts.description
    if facts.parameters * dtype.itemsize > free_memory(device):
        raise MemoryError("its weights may not fit")
    quantization = choose_quantization(None, options.quantize, options.path)
    # torch's threads spin for each other after every small operation, and the server and gateway are starting too.
    torch.set_num_threads(max(threads - 1, 1))
    reader = Reader(saved_source(Path(options.path), None), device, dtype, quantization)
    loaded = Loaded(*make_decoder(facts.description, reader, threads), facts)
    if _answer(loaded) != record.answer:
        raise ValueError("its logits have changed")
    return loaded


def _answer(loaded: Loaded) -> str:
    logits = first_logits(cast(PagedModel, loaded.model), loaded.facts.vocab_size)
    return hashlib.sha256(logits.numpy().tobytes()).hexdigest()


def _file(options: EngineOptions, device: torch.device) -> Path | None:
    """Only on a CPU, whose kernels always give the same bits."""
    folder, defaults = Path(options.path), asdict(EngineOptions(path=options.path))
    changed = {name for name, value in asdict(options).items() if value != defaults[name]}
    plain = changed <= _PLAIN_OPTIONS and options.runner in (None, "fused") and any(folder.glob("*.safetensors"))
    if not (options.remember_check and plain and device.type == "cpu"):
        return None
    # The kernels check no bounds, so a tensor of another shape must never reach them: the headers give the shapes.
    headers = hashlib.sha256(b"".join(map(_header, sorted(folder.glob("*.safetensors"))))).hexdigest()
    name = f"{fingerprint(folder)}-{headers[:16]}-{options.dtype}-{options.quantize}"
    if "long_factor" in str(read_settings(folder / "config.json")):  # the context chooses a longrope's table
        name += f"-{options.context_length}"
    return user_cache_path("tokenport") / "checks" / name


def _header(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(min(int.from_bytes(stream.read(8), "little"), _LONGEST_HEADER))


def _seal(body: bytes) -> bytes:
    """Differs for a record that is damaged, or that was made by other code or on another processor."""
    digest = hashlib.sha256(body)
    digest.update(json.encode([code_digest(), dict(torch.cpu.get_capabilities())], order="sorted"))
    return digest.hexdigest().encode()
