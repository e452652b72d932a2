"""The tiers under an engine's cache, and the identity that keeps one engine's blocks from any other."""

import hashlib
import json
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import cast

import torch
from msgspec import to_builtins
from msgspec.structs import asdict

import tokenport_server
from tokenport_server.decoder.contract import Capacity, PagedModel
from tokenport_server.engine.stores import FolderStore, HostStore
from tokenport_server.engine.tiers import LowerTiers
from tokenport_server.files.fingerprint import saved_settings, settings_paths, weight_paths, weights_digest
from tokenport_server.files.locating import ADAPTER_CONFIG
from tokenport_server.files.peft_adapter import adapter_weights_file
from tokenport_server.hardware import free_memory
from tokenport_server.options import SIZING_OPTIONS, EngineOptions
from tokenport_server.runners.copier import CacheCopier
from tokenport_server.startup.loaded import Loaded

_FOLDER_BYTES = 10**10
_LIBRARIES = (
    *("torch", "transformers", "safetensors", "gguf", "triton", "numba", "llvmlite"),
    *("bitsandbytes", "peft", "pillow"),
)
_PLACES = ("path", "adapter", "device")  # what is there counts instead


def lower_tiers(options: EngineOptions, device: torch.device, loaded: Loaded, capacity: Capacity) -> LowerTiers | None:
    """For a model whose cache is allocated."""
    host_bytes, folder = options.kv_cache_host_bytes, None
    if options.kv_cache_dir:
        identity = _identity(options, device, loaded, capacity)
        folder = FolderStore(Path(options.kv_cache_dir), options.kv_cache_dir_bytes or _FOLDER_BYTES, identity)
        if host_bytes is None and device.type == "cuda":
            host_bytes = free_memory(torch.device("cpu")) // 8
    if not (folder or host_bytes):
        return None
    copier = CacheCopier(cast(PagedModel, loaded.model), device)
    return LowerTiers(copier, HostStore(host_bytes) if host_bytes else None, folder)


def code_digest() -> str:
    """Of this server's source, and the versions of the libraries that compute."""
    digest = hashlib.sha256(json.dumps(list(map(_version, _LIBRARIES))).encode())
    for source in sorted(Path(tokenport_server.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _identity(options: EngineOptions, device: torch.device, loaded: Loaded, capacity: Capacity) -> bytes:
    """All that shapes a block's bytes, but for the tokens, images, adapter and tenant that its digest names."""
    checkpoint, facts = Path(options.path), loaded.facts
    settings = settings_paths(checkpoint)
    files = [] if options.random_weights else weight_paths(checkpoint)
    files += sorted(checkpoint.glob("*.py")) if options.trust_remote_code else []
    if options.adapter:
        settings.append(Path(options.adapter, ADAPTER_CONFIG))
        files.append(adapter_weights_file(Path(options.adapter)))
    parts = [
        weights_digest(files),
        list(map(saved_settings, settings)),
        {name: value for name, value in asdict(options).items() if name not in (*SIZING_OPTIONS, *_PLACES)},
        to_builtins(facts),  # its description has the rope's table, which the context length may choose
        bool(capacity.window_blocks),  # which says what layers a full block has
        _processor(device, facts.runner == "fused"),
        code_digest(),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


def _processor(device: torch.device, fused: bool) -> object:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu" and fused:
        from tokenport_server.kernels.cpu import compiler

        return compiler.X86, compiler.LANES, compiler.BYTE_PRODUCT
    return device.type, torch.backends.cpu.get_cpu_capability()


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return ""
