"""From an operator's options to the engine of an embedding or reranking model."""

from functools import partial

import torch

from tokenport_server.engine.encoding import EncodingEngine, Input
from tokenport_server.errors import StartupError, explained
from tokenport_server.fallback.embedding_model import Encoder
from tokenport_server.files.recipe import Recipe
from tokenport_server.hardware import choose_device, count_threads, dtype_name
from tokenport_server.heap import release_memory
from tokenport_server.options import EngineInfo, EngineOptions
from tokenport_server.startup.capacity import choose_context

_CPU_STEP_TOKENS = 1024  # more is no faster, and is longer for a small request to wait
_GPU_STEP_TOKENS = 16_384


def start_encoder(options: EngineOptions, recipe: Recipe) -> tuple[EncodingEngine, EngineInfo]:
    """Load the model, or raise StartupError."""
    device = choose_device(options.device)
    torch.set_num_threads(threads := options.threads or count_threads())
    shortage = "for the model. Free some, or serve a smaller one."
    with explained(f"The {recipe.kind} model in {options.path}", str(device), shortage):
        encoder = Encoder(options, recipe, device, threads)
        release_memory()  # of the layers that were replaced
        if encoder.fused:
            torch.set_num_threads(1)  # the kernels have their own threads
        output_size = encoder([Input([1, 2], [0, 0])]).shape[1]
        vocab_size = encoder.model.get_input_embeddings().weight.shape[0]
    if recipe.kind == "reranking" and output_size != 1:
        raise StartupError(f"{options.path} is a classifier with {output_size} labels. A reranker has one.")

    own_limits = [limit for limit in (recipe.max_tokens, encoder.max_positions) if limit]
    info = EngineInfo(
        device=str(device),
        dtype=dtype_name(encoder.model.dtype),
        runner="encoder",
        context_length=choose_context(options.context_length or min(own_limits, default=None), encoder.max_positions),
        vocab_size=vocab_size,
        kv_cache_tokens=0,
        kv_cache_bytes=0,
        output_size=output_size,
    )
    tokens = options.step_tokens or (_CPU_STEP_TOKENS if device.type == "cpu" else _GPU_STEP_TOKENS)
    inputs = (options.max_sequences or tokens) if encoder.can_pad else 1
    return EncodingEngine(partial(_encode, encoder), tokens, inputs), info


def _encode(encoder: Encoder, inputs: list[Input]) -> list[bytes | None]:
    values = encoder(inputs).cpu()
    sound = values.isfinite().all(1).tolist()
    return [row.tobytes() if fine else None for row, fine in zip(values.numpy(), sound, strict=True)]
