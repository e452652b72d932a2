"""Paged attention: one kernel, launched once for a batch's decode tiles and once for its prefill tiles.

A program takes some pairs of a row and a query head, all of one tile and one KV head, so that each key that it loads
serves the whole group of heads. It keeps a running softmax, in base 2, over blocks of keys.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.device_batch import TILE_ROWS, DeviceBatch

_LEAST_BLOCK = 16  # of each side of tl.dot
_BUSY_PROGRAMS = 512  # a few for each multiprocessor of the largest GPUs
_MOST_SPLITS = 32
_KEYS_BYTES = 16 * 1024  # of one block of keys: the kernel then fits the 99 KB of shared memory of consumer cards
_LOG2_E = tl.constexpr(math.log2(math.e))


def attend(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: DeviceBatch,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
) -> Tensor:
    _, heads, head_dim = queries.shape
    kv_heads = key_cache.shape[2]
    group = heads // kv_heads
    dim_block = max(triton.next_power_of_2(head_dim), _LEAST_BLOCK)
    keys_block = max(min(_KEYS_BYTES // (dim_block * key_cache.element_size()), 64), _LEAST_BLOCK)
    out = queries.new_empty(queries.shape)

    def launch(tiles: Tensor, rows: int, pairs_block: int, splits: int) -> None:
        partials = log_sums = None
        if splits > 1:
            partials = out.new_empty(len(tiles), heads, splits, head_dim, dtype=torch.float32)
            log_sums = out.new_empty(len(tiles), heads, splits, dtype=torch.float32)
        _attend[triton.cdiv(rows * group, pairs_block) * splits, kv_heads, len(tiles)](
            queries,
            key_cache,
            value_cache,
            tiles,
            batch.blocks,
            out,
            partials,
            log_sums,
            *queries.stride(),
            splits,
            float(scale),
            WINDOW=window,
            SOFTCAP=float(softcap),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_DIM=head_dim,
            PAGE=BLOCK_SIZE,
            PAIRS_BLOCK=pairs_block,
            KEYS_BLOCK=keys_block,
            DIM_BLOCK=dim_block,
            num_warps=4,
            num_stages=3,
        )
        if splits > 1:
            _merge[len(tiles), heads](partials, log_sums, tiles, out, splits, heads, head_dim, _MOST_SPLITS, dim_block)

    with torch.cuda.device_of(queries):
        if decodes := len(batch.decode_tiles):
            # Too few programs to fill the GPU each take a part of the context. A graph fixes how many parts, not where.
            splits = max(min(_BUSY_PROGRAMS // (decodes * kv_heads), _MOST_SPLITS), 1)
            launch(batch.decode_tiles, 1, _LEAST_BLOCK, splits)
        if len(batch.prefill_tiles):
            # Float32 has no tensor cores at full precision, and needs far more registers for each pair.
            pairs_block = _LEAST_BLOCK if key_cache.dtype == torch.float32 else 64
            launch(batch.prefill_tiles, TILE_ROWS, pairs_block, 1)
    return out


@triton.jit(do_not_specialize=["splits"])
def _attend(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    dim_stride: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    PAIRS_BLOCK: tl.constexpr,
    KEYS_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    first_pair, split = tl.program_id(0) // splits * PAIRS_BLOCK, tl.program_id(0) % splits
    kv_head, tile = tl.program_id(1), tl.program_id(2)
    rows = tl.load(tiles + tile * 4 + 1).to(tl.int32)
    if first_pair >= rows * GROUP:
        return
    first_row = tl.load(tiles + tile * 4)
    first_position = tl.load(tiles + tile * 4 + 2).to(tl.int32)
    table = blocks + tl.load(tiles + tile * 4 + 3)

    pair = first_pair + tl.arange(0, PAIRS_BLOCK)
    row, position = first_row + pair // GROUP, first_position + pair // GROUP
    head = (kv_head * GROUP + pair % GROUP).to(tl.int64)
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    live_pair = pair < rows * GROUP
    live = live_pair[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + (row * row_stride + head * head_stride)[:, None] + dim * dim_stride, live, 0.0)
    query = query.to(key_cache.dtype.element_ty)

    # The keys that any of these pairs sees, and then this split's share of them.
    end = first_position + tl.minimum(rows, tl.cdiv(first_pair + PAIRS_BLOCK, GROUP))
    begin = 0
    if WINDOW > 0:
        begin = tl.maximum(first_position + first_pair // GROUP - WINDOW + 1, 0)
    share = tl.cdiv(end - begin, splits * KEYS_BLOCK) * KEYS_BLOCK
    begin += split * share
    end = tl.minimum(end, begin + share)

    top = tl.full([PAIRS_BLOCK], -1e30, tl.float32)  # finite, so that a pair which has seen no key yet makes no NaN
    total = tl.zeros([PAIRS_BLOCK], tl.float32)
    mixed = tl.zeros([PAIRS_BLOCK, DIM_BLOCK], tl.float32)
    for start in range(begin, end, KEYS_BLOCK):
        key = start + tl.arange(0, KEYS_BLOCK)
        slot = tl.load(table + key // PAGE, key < end, 0) * PAGE + key % PAGE  # int64
        at = ((slot * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dim
        written = (key < end)[:, None] & (dim < HEAD_DIM)  # anything else may be NaN
        scores = tl.dot(query, tl.trans(tl.load(key_cache + at, written, 0.0)), input_precision="ieee")
        if SOFTCAP > 0:  # tanh(x) = 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        visible = key[None, :] <= position[:, None]
        if WINDOW > 0:
            visible &= key[None, :] > position[:, None] - WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(value_cache + at, written, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        top = new_top

    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    mixed /= total[:, None]
    if partials is None:
        tl.store(out + ((row * KV_HEADS * GROUP + head) * HEAD_DIM)[:, None] + dim, mixed, live)
    else:
        part = (tile * KV_HEADS * GROUP + head) * splits + split
        tl.store(partials + (part * HEAD_DIM)[:, None] + dim, mixed, live)
        tl.store(log_sums + part, top + tl.log2(total), live_pair)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    split, dim = tl.arange(0, SPLITS_BLOCK), tl.arange(0, DIM_BLOCK)
    part = (tile * HEADS + head) * splits + split
    log_sum = tl.load(log_sums + part, split < splits, -float("inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    live = (split < splits)[:, None] & (dim < HEAD_DIM)[None, :]
    parts = tl.load(partials + part[:, None] * HEAD_DIM + dim[None, :], live, 0.0)
    mixed = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (tl.load(tiles + tile * 4) * HEADS + head) * HEAD_DIM + dim, mixed, dim < HEAD_DIM)
