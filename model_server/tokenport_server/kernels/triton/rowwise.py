"""The norm and the activation, each of which can round its rows to FP8 for the product that follows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.kernels.operands import Activation, Norm, Stream

_ACTIVATION_BLOCK = 1024
LARGEST_FP8 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


class Rounded(NamedTuple):
    codes: Tensor  # [rows, width] float8_e4m3fn
    scales: Tensor  # [rows, 1] float32


def add_norm(stream: Stream, norm: Norm | None) -> tuple[Tensor, Tensor]:
    if norm is None:
        summed = stream.delta if stream.is_delta else _launch_norm(stream, None, None, None)
        return summed, summed
    normed = torch.empty_like(stream.delta)
    return normed, _launch_norm(stream, norm, normed, None)


def add_norm_rounded(stream: Stream, norm: Norm) -> tuple[Rounded, Tensor]:
    rounded = _empty_rounded(stream.delta, stream.delta.shape[1])
    return rounded, _launch_norm(stream, norm, *rounded)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty(rows, width), (rows, triton.cdiv(width, _ACTIVATION_BLOCK))
    with torch.cuda.device_of(gate_up):
        _map[grid](gate_up, out, None, width, _ACTIVATION_BLOCK, *gating(activation))
    return out


def round_rows(x: Tensor, activation: Activation | None = None) -> Rounded:
    """After the activation, if there is one. A program takes a whole row, since it needs the largest value."""
    width = x.shape[1] // 2 if activation else x.shape[1]
    rounded, block = _empty_rounded(x, width), triton.next_power_of_2(width)
    with torch.cuda.device_of(x):
        _map[len(x), 1](x, *rounded, width, block, *gating(activation), num_warps=_warps(block))
    return rounded


def mean_squares(qkv: Tensor, sizes: tuple[int, int], widths: tuple[int, int]) -> Tensor:
    squares, block = qkv.new_empty(len(qkv), 2, dtype=torch.float32), triton.next_power_of_2(sum(sizes))
    with torch.cuda.device_of(qkv):
        _mean_squares[(len(qkv),)](qkv, squares, qkv.shape[1], *sizes, *widths, block, num_warps=_warps(block))
    return squares


def gating(activation: Activation | None) -> tuple[object, ...]:
    """The constants GATED, SLOPE, CUBIC, UP_OFFSET and LIMIT."""
    return activation is not None, *map(float, activation or Activation())


def norming(norm: Norm | None) -> tuple[Tensor | None, float, int]:
    """The arguments `weight`, `epsilon` and WIDTH, which is 0 where there is no norm."""
    return (norm.weight, float(norm.epsilon), norm.width) if norm else (None, 0.0, 0)


def _empty_rounded(x: Tensor, width: int) -> Rounded:
    return Rounded(x.new_empty(len(x), width, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1, dtype=torch.float32))


def _warps(block: int) -> int:
    return min(max(block // 512, 4), 16)


def _launch_norm(stream: Stream, norm: Norm | None, normed: Tensor | None, scales: Tensor | None) -> Tensor:
    rows, width = stream.delta.shape
    summed, block = None if stream.is_delta else torch.empty_like(stream.delta), triton.next_power_of_2(width)
    with torch.cuda.device_of(stream.delta):
        _add_norm[(rows,)](
            stream.delta,
            stream.residual,
            float(stream.scale),
            stream.stream_scale,
            summed,
            normed,
            scales,
            *norming(stream.post_norm),
            *norming(norm),
            width,
            block,
            num_warps=_warps(block),
        )
    return stream.delta if summed is None else summed


@triton.jit
def gate_with(
    gate: tl.tensor,
    up: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    if LIMIT != 0:
        gate, up = tl.where(gate > LIMIT, LIMIT, gate), clamp(up, LIMIT)
    if UP_OFFSET != 0:
        up += UP_OFFSET
    inner = gate * SLOPE
    if CUBIC != 0:
        inner += gate * gate * gate * CUBIC
    return gate * tl.sigmoid(inner) * up


@triton.jit
def clamp(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """NaN stays NaN, so that a fault reaches the logits."""
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))


@triton.jit
def _add_norm(
    delta: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    stream_scale: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    post_weight: tl.tensor,
    post_epsilon: tl.tensor,
    POST_WIDTH: tl.constexpr,
    weight: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    live = column < COLUMNS
    at = tl.program_id(0).to(tl.int64) * COLUMNS + column
    x = tl.load(delta + at, live, 0.0).to(tl.float32)
    if summed is not None:
        if POST_WIDTH > 0:
            x = _norm(x, column, live, post_weight, post_epsilon, POST_WIDTH)
        x *= scale
        if residual is not None:
            x += tl.load(residual + at, live, 0.0).to(tl.float32)
        if stream_scale is not None:
            x *= tl.load(stream_scale).to(tl.float32)
        narrow = x.to(summed.dtype.element_ty)
        tl.store(summed + at, narrow, live)
        x = narrow.to(tl.float32)
    if normed is not None:
        _store(normed + at, scales, _norm(x, column, live, weight, epsilon, WIDTH), live)


@triton.jit
def _norm(
    x: tl.tensor, column: tl.tensor, live: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    if weight is not None:
        x *= tl.load(weight + column, live, 0.0).to(tl.float32)
    return x


@triton.jit
def _map(
    source: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    at = source + row * (2 * WIDTH if GATED else WIDTH) + column
    x = tl.load(at, live, 0.0).to(tl.float32)
    if GATED:
        x = gate_with(x, tl.load(at + WIDTH, live, 0.0).to(tl.float32), SLOPE, CUBIC, UP_OFFSET, LIMIT)
    _store(out + row * WIDTH + column, scales, x, live)


@triton.jit
def _mean_squares(
    qkv: tl.tensor,
    squares: tl.tensor,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    QUERY_WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(qkv + row * COLUMNS + column, column < QUERIES + KEYS, 0.0).to(tl.float32)
    tl.store(squares + row * 2, tl.sum(tl.where(column < QUERIES, x * x, 0.0)) / QUERY_WIDTH)
    tl.store(squares + row * 2 + 1, tl.sum(tl.where(column < QUERIES, 0.0, x * x)) / KEY_WIDTH)


@triton.jit
def _store(target: tl.tensor, scales: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x)), 1e-12) / LARGEST_FP8
        tl.store(scales + tl.program_id(0), scale)
        x *= 1 / scale
    tl.store(target, x, live)
