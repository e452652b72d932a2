"""The least time that a device could take over a workload.

The limit of a step is the larger of its bytes over the memory's bandwidth and its FLOPs over the matrix rate. Both
rates are torch's, which on an accelerator are near the hardware's. On a CPU they are not, so they set no limit there.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM


@dataclass(frozen=True)
class Workload:
    streams: int
    input: int
    output: int

    def __str__(self) -> str:
        return f"{self.streams} x ({self.input} in, {self.output} out)"


@dataclass(frozen=True)
class Shape:
    """What a model must read and multiply."""

    vocabulary: int
    body: int  # weights that every token meets
    head: int  # weights that only a row with logits meets
    attention: int  # multiplications for each pair of a query and a key, over all layers
    kv: int  # values kept for each token
    experts: int = 0  # weights of all routed experts, which are not in `body`
    chosen: float = 0.0  # the share of them that one token meets
    state: int = 0  # float32 values of a sequence's delta nets


def read_shape(path: str) -> Shape:
    config = AutoConfig.from_pretrained(path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    delta_nets = [module for name, module in model.named_modules() if name.endswith(".linear_attn")]
    heads, layers = config.num_attention_heads, config.num_hidden_layers - len(delta_nets)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    tables = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Embedding))
    experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    return Shape(
        vocabulary=config.vocab_size,
        body=sum(weight.numel() for weight in model.base_model.parameters()) - tables - experts,
        head=model.get_output_embeddings().weight.numel(),
        attention=2 * layers * heads * head_size,
        kv=2 * layers * getattr(config, "num_key_value_heads", heads) * head_size,
        experts=experts,
        chosen=config.num_experts_per_tok / config.num_local_experts if experts else 0.0,
        state=sum(each.head_k_dim * each.value_dim for each in delta_nets),
    )


@dataclass(frozen=True)
class Rates:
    bandwidth: float  # bytes a second
    flops: float  # a second, in 16 bits

    def __str__(self) -> str:
        return f"{self.bandwidth / 1e9:,.0f} GB/s, {self.flops / 1e12:,.1f} TFLOP/s"


def least_seconds(shape: Shape, work: Workload, rates: Rates) -> float:
    """With 16-bit weights: one prefill of all prompts, which gives the first tokens, and then the decode steps."""

    def step(rows: int, context: int, pairs: float) -> float:
        reached = 1 - (1 - shape.chosen) ** (work.streams * rows)  # the share of experts, if rows choose them evenly
        read = 2 * (shape.body + reached * shape.experts + shape.head + work.streams * context * shape.kv)
        read += 2 * 4 * work.streams * shape.state  # it is written too
        flops = (
            2
            * work.streams
            * (rows * (shape.body + shape.chosen * shape.experts) + shape.head + pairs * shape.attention)
        )
        return max(read / rates.bandwidth, flops / rates.flops)

    decoding = sum(step(1, context, context) for context in range(work.input + 1, work.input + work.output))
    return step(work.input, work.input, work.input**2 / 2) + decoding


def measure_rates(device: torch.device, side: int = 8192) -> Rates:
    """The bandwidth is the better of reading and copying far more than the caches hold."""
    source = torch.ones(4 * side**2, device=device)
    target = torch.empty_like(source)
    seconds = min(_best_seconds(source.sum, device), _best_seconds(lambda: target.copy_(source), device) / 2)
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    return Rates(source.nbytes / seconds, 2 * side**3 / _best_seconds(lambda: matrix @ matrix.T, device))


def _best_seconds(operation: Callable[[], object], device: torch.device) -> float:
    """Several calls share one wait, so that launching them is not what is timed."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(10):
            operation()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - start) / 10)
    return min(times)
