"""The layers that keep a state in place of keys and values, and the gates that come with them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.operands import Convolution, DeltaRule, Norm
from tokenport_server.kernels.triton.rowwise import norming

_CHANNELS = 512  # for each program
_STATE_COLUMNS = 16  # of a head's state, which one warp keeps in its registers


def convolve(x: Tensor, convolution: Convolution, histories: Tensor, batch: DeviceBatch) -> Tensor:
    weights, bias, gated = convolution
    width, channels = weights.shape
    out = x.new_empty(len(x), channels)
    with torch.cuda.device_of(x):
        _convolve[len(x), triton.cdiv(channels, _CHANNELS)](
            x,
            weights,
            bias,
            histories,
            out,
            *batch.runs,
            x.shape[1],
            histories.stride(0),
            channels,
            width,
            gated,
            _CHANNELS,
        )
    return out


def delta_rule(qkv: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: DeviceBatch) -> Tensor:
    out, (starts, _, reads, writes) = qkv.new_empty(len(qkv), rule.value_heads * rule.value_dim), batch.runs
    key_block = triton.next_power_of_2(rule.key_dim)
    with torch.cuda.device_of(qkv):
        _delta_rule[triton.cdiv(rule.value_dim, _STATE_COLUMNS), rule.value_heads, len(reads)](
            qkv,
            ba,
            states,
            out,
            starts,
            reads,
            writes,
            *rule,
            SLOT=states.stride(0),
            KEY_BLOCK=key_block,
            VALUE_BLOCK=_STATE_COLUMNS,
            num_warps=max(key_block // 128, 1),
        )
    return out


def apply_gate(x: Tensor, gates: Tensor, norm: Norm | None = None) -> Tensor:
    rows, columns = x.shape
    out, piece = torch.empty_like(x), norm.width if norm else _CHANNELS
    with torch.cuda.device_of(x):
        _gate[rows, triton.cdiv(columns, piece)](
            x,
            gates,
            out,
            *norming(norm),
            COLUMNS=columns,
            GATES=gates.shape[1],
            GATE_STRIDE=gates.stride(0),
            PIECE=piece,
            BLOCK=triton.next_power_of_2(piece),
            num_warps=1 if norm else 4,
        )
    return out


@triton.jit
def _convolve(
    x: tl.tensor,
    weights: tl.tensor,
    channel_bias: tl.tensor,
    histories: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    COLUMNS: tl.constexpr,
    SLOT: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, sequence = channel < CHANNELS, tl.load(sequences + row)
    place, write = row - tl.load(starts + sequence), tl.load(writes + row).to(tl.int64)
    history = histories + tl.load(reads + sequence).to(tl.int64) * SLOT + channel
    total = tl.zeros([BLOCK], tl.float32)
    if channel_bias is not None:
        total = tl.load(channel_bias + channel, live, 0.0)
    for tap in tl.static_range(WIDTH):
        if place + tap < WIDTH - 1:
            value = tl.load(history + (place + tap) * CHANNELS, live, 0.0)
        else:
            at = x + (row + tap - (WIDTH - 1)) * COLUMNS + channel
            value = tl.load(at, live, 0.0).to(tl.float32)
            if GATED:
                value *= tl.load(at + 2 * CHANNELS, live, 0.0).to(tl.float32)
        total += value * tl.load(weights + tap * CHANNELS + channel, live, 0.0)
        if tap > 0 and write != 0:
            tl.store(histories + write * SLOT + (tap - 1) * CHANNELS + channel, value, live)
    if GATED:
        total *= tl.load(x + row * COLUMNS + CHANNELS + channel, live, 0.0).to(tl.float32)
    else:
        total *= tl.sigmoid(total)
    tl.store(out + row * CHANNELS + channel, total, live)


@triton.jit
def _delta_rule(
    qkv: tl.tensor,
    ba: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    SLOT: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """A program takes some columns of one head's state through all of a sequence's rows."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    dim, column = tl.arange(0, KEY_BLOCK)[:, None], tl.program_id(0) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]
    live_dim, live_column = dim < KEY_DIM, column < VALUE_DIM
    own = states + (head * KEY_DIM + dim) * VALUE_DIM + column
    state = tl.load(own + tl.load(reads + sequence).to(tl.int64) * SLOT, live_dim & live_column, 0.0)
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)
    row, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
    while row < end:
        x = qkv + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        queries = x + head // (HEADS // KEY_HEADS) * KEY_DIM + dim
        query = tl.load(queries, live_dim, 0.0).to(tl.float32)
        key = tl.load(queries + KEY_HEADS * KEY_DIM, live_dim, 0.0).to(tl.float32)
        value = tl.load(x + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column, live_column, 0.0).to(tl.float32)
        b, a = tl.load(ba + row * 2 * HEADS + head), tl.load(ba + (row * 2 + 1) * HEADS + head) + bias
        write = tl.load(writes + row).to(tl.int64)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        state *= tl.exp(-rate * _softplus(a))
        state += key * (tl.sigmoid(b) * (value - tl.sum(key * state, 0, keep_dims=True)))
        mixed = tl.sum(query * state, 0, keep_dims=True) * tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + column, mixed, live_column)
        if write != 0:
            tl.store(own + write * SLOT, state, live_dim & live_column)
        row += 1


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + small) would round a small value away, and a slow decay is made of those."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1 + small))


@triton.jit
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATES: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    column = tl.program_id(1) * PIECE + within
    live = (within < PIECE) & (column < COLUMNS)
    values = tl.load(x + row * COLUMNS + column, live, 0.0).to(tl.float32)
    scores = tl.load(gates + row * GATE_STRIDE + (column if GATES > 1 else column * 0), live, 0.0).to(tl.float32)
    if WIDTH > 0:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * scores
        values *= tl.load(weight + within, live, 0.0).to(tl.float32)
    tl.store(out + row * COLUMNS + column, values * tl.sigmoid(scores), live)
