"""Writing keys and values to the cache, with or without rope. A program takes one KV head of one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.kernels.device_batch import DeviceBatch


def store(keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, batch: DeviceBatch) -> None:
    rows, kv_heads, head_dim = keys.shape
    block = triton.next_power_of_2(head_dim)
    with torch.cuda.device_of(keys):
        for source, cache in ((keys, key_cache), (values, value_cache)):
            _store[rows, kv_heads](source, cache, batch.slots, *source.stride(), kv_heads, head_dim, block, num_warps=1)


def rope_store(
    qkv: Tensor,
    rotations: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    epsilon: float,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: DeviceBatch,
) -> Tensor:
    kv_heads, head_dim = key_cache.shape[2:]
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads, head_dim)
    with torch.cuda.device_of(qkv):
        _rope_store[len(qkv), kv_heads](
            qkv,
            rotations,
            query_norm,
            key_norm,
            queries,
            key_cache,
            value_cache,
            batch.positions,
            batch.slots,
            epsilon,
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            HALF=head_dim // 2,
            GROUP_BLOCK=triton.next_power_of_2(heads // kv_heads),
            HALF_BLOCK=triton.next_power_of_2(head_dim // 2),
            num_warps=1,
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
    tl.store(cache + (tl.load(slots + row) * KV_HEADS + head) * HEAD_DIM + dim, x, dim < HEAD_DIM)


@triton.jit
def _rope_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dim = tl.arange(0, HALF_BLOCK)[None, :]
    inside = dim < HALF
    rotation = rotations + tl.load(positions + row) * 2 * HALF + dim
    cos, sin = tl.load(rotation, inside, 0.0), tl.load(rotation + HALF, inside, 0.0)
    source = qkv + row * (GROUP + 2) * KV_HEADS * 2 * HALF + dim
    cached = (tl.load(slots + row) * KV_HEADS + kv_head) * 2 * HALF + dim

    member = tl.arange(0, GROUP_BLOCK)[:, None]
    query_at = (kv_head * GROUP + member) * 2 * HALF
    target = queries + row * GROUP * KV_HEADS * 2 * HALF + query_at + dim
    _rotate(source + query_at, target, (member < GROUP) & inside, dim, cos, sin, query_norm, epsilon, HALF)

    key = source + (GROUP * KV_HEADS + kv_head) * 2 * HALF
    _rotate(key, key_cache + cached, inside, dim, cos, sin, key_norm, epsilon, HALF)

    value = key + KV_HEADS * 2 * HALF
    low, high = tl.load(value, inside), tl.load(value + HALF, inside)
    tl.store(value_cache + cached, low, inside)
    tl.store(value_cache + cached + HALF, high, inside)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    dim: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """`source` and `target` point at the first half of each head: [heads, HALF_BLOCK]."""
    low = tl.load(source, live, 0.0).to(tl.float32)
    high = tl.load(source + HALF, live, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= scale * tl.load(norm + dim, dim < HALF, 0.0).to(tl.float32)
        high *= scale * tl.load(norm + HALF + dim, dim < HALF, 0.0).to(tl.float32)
    tl.store(target, low * cos - high * sin, live)
    tl.store(target + HALF, high * cos + low * sin, live)
