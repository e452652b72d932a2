"""Paged attention: one kernel, launched once for a batch's decode tiles and once for its prefill tiles.

A program takes some pairs of a row and a query head, all of one tile and one KV head, so that each key that it loads
serves the whole group of heads. It keeps a running softmax, in base 2, over blocks of keys. Those blocks start at
multiples of their size, so a row meets the same ones in any tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.device_batch import SPARE_TILES, TILE_ROWS, DeviceBatch

_LEAST_BLOCK = 16  # of each side of tl.dot
_MERGED_DIMS = 64  # at a time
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
    sinks: Tensor | None = None,
    kind: int = 0,
    last_seen: Tensor | None = None,
    *,
    repeatable: bool = False,
) -> Tensor:
    """If `repeatable`, no context is split, and decode and prefill tiles share one compiled kernel."""
    _, heads, head_dim = queries.shape
    kv_heads = key_cache.shape[2]
    group = heads // kv_heads
    dim_block = max(triton.next_power_of_2(head_dim), _LEAST_BLOCK)
    dtype = queries.dtype if key_cache.itemsize == 1 else key_cache.dtype  # of the products
    head_bytes = dim_block * dtype.itemsize
    keys_block = max(min(_KEYS_BYTES // head_bytes, 64), _LEAST_BLOCK)
    # Float32 has no tensor cores at full precision, and like a very large head it needs far more registers for a pair.
    most_pairs = _LEAST_BLOCK if dtype == torch.float32 or dim_block > 256 else 64
    out = queries.new_empty(queries.shape)

    def launch(tiles: Tensor, rows: int, pairs_block: int, partials: Tensor | None, log_sums: Tensor | None) -> None:
        _attend[triton.cdiv(rows * group, pairs_block), kv_heads, len(tiles)](
            queries,
            key_cache,
            value_cache,
            sinks,
            last_seen,
            tiles,
            batch.table_starts[kind],
            batch.blocks,
            out,
            partials,
            log_sums,
            *queries.stride(),
            tiles.shape[1],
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
            num_warps=4 if dim_block <= 128 else 8,
            num_stages=3 if keys_block * head_bytes <= _KEYS_BYTES else 1,
        )

    with torch.cuda.device_of(queries):
        if len(batch.decode_tiles) and repeatable:
            launch(batch.decode_tiles, 1, most_pairs, None, None)
        elif len(batch.decode_tiles):
            split_tiles = len(batch.merges) + SPARE_TILES  # at most
            partials = out.new_empty(split_tiles, heads, head_dim, dtype=torch.float32)
            log_sums = out.new_empty(split_tiles, heads, dtype=torch.float32)
            launch(batch.decode_tiles, 1, _LEAST_BLOCK, partials, log_sums)
            _merge[len(batch.merges), heads](
                partials, log_sums, batch.merges, out, heads, head_dim, SPARE_TILES, _MERGED_DIMS
            )
        if len(batch.prefill_tiles):
            launch(batch.prefill_tiles, TILE_ROWS, most_pairs, None, None)
    return out


@triton.jit(do_not_specialize=["tile_width"])
def _attend(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    sinks: tl.tensor,
    last_seen: tl.tensor,
    tiles: tl.tensor,
    table_starts: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    dim_stride: tl.tensor,
    tile_width: tl.tensor,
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
    first_pair, kv_head = tl.program_id(0) * PAIRS_BLOCK, tl.program_id(1)
    tile = tiles + tl.program_id(2) * tile_width
    rows, split = tl.load(tile + 1), tl.load(tile + 4, tile_width > 4, 0)
    if partials is None:  # the first split takes the whole context
        rows = tl.where(split == 0, rows, 0)
    if first_pair >= rows * GROUP:
        return
    first_row, first_position = tl.load(tile).to(tl.int64), tl.load(tile + 2)
    table = blocks + tl.load(table_starts + tl.load(tile + 3))

    pair = first_pair + tl.arange(0, PAIRS_BLOCK)
    row, position = first_row + pair // GROUP, first_position + pair // GROUP
    head = (kv_head * GROUP + pair % GROUP).to(tl.int64)
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    live_pair = pair < rows * GROUP
    live = live_pair[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + (row * row_stride + head * head_stride)[:, None] + dim * dim_stride, live, 0.0)
    if not key_cache.dtype.element_ty.is_fp8():
        query = query.to(key_cache.dtype.element_ty)

    # The keys that any of these pairs sees, and then this split's share of them.
    end = first_position + tl.minimum(rows, tl.cdiv(first_pair + PAIRS_BLOCK, GROUP))
    last = position
    if last_seen is not None:
        last = tl.load(last_seen + row, live_pair, 0)
        end = tl.max(last) + 1
    oldest = 0
    if WINDOW > 0:
        oldest = tl.maximum(first_position + first_pair // GROUP - WINDOW + 1, 0)
    begin = oldest // KEYS_BLOCK * KEYS_BLOCK
    if partials is not None:
        splits = tl.load(tile + 5)
        share = tl.cdiv(end - begin, splits * KEYS_BLOCK) * KEYS_BLOCK
        begin += split * share
        end = tl.minimum(end, begin + share)

    top = tl.full([PAIRS_BLOCK], -1e30, tl.float32)  # finite, so that a pair which has seen no key yet makes no NaN
    total = tl.zeros([PAIRS_BLOCK], tl.float32)
    if sinks is not None:
        top = tl.load(sinks + head, live_pair, 0.0) * _LOG2_E
        total += (split == 0).to(tl.float32)  # each split starts from the sink, and only the first counts it
    mixed = tl.zeros([PAIRS_BLOCK, DIM_BLOCK], tl.float32)
    for start in range(begin, end, KEYS_BLOCK):
        key = start + tl.arange(0, KEYS_BLOCK)
        held = key < end  # any other slot may hold NaN
        if WINDOW > 0:
            held &= key >= oldest
        slot = tl.load(table + key // PAGE, held, 0).to(tl.int64) * PAGE + key % PAGE
        at = ((slot * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dim
        written = held[:, None] & (dim < HEAD_DIM)
        keys = tl.load(key_cache + at, written, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if SOFTCAP > 0:  # tanh(x) = 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        visible = key[None, :] <= last[:, None]
        if WINDOW > 0:
            visible &= key[None, :] > position[:, None] - WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(value_cache + at, written, 0.0).to(query.dtype)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        top = new_top

    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    mixed /= total[:, None]
    if partials is not None:  # noqa: SIM102 (only this test is settled at compile time)
        if splits > 1:
            part = tl.program_id(2) * KV_HEADS * GROUP + head
            tl.store(partials + (part * HEAD_DIM)[:, None] + dim, mixed, live)
            tl.store(log_sums + part, top + tl.log2(total), live_pair)
            return
    tl.store(out + ((row * KV_HEADS * GROUP + head) * HEAD_DIM)[:, None] + dim, mixed, live)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    merges: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    merge, head = merges + tl.program_id(0) * 3, tl.program_id(1)
    splits = tl.load(merge + 2)
    if splits == 0:
        return
    split = tl.arange(0, SPLITS_BLOCK)
    part = (tl.load(merge + 1) + split) * HEADS + head
    log_sum = tl.load(log_sums + part, split < splits, -float("inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    weights /= tl.sum(weights)
    target = out + (tl.load(merge).to(tl.int64) * HEADS + head) * HEAD_DIM
    for start in range(0, HEAD_DIM, DIM_BLOCK):
        dim = start + tl.arange(0, DIM_BLOCK)
        live = (split < splits)[:, None] & (dim < HEAD_DIM)[None, :]
        parts = tl.load(partials + part[:, None] * HEAD_DIM + dim[None, :], live, 0.0)
        tl.store(target + dim, tl.sum(parts * weights[:, None], 0), dim < HEAD_DIM)
