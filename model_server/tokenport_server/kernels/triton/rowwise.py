"""The norm and the activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ACTIVATION_BLOCK = 1024


def add_norm(delta: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    rows, width = delta.shape
    normed, summed = torch.empty_like(delta), torch.empty_like(delta)
    block = triton.next_power_of_2(width)
    with torch.cuda.device_of(delta):
        _add_norm[(rows,)](
            delta, residual, weight, normed, summed, epsilon, width, block, num_warps=8 if block > 1024 else 4
        )
    return normed, summed


def activate(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    with torch.cuda.device_of(gate_up):
        _activate[rows, triton.cdiv(width, _ACTIVATION_BLOCK)](gate_up, out, width, _ACTIVATION_BLOCK)
    return out


@triton.jit
def _add_norm(
    delta: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    live = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(delta + at, live, 0.0) + tl.load(residual + at, live, 0.0)
    tl.store(summed + at, x, live)
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + epsilon)
    tl.store(normed + at, wide * scale * tl.load(weight + column, live, 0.0).to(tl.float32), live)


@triton.jit
def _activate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + column, live, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, live)
