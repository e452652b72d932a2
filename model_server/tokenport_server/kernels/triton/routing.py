"""A mixture's work around its products: choosing experts, grouping rows by expert, and adding up their outputs.

Every size that the host needs follows from the number of rows, so it never waits for a choice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.kernels.operands import Router, Routes

_BLOCK = 1024
_RULED_OUT = tl.constexpr(-1e30)  # below any score, and above the minus infinity of what is taken or does not exist


class Groups(NamedTuple):
    tiles: Tensor  # [tiles, 3]: a key, where the tile's rows start in `members`, and how many it has, which may be 0
    members: Tensor  # the rows, by key and then ascending


def route(logits: Tensor, router: Router) -> Routes:
    rows, experts = logits.shape
    routes = Routes(logits.new_empty(rows, router.top_k, dtype=torch.int32), logits.new_empty(rows, router.top_k))
    with torch.cuda.device_of(logits):
        _route[(rows,)](
            logits,
            router.choice_bias,
            router.expert_scales,
            *routes,
            float(router.scale),
            EXPERTS=experts,
            TOP_K=router.top_k,
            SIGMOID=router.sigmoid,
            NORMALIZE=router.normalize,
            GROUPS=router.groups,
            TOP_GROUPS=router.top_groups,
            BLOCK=triton.next_power_of_2(experts),
            num_warps=1,
        )
    return routes


def group(keys: Tensor, count: int, tile_rows: int) -> Groups:
    """Tiles of up to `tile_rows` rows with one key. The keys are int32, and less than `count`."""
    rows = len(keys)
    groups = Groups(keys.new_empty(min(rows, rows // tile_rows + count), 3), torch.empty_like(keys))
    with torch.cuda.device_of(keys):
        _group[(count,)](rows, keys, *groups, tile_rows, _BLOCK)
    return groups


def combine(outputs: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    """`outputs` has a row for each of the [rows, top_k] `weights`."""
    (rows, top_k), width = weights.shape, outputs.shape[1]
    out = outputs.new_empty(rows, width)
    with torch.cuda.device_of(outputs):
        _combine[rows, triton.cdiv(width, _BLOCK)](outputs, weights, shared, out, top_k, width, _BLOCK)
    return out


@triton.jit
def members_of(tiles: tl.tensor, members: tl.tensor, tile: tl.tensor, ROWS_BLOCK: tl.constexpr) -> tl.tensor:
    """A tile's rows as int64, and zeros after them."""
    index = tl.arange(0, ROWS_BLOCK)
    return tl.load(members + tl.load(tiles + tile * 3 + 1) + index, index < tl.load(tiles + tile * 3 + 2), 0).to(
        tl.int64
    )


@triton.jit
def _route(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    live = expert < EXPERTS
    scores = tl.load(logits + row * EXPERTS + expert, live, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranks = scores
    if choice_bias is not None:
        ranks += tl.load(choice_bias + expert, live, 0.0)
    ranks = tl.where(live, tl.where(ranks > _RULED_OUT, ranks, _RULED_OUT), -float("inf"))  # and so never NaN

    if TOP_GROUPS < GROUPS:
        SIZE: tl.constexpr = EXPERTS // GROUPS
        merits = tl.full([BLOCK], -float("inf"), tl.float32)  # by group
        for index in range(GROUPS):
            own = tl.where(expert // SIZE == index, ranks, -float("inf"))
            merit = tl.max(own)
            if SIZE > 1:
                merit += tl.max(tl.where(expert == _first_best(own, BLOCK), -float("inf"), own))
            merits = tl.where(expert == index, merit, merits)
        allowed = tl.where(live, _RULED_OUT, -float("inf"))
        for _ in range(TOP_GROUPS):
            best_group = _first_best(merits, BLOCK)
            allowed = tl.where(expert // SIZE == best_group, ranks, allowed)
            merits = tl.where(expert == best_group, -float("inf"), merits)
        ranks = allowed

    places = tl.full([BLOCK], TOP_K, tl.int32)
    for place in range(TOP_K):
        taken = expert == _first_best(ranks, BLOCK)
        places = tl.where(taken, place, places)
        ranks = tl.where(taken, -float("inf"), ranks)
    kept = places < TOP_K
    if NORMALIZE:
        scores /= tl.sum(tl.where(kept, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, live, 0.0)
    tl.store(chosen + row * TOP_K + places, expert, kept)
    tl.store(weights + row * TOP_K + places, scores * scale, kept)


@triton.jit
def _first_best(values: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), tl.arange(0, BLOCK), BLOCK))


@triton.jit(do_not_specialize=["rows"])
def _group(
    rows: tl.tensor, keys: tl.tensor, tiles: tl.tensor, members: tl.tensor, TILE_ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program takes one key, and needs nothing from the others.

    With n rows of lower keys, key k's tiles start at min(n, n // TILE_ROWS + k). Both grow by enough for k's rows.
    """
    key, index = tl.program_id(0), tl.arange(0, BLOCK)
    lower = tl.zeros([BLOCK], tl.int32)
    for start in range(0, rows, BLOCK):
        lower += (tl.load(keys + start + index, start + index < rows, 1 << 30) < key).to(tl.int32)
    first = tl.sum(lower)
    end = first
    for start in range(0, rows, BLOCK):
        own = tl.load(keys + start + index, start + index < rows, -1) == key
        tl.store(members + end + tl.cumsum(own.to(tl.int32), 0) - 1, start + index, own)
        end += tl.sum(own.to(tl.int32))

    first_tile = tl.minimum(first, first // TILE_ROWS + key)
    tile_count = tl.minimum(end, end // TILE_ROWS + key + 1) - first_tile
    for start in range(0, tile_count, BLOCK):
        at, live = tiles + (first_tile + start + index) * 3, start + index < tile_count
        member = first + (start + index) * TILE_ROWS
        tl.store(at, key + tl.zeros([BLOCK], tl.int32), live)
        tl.store(at + 1, member, live)
        tl.store(at + 2, tl.maximum(tl.minimum(end - member, TILE_ROWS), 0), live)


@triton.jit
def _combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    total = tl.zeros([BLOCK], tl.float32)
    for place in tl.static_range(TOP_K):
        choice = row * TOP_K + place
        total += tl.load(outputs + choice * WIDTH + column, live, 0.0).to(tl.float32) * tl.load(weights + choice)
    if shared is not None:
        total += tl.load(shared + row * WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total, live)
