"""From an operator's options to a runner that is ready for its first step."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from tokenport_server.decoder.contract import CacheLayout, Capacity
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.engine.draft_model import DraftModel
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.engine.scheduler import Limits
from tokenport_server.engine.step import Runner
from tokenport_server.engine.tiers import LowerTiers
from tokenport_server.errors import StartupError, explained
from tokenport_server.fallback.own_cache import OwnCacheModel
from tokenport_server.hardware import choose_device, count_threads, free_memory
from tokenport_server.heap import release_memory
from tokenport_server.images.tower import LazyTower, open_tower
from tokenport_server.kernels import reference
from tokenport_server.kernels.select import select_kernels
from tokenport_server.options import CacheDtype, EngineInfo, EngineOptions, RunnerName
from tokenport_server.runners.adapters import Adapters
from tokenport_server.runners.paged import FeedingRunner, PagedRunner
from tokenport_server.runners.per_sequence import PerSequenceRunner
from tokenport_server.runners.sampler import Sampler
from tokenport_server.runners.step_costs import step_costs
from tokenport_server.startup.capacity import choose_context, logit_bytes, plan_capacity
from tokenport_server.startup.draft import Drafting, draft_options
from tokenport_server.startup.loaded import Loaded
from tokenport_server.startup.packed_cache import PackedCache
from tokenport_server.startup.tiers import lower_tiers
from tokenport_server.startup.warm_up import warm_up

if TYPE_CHECKING:
    from tokenport_server.fallback.checkpoint import Checkpoint

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Started:
    runner: Runner
    info: EngineInfo
    capacity: Capacity
    limits: Limits
    adapters: Adapters
    loaded: Loaded
    tiers: LowerTiers | None = None
    tower: LazyTower | None = None
    draft_model: DraftModel | None = None


def start_runner(
    options: EngineOptions,
    vocabulary: Callable[[], Vocabulary],
    lent: "Checkpoint | None" = None,
    loaded: Loaded | None = None,
) -> Started:
    """Load the model unless it is `loaded`, or raise StartupError. `vocabulary` may block, and is called last."""
    device = choose_device(options.device)
    if options.kv_cache_dir_bytes and not options.kv_cache_dir:
        raise StartupError("--kv-cache-dir-size needs --kv-cache-dir.")
    if (has_tiers := options.kv_cache_dir or options.kv_cache_host_bytes) and (lent or options.tensor_parallel > 1):
        obstacle = "a model that is already in memory" if lent else "--tensor-parallel"
        raise StartupError(f"--kv-cache-dir and --kv-cache-host-size do not go with {obstacle}.")
    stage = partial(explained, "The model" if lent else f"The model in {options.path}", str(device))
    with stage("for the weights. Free some, give --quantize or --tensor-parallel, or serve a smaller model."):
        loaded = loaded or _load(options, device, lent)
    model, facts = loaded.model, loaded.facts
    if options.repeatable:
        _check_repeatable(options, device, facts.runner)
    if options.kv_cache_dtype:
        _check_cache_dtype(options.kv_cache_dtype, device, facts.runner)
    tower = None
    if facts.runner == "fused" and not (lent or options.random_weights):
        tower = open_tower(Path(options.path), device, getattr(torch, facts.dtype), options.threads or count_threads())
    spare_rows = tower.layout.longest_span if tower else 0
    drafting = None
    if options.draft_model:
        shortage = "for --draft-model. Free some, or give a smaller one."
        with explained(f"The model in {options.draft_model}", str(device), shortage):
            drafting = Drafting(_load(draft_options(options, device, facts), device, None), facts)
    with stage("for the KV cache and a step's buffers. Lower --kv-cache-size or --max-sequences, or free some."):
        capacity, layout, adapters = _prepare(options, device, loaded, spare_rows, drafting)

    blocks = capacity.blocks if layout.full_bytes else capacity.blocks_of(layout.window)
    info = EngineInfo(
        device=str(device),
        dtype=facts.dtype,
        quantization=facts.quantization,
        runner=facts.runner,
        context_length=capacity.context_length,
        vocab_size=facts.vocab_size,
        kv_cache_tokens=max(blocks * BLOCK_SIZE, capacity.context_length),
        kv_cache_bytes=layout.bytes_of(capacity),
    )
    limits = Limits(
        capacity.blocks,
        capacity.sequences,
        capacity.rows - spare_rows,
        prefix_caching=not isinstance(model, OwnCacheModel),
        window=layout.window,
        window_blocks=capacity.window_blocks,
        states=capacity.states,
        spare_rows=spare_rows,
    )
    if device.type == "cpu" and facts.runner == "fused":
        from tokenport_server.kernels.cpu.sampling import draw
        from tokenport_server.kernels.cpu.scoring import score

        torch.set_num_threads(1)  # the decoder has its own threads
        sampler = Sampler(vocabulary(), draw, score)
    else:
        from tokenport_server.kernels.sampling import draw

        sampler = Sampler(vocabulary(), draw)
    if isinstance(model, OwnCacheModel):
        if has_tiers:
            _log.warning("No prefix is kept in host memory or a folder: the per-sequence runner has no prefix cache.")
        return Started(PerSequenceRunner(model, sampler, adapters.slots), info, capacity, limits, adapters, loaded)
    # A CPU has no time to spare while the model runs, and other ranks would need the drawn tokens too.
    kind = FeedingRunner if device.type == "cuda" and options.tensor_parallel == 1 else PagedRunner
    costs = step_costs(facts.runner, device) if options.speculation else ()
    runner = kind(model, sampler, adapters.slots, costs)
    draft_model = drafting.draft_model(device, vocabulary(), draw) if drafting else None
    if device.type == "cuda":
        with stage("for the largest step. Lower --step-tokens, --max-sequences or --kv-cache-size."):
            warm_up(runner, capacity)
            if drafting and draft_model:
                warm_up(draft_model.runner, drafting.capacity)
    tiers = lower_tiers(options, device, loaded, capacity)
    return Started(runner, info, capacity, limits, adapters, loaded, tiers, tower, draft_model)


def _check_repeatable(options: EngineOptions, device: torch.device, runner: RunnerName) -> None:
    if runner != "fused":
        obstacle = f"this model runs on the {runner} runner"
    elif device.type != "cpu" and select_kernels(device, True) is reference:
        obstacle = f"Triton's kernels do not run on {device}"
    elif options.tensor_parallel > 2:
        obstacle = "more than two ranks add up their parts in an order that depends on the batch"
    else:
        return
    raise StartupError(f"Answers cannot be made repeatable: {obstacle}. Leave out --repeatable.")


def _check_cache_dtype(asked: CacheDtype, device: torch.device, runner: RunnerName) -> None:
    too_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)
    if runner == "per-sequence":
        raise StartupError("--kv-cache-dtype does not go with the per-sequence runner, on which this model runs.")
    if too_old or device.type == "mps":
        raise StartupError("On a GPU, --kv-cache-dtype needs NVIDIA's compute capability 8.9 or more. Leave it out.")
    if asked != (own := "int8" if device.type == "cpu" and runner == "fused" else "fp8"):
        raise StartupError(f"The {runner} runner on {device.type} has no {asked} cache. Give --kv-cache-dtype {own}.")


def _load(options: EngineOptions, device: torch.device, lent: "Checkpoint | None") -> Loaded:
    threads = options.threads or count_threads()
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton and CUDA graphs use the current one
    cache = PackedCache(options, device, threads)
    if mapped := cache.load():
        return mapped
    from tokenport_server.startup.loading import Loader, open_checkpoint  # it brings transformers, which takes seconds

    torch.set_num_threads(threads)
    loaded = Loader(lent or open_checkpoint(options), options, device, threads).load()
    if not cache.save(loaded):
        return loaded
    del loaded  # the file takes the place of this process's own copy
    gc.collect()
    release_memory()
    return cache.load() or _load(replace(options, packed_cache_bytes=0), device, lent)


def _prepare(
    options: EngineOptions, device: torch.device, loaded: Loaded, spare_rows: int, drafting: Drafting | None
) -> tuple[Capacity, CacheLayout, Adapters]:
    model, facts = loaded.model, loaded.facts
    # The CPU kernels read bfloat16 fastest, whatever the base has.
    narrow = facts.runner == "fused" and device.type == "cpu" and facts.dtype != "float32"
    adapters = Adapters(
        loaded.set_adapter, facts.linear_shapes, torch.bfloat16 if narrow else getattr(torch, facts.dtype)
    )
    if options.adapter:
        adapters.keep_to(options.adapter, applied=facts.adapter_applied)
    context = choose_context(options.context_length, facts.max_positions)
    gpu, sequence_bytes = device.type == "cuda", logit_bytes(facts.vocab_size)
    if isinstance(model, OwnCacheModel):
        token_bytes, state_bytes = model.measure_cache()
        layout, sequence_bytes = CacheLayout(token_bytes), sequence_bytes + state_bytes
    else:
        layout = model.cache_layout(bool(options.kv_cache_dtype))
    free = max(free_memory(device) - (0 if gpu else options.promised_bytes), 0)
    if drafting:
        layout, free = drafting.beside(layout), max(free - drafting.state_bytes, 0)
    capacity = plan_capacity(
        options, context, layout, free, gpu=gpu, sequence_bytes=sequence_bytes, spare_rows=spare_rows
    )
    if drafting:
        drafting.allocate(capacity)
    if not isinstance(model, OwnCacheModel):
        model.allocate(capacity)
    return capacity, layout, adapters
