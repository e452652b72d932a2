"""Writing keys and values to the cache, with or without rope. A program takes one KV head of one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.operands import Heads
from tokenport_server.kernels.triton.rowwise import LARGEST_FP8, clamp, norming


def store(
    keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, batch: DeviceBatch, kind: int = 0
) -> None:
    rows, kv_heads, head_dim = keys.shape
    slots, block = batch.slots[kind], triton.next_power_of_2(head_dim)
    with torch.cuda.device_of(keys):
        for source, cache in ((keys, key_cache), (values, value_cache)):
            _store[rows, kv_heads](source, cache, slots, *source.stride(), kv_heads, head_dim, block, num_warps=1)


def rope_store(
    qkv: Tensor,
    heads: Heads,
    squares: Tensor | None,
    rotations: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: DeviceBatch,
    kind: int = 0,
) -> Tensor:
    kv_heads, head_dim = key_cache.shape[2:]
    queries = qkv.new_empty(len(qkv), heads.queries, head_dim)
    group_block, dim_block = triton.next_power_of_2(heads.queries // kv_heads), triton.next_power_of_2(head_dim)
    with torch.cuda.device_of(qkv):
        _rope_store[len(qkv), kv_heads](
            qkv,
            squares,
            rotations,
            queries,
            key_cache,
            value_cache,
            batch.positions,
            batch.slots[kind],
            *norming(heads.query_norm),
            *norming(heads.key_norm),
            *norming(heads.value_norm),
            BORROWS=heads.borrows,
            CLIP=float(heads.clip),
            GROWTH=float(heads.query_growth),
            PERIOD=heads.growth_period,
            FREQUENCIES=0 if rotations is None else rotations.shape[1] // 2,
            KV_HEADS=kv_heads,
            GROUP=heads.queries // kv_heads,
            HEAD_DIM=head_dim,
            GROUP_BLOCK=group_block,
            DIM_BLOCK=dim_block,
            num_warps=min(max(group_block * dim_block // 512, 1), 16),
        )
    return queries


@triton.jit
def _store(
    source: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    dim_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    dim = tl.arange(0, DIM_BLOCK)
    x = tl.load(source + row * row_stride + head * head_stride + dim * dim_stride, dim < HEAD_DIM)
    _write(cache + (tl.load(slots + row).to(tl.int64) * KV_HEADS + head) * HEAD_DIM + dim, x, dim < HEAD_DIM)


@triton.jit
def _write(target: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    if target.dtype.element_ty.is_fp8():
        x = clamp(x.to(tl.float32), LARGEST_FP8).to(target.dtype.element_ty)
    tl.store(target, x, live)


@triton.jit
def _rope_store(
    qkv: tl.tensor,
    squares: tl.tensor,
    rotations: tl.tensor,
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query_weight: tl.tensor,
    query_epsilon: tl.tensor,
    QUERY_WIDTH: tl.constexpr,
    key_weight: tl.tensor,
    key_epsilon: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    value_weight: tl.tensor,
    value_epsilon: tl.tensor,
    VALUE_WIDTH: tl.constexpr,
    BORROWS: tl.constexpr,
    CLIP: tl.constexpr,
    GROWTH: tl.constexpr,
    PERIOD: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, dim = tl.load(positions + row), tl.arange(0, DIM_BLOCK)[None, :]
    inside = dim < HEAD_DIM
    # Each dimension turns with a partner. One that stays is its own, with an angle of 0.
    partner = tl.where(dim < FREQUENCIES, dim + FREQUENCIES, tl.where(dim < 2 * FREQUENCIES, dim - FREQUENCIES, dim))
    if rotations is not None:
        rotation = rotations + position.to(tl.int64) * 2 * FREQUENCIES + tl.minimum(dim, partner)
        cos = tl.load(rotation, dim < 2 * FREQUENCIES, 1.0)
        sin = tl.load(rotation + FREQUENCIES, dim < 2 * FREQUENCIES, 0.0) * tl.where(dim < FREQUENCIES, -1.0, 1.0)
    source = qkv + row * (GROUP if BORROWS else GROUP + 2) * KV_HEADS * HEAD_DIM

    member = tl.arange(0, GROUP_BLOCK)[:, None]
    head, live = (kv_head * GROUP + member) * HEAD_DIM, (member < GROUP) & inside
    x, turned = _normed(
        source, head, dim, partner, live, squares, 2 * row, query_weight, query_epsilon, QUERY_WIDTH, CLIP
    )
    if rotations is not None:
        x = x * cos + turned * sin
    if GROWTH != 0:
        x *= 1 + GROWTH * tl.log(1 + (position // PERIOD).to(tl.float32))
    tl.store(queries + row * GROUP * KV_HEADS * HEAD_DIM + head + dim, x, live)

    if not BORROWS:
        own, source = kv_head * HEAD_DIM, source + GROUP * KV_HEADS * HEAD_DIM
        cached = tl.load(slots + row).to(tl.int64) * KV_HEADS * HEAD_DIM + own + dim
        key, turned_key = _normed(
            source, own, dim, partner, inside, squares, 2 * row + 1, key_weight, key_epsilon, KEY_WIDTH, CLIP
        )
        if rotations is not None:
            key = key * cos + turned_key * sin
        _write(key_cache + cached, key, inside)
        source += KV_HEADS * HEAD_DIM
        value, _ = _normed(source, own, dim, dim, inside, None, row, value_weight, value_epsilon, VALUE_WIDTH, CLIP)
        _write(value_cache + cached, value, inside)


@triton.jit
def _normed(
    source: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    partner: tl.tensor,
    live: tl.tensor,
    squares: tl.tensor,
    square: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    CLIP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each dimension's value and its partner's, normed and clipped. `head` is where each head starts in `source`."""
    x = tl.load(source + head + dim, live, 0.0).to(tl.float32)
    other = tl.load(source + head + partner, live, 0.0).to(tl.float32)
    if WIDTH > 0:
        mean = tl.sum(x * x, 1)[:, None] / WIDTH if squares is None else tl.load(squares + square)
        scale = tl.rsqrt(mean + epsilon)
        x, other = x * scale, other * scale
        if weight is not None:
            first = head * (0 if squares is None else 1)  # without `squares`, all heads have the same weights
            x *= tl.load(weight + first + dim, live, 0.0).to(tl.float32)
            other *= tl.load(weight + first + partner, live, 0.0).to(tl.float32)
    if CLIP != 0:
        x, other = clamp(x, CLIP), clamp(other, CLIP)
    return x, other
