"""From an operator's options to a runner that is ready for its first step."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.engine.step import Runner
from tokenport_server.errors import MemoryShortage, StartupError
from tokenport_server.models.checkpoint import Checkpoint, one_line
from tokenport_server.models.contract import Capacity
from tokenport_server.models.hardware import choose_device, count_threads, free_memory, is_out_of_memory
from tokenport_server.models.lora import linear_shapes
from tokenport_server.models.own_cache import OwnCacheModel
from tokenport_server.models.tuned import TunedCheckpoint
from tokenport_server.options import EngineInfo, EngineOptions
from tokenport_server.runners.adapters import Adapters
from tokenport_server.runners.capacity import choose_context, plan_capacity
from tokenport_server.runners.opening import open_checkpoint
from tokenport_server.runners.paged import PagedRunner
from tokenport_server.runners.parallel import load_parallel
from tokenport_server.runners.per_sequence import PerSequenceRunner
from tokenport_server.runners.sampler import Sampler
from tokenport_server.runners.warm_up import warm_up
from tokenport_server.runners.ways import Verified, load_verified


@dataclass(frozen=True)
class Started:
    runner: Runner
    info: EngineInfo
    capacity: Capacity
    prefix_caching: bool
    adapters: Adapters


def start_runner(
    options: EngineOptions, vocabulary: Callable[[], Vocabulary], lent: Checkpoint | None = None
) -> Started:
    """Load the model, or raise StartupError. `vocabulary` may block, and is called last."""
    device = choose_device(options.device)
    try:
        verified, capacity, adapters = _prepare(options, device, lent)
        token_bytes = verified.model.kv_bytes_per_token
    except StartupError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryShortage(
                f"Too little memory on {device}. Free some, lower --kv-cache-size, or serve a smaller model."
            ) from error
        place = "" if lent else f" in {options.path}"
        raise StartupError(f"The model{place} does not run: {one_line(error)}") from error

    info = EngineInfo(
        device=str(device),
        dtype=str(verified.dtype).removeprefix("torch."),
        quantization=verified.quantization,
        runner=verified.way,
        context_length=capacity.context_length,
        vocab_size=verified.vocab_size,
        kv_cache_tokens=capacity.blocks * BLOCK_SIZE,
        kv_cache_bytes=capacity.blocks * BLOCK_SIZE * token_bytes,
    )
    if device.type == "cpu" and verified.way == "fused":
        from tokenport_server.kernels.cpu.sampling import draw

        torch.set_num_threads(1)  # the decoder has its own threads
    else:
        from tokenport_server.kernels.sampling import draw
    sampler = Sampler(vocabulary(), draw)
    if isinstance(verified.model, OwnCacheModel):
        return Started(PerSequenceRunner(verified.model, sampler, adapters.slots), info, capacity, False, adapters)
    runner = PagedRunner(verified.model, sampler, adapters.slots)
    if device.type == "cuda":
        warm_up(runner, capacity)
    return Started(runner, info, capacity, True, adapters)


def _prepare(
    options: EngineOptions, device: torch.device, lent: Checkpoint | None
) -> tuple[Verified, Capacity, Adapters]:
    threads = options.threads or count_threads()
    torch.set_num_threads(threads)
    logging.getLogger("bitsandbytes.autograd").setLevel(logging.ERROR)  # it warns at every int8 product
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton and CUDA graphs use the current one
    checkpoint = lent or open_checkpoint(options)
    context = choose_context(options.context_length, checkpoint.max_positions)
    verified = (load_parallel if options.tensor_parallel > 1 else load_verified)(checkpoint, options, device, threads)
    if checkpoint.quantization:
        verified = replace(verified, quantization=checkpoint.quantization.name)
    model = verified.model
    adapters = Adapters(model, linear_shapes(checkpoint.outline), verified.dtype, device, fused=verified.way == "fused")
    if options.adapter:
        adapters.keep_to(options.adapter, applied=isinstance(checkpoint, TunedCheckpoint))
    capacity = plan_capacity(options, context, model.kv_bytes_per_token, free_memory(device), gpu=device.type == "cuda")
    if not isinstance(model, OwnCacheModel):
        model.allocate(capacity)
    return verified, capacity, adapters
