"""Matrix products. One row only streams the weights, so the work around it is folded in; more rows go to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

# Few outputs to a program, so that even the smallest matrix keeps every multiprocessor's loads in flight.
_OUTPUTS_BLOCK = 4
_INPUTS_BLOCK = 1024  # 16 bytes of bfloat16 for each thread of four warps


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(x) != 1:
        return functional.linear(x, weight, bias)
    return _multiply(x, weight, bias)


def add_norm_linear(
    delta: Tensor, residual: Tensor, norm: Tensor, epsilon: float, weight: Tensor, bias: Tensor | None, gated: bool
) -> tuple[Tensor, Tensor]:
    summed = torch.empty_like(residual)  # not in place: other programs still read the old residual
    return _multiply(delta, weight, bias, residual, norm, summed, epsilon, gated), summed


def _multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    norm: Tensor | None = None,
    summed: Tensor | None = None,
    epsilon: float = 0.0,
    gated: bool = False,
) -> Tensor:
    outputs, inputs = len(weight) // 2 if gated else len(weight), weight.shape[1]
    out = x.new_empty(1, outputs)
    block = min(_INPUTS_BLOCK, triton.next_power_of_2(inputs))
    with torch.cuda.device_of(x):
        _matrix_vector[(triton.cdiv(outputs, _OUTPUTS_BLOCK),)](
            x, weight, bias, residual, norm, summed, out, epsilon, outputs, inputs, gated, _OUTPUTS_BLOCK, block
        )
    return out


@triton.jit
def _matrix_vector(
    vector: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm: tl.tensor,
    summed: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS_BLOCK: tl.constexpr,
    INPUTS_BLOCK: tl.constexpr,
) -> None:
    output = tl.program_id(0).to(tl.int64) * OUTPUTS_BLOCK + tl.arange(0, OUTPUTS_BLOCK)
    live = output < OUTPUTS
    sums = tl.zeros([OUTPUTS_BLOCK, INPUTS_BLOCK], tl.float32)
    up_sums = tl.zeros([OUTPUTS_BLOCK, INPUTS_BLOCK], tl.float32)
    squares = tl.zeros([1, INPUTS_BLOCK], tl.float32)
    saved = tl.where(tl.program_id(0) == 0, INPUTS, 0)  # every program makes the new residual, and one writes it
    for start in range(0, INPUTS, INPUTS_BLOCK):
        column = start + tl.arange(0, INPUTS_BLOCK)[None, :]
        inside = column < INPUTS
        both = live[:, None] & inside
        # The weights' loads go first: they are the slow ones, and none may pass the store below.
        rows = tl.load(weight + output[:, None] * INPUTS + column, both, 0.0, eviction_policy="evict_first")
        if GATED:
            up_at = (output[:, None] + OUTPUTS) * INPUTS + column
            up_rows = tl.load(weight + up_at, both, 0.0, eviction_policy="evict_first")
        narrow = tl.load(vector + column, inside, 0.0)
        if norm is not None:
            gain = tl.load(norm + column, inside, 0.0).to(tl.float32)
            narrow += tl.load(residual + column, inside, 0.0)
            tl.store(summed + column, narrow, column < saved)
        x = narrow.to(tl.float32)
        if norm is not None:
            squares += x * x
            x *= gain
        sums += rows.to(tl.float32) * x
        if GATED:
            up_sums += up_rows.to(tl.float32) * x

    # The norm's divisor is one number, so it can wait until after the product.
    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(tl.sum(squares, 1)) / INPUTS + epsilon)
    result = tl.sum(sums, 1) * scale
    if bias is not None:
        result += tl.load(bias + output, live, 0.0).to(tl.float32)
    if GATED:
        up = tl.sum(up_sums, 1) * scale
        if bias is not None:
            up += tl.load(bias + OUTPUTS + output, live, 0.0).to(tl.float32)
        result *= tl.sigmoid(result) * up
    tl.store(out + output, result, live)
