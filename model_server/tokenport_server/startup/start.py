"""From an operator's options to a runner that is ready for its first step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from tokenport_server.decoder.contract import Capacity
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.engine.scheduler import Limits
from tokenport_server.engine.step import Runner
from tokenport_server.errors import MemoryShortage, StartupError, is_out_of_memory, one_line
from tokenport_server.fallback.own_cache import OwnCacheModel
from tokenport_server.hardware import choose_device, count_threads, free_memory
from tokenport_server.kernels import reference
from tokenport_server.kernels.select import select_kernels
from tokenport_server.options import EngineInfo, EngineOptions, RunnerName
from tokenport_server.runners.adapters import Adapters
from tokenport_server.runners.paged import FeedingRunner, PagedRunner
from tokenport_server.runners.per_sequence import PerSequenceRunner
from tokenport_server.runners.sampler import Sampler
from tokenport_server.runners.step_costs import step_costs
from tokenport_server.startup.capacity import choose_context, logit_bytes, plan_capacity
from tokenport_server.startup.loaded import Loaded
from tokenport_server.startup.remembered import recall, remember
from tokenport_server.startup.warm_up import warm_up

if TYPE_CHECKING:
    from tokenport_server.fallback.checkpoint import Checkpoint


@dataclass(frozen=True)
class Started:
    runner: Runner
    info: EngineInfo
    capacity: Capacity
    prefix_caching: bool
    adapters: Adapters

    @property
    def limits(self) -> Limits:
        return Limits(self.capacity.blocks, self.capacity.sequences, self.capacity.rows, self.prefix_caching)


def start_runner(
    options: EngineOptions, vocabulary: Callable[[], Vocabulary], lent: "Checkpoint | None" = None
) -> Started:
    """Load the model, or raise StartupError. `vocabulary` may block, and is called last."""
    device = choose_device(options.device)
    stage = partial(_explained, device, "" if lent else f" in {options.path}")
    with stage("for the weights. Free some, give --quantize or --tensor-parallel, or serve a smaller model."):
        loaded = _load(options, device, lent)
    model, facts = loaded.model, loaded.facts
    if options.repeatable:
        _check_repeatable(options, device, facts.runner)
    with stage("for the KV cache and a step's buffers. Lower --kv-cache-size or --max-sequences, or free some."):
        capacity, adapters = _prepare(options, device, loaded)
        token_bytes = model.kv_bytes_per_token

    info = EngineInfo(
        device=str(device),
        dtype=facts.dtype,
        quantization=facts.quantization,
        runner=facts.runner,
        context_length=capacity.context_length,
        vocab_size=facts.vocab_size,
        kv_cache_tokens=capacity.blocks * BLOCK_SIZE,
        kv_cache_bytes=capacity.blocks * BLOCK_SIZE * token_bytes,
    )
    if device.type == "cpu" and facts.runner == "fused":
        from tokenport_server.kernels.cpu.sampling import draw

        torch.set_num_threads(1)  # the decoder has its own threads
    else:
        from tokenport_server.kernels.sampling import draw
    sampler = Sampler(vocabulary(), draw)
    if isinstance(model, OwnCacheModel):
        return Started(PerSequenceRunner(model, sampler, adapters.slots), info, capacity, False, adapters)
    # A CPU has no time to spare while the model runs, and other ranks would need the drawn tokens too.
    kind = FeedingRunner if device.type == "cuda" and options.tensor_parallel == 1 else PagedRunner
    costs = step_costs(facts.runner, device) if options.speculation else ()
    runner = kind(model, sampler, adapters.slots, costs)
    if device.type == "cuda":
        with stage("for the largest step. Lower --step-tokens, --max-sequences or --kv-cache-size."):
            warm_up(runner, capacity)
    return Started(runner, info, capacity, True, adapters)


@contextmanager
def _explained(device: torch.device, place: str, shortage: str) -> Iterator[None]:
    """Turn any failure into a StartupError. `shortage` says what the memory was for, and which settings free it."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryShortage(f"Too little memory on {device} {shortage}") from error
        raise StartupError(f"The model{place} does not run: {one_line(error)}") from error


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


def _load(options: EngineOptions, device: torch.device, lent: "Checkpoint | None") -> Loaded:
    threads = options.threads or count_threads()
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton and CUDA graphs use the current one
    if recalled := recall(options, device, threads):
        return recalled
    from tokenport_server.startup.loading import Loader, open_checkpoint  # it brings transformers, which takes seconds

    torch.set_num_threads(threads)
    loaded = Loader(lent or open_checkpoint(options), options, device, threads).load()
    remember(options, device, loaded)
    return loaded


def _prepare(options: EngineOptions, device: torch.device, loaded: Loaded) -> tuple[Capacity, Adapters]:
    model, facts = loaded.model, loaded.facts
    # The CPU kernels read bfloat16 fastest, whatever the base has.
    narrow = facts.runner == "fused" and device.type == "cpu" and facts.dtype != "float32"
    adapters = Adapters(
        loaded.set_adapter, facts.linear_shapes, torch.bfloat16 if narrow else getattr(torch, facts.dtype)
    )
    if options.adapter:
        adapters.keep_to(options.adapter, applied=facts.adapter_applied)
    context = choose_context(options.context_length, facts.max_positions)
    sequence_bytes = logit_bytes(facts.vocab_size)
    token_bytes, gpu = model.kv_bytes_per_token, device.type == "cuda"
    capacity = plan_capacity(options, context, token_bytes, free_memory(device), gpu=gpu, sequence_bytes=sequence_bytes)
    if not isinstance(model, OwnCacheModel):
        model.allocate(capacity)
    return capacity, adapters
