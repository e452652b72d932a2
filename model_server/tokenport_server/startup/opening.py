"""From an engine's options to its checkpoint, and to a model that has passed the check at load."""

import logging
from contextlib import suppress
from pathlib import Path

import torch
from msgspec.structs import replace

from tokenport_server.errors import StartupError
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.fallback.gguf_checkpoint import GgufCheckpoint
from tokenport_server.fallback.peft_checkpoint import TunedCheckpoint
from tokenport_server.files.locating import is_gguf
from tokenport_server.hardware import dtype_name
from tokenport_server.options import EngineOptions
from tokenport_server.startup.capacity import choose_context
from tokenport_server.startup.choosing import load_verified
from tokenport_server.startup.parallel import load_parallel
from tokenport_server.startup.verified import Facts, Verified
from tokenport_server.weights.lora import linear_shapes, read_lora


def load_and_check(
    options: EngineOptions, device: torch.device, threads: int, lent: Checkpoint | None
) -> tuple[Verified, Facts]:
    logging.getLogger("bitsandbytes.autograd").setLevel(logging.ERROR)  # it warns at every int8 product
    checkpoint = lent or open_checkpoint(options)
    if isinstance(checkpoint, TunedCheckpoint):
        options = replace(options, dtype=checkpoint.served_dtype)
    choose_context(options.context_length, checkpoint.max_positions)  # a refusal need not wait for the weights
    verified = (load_parallel if options.tensor_parallel > 1 else load_verified)(checkpoint, options, device, threads)
    return verified, Facts(
        saved_dtype=dtype_name(checkpoint.dtype),
        parameters=checkpoint.parameters,
        max_positions=checkpoint.max_positions,
        linear_shapes=dict(linear_shapes(checkpoint.outline)),
        quantization=checkpoint.quantization.name if checkpoint.quantization else "",
        adapter_applied=isinstance(checkpoint, TunedCheckpoint),
    )


def open_checkpoint(options: EngineOptions) -> Checkpoint:
    """Unless that is a TunedCheckpoint, `options.adapter` is left for the caller to put in a slot."""
    base = (GgufCheckpoint if is_gguf(options.path) else Checkpoint)(
        options.path,
        trust_remote_code=options.trust_remote_code,
        random_weights=options.random_weights,
        quantize=options.quantize,
        attn_implementation=options.attn_implementation,
        device_map=options.device_map,
    )
    if not options.adapter:
        return base
    with suppress(StartupError):  # a plain LoRA runs beside the weights, on the base's own fastest path
        read_lora(Path(options.adapter), linear_shapes(base.outline))
        return base
    return TunedCheckpoint(base, Path(options.adapter), options)
