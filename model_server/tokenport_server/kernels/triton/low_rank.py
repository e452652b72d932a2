"""Adding each row's own adapter's term to a product: two launches, however many adapters a step has."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.kernels.operands import Terms
from tokenport_server.kernels.reference import DITHER_HASH
from tokenport_server.kernels.triton import routing
from tokenport_server.kernels.triton.routing import Groups, members_of

_ROWS, _RANKS = tl.constexpr(16), tl.constexpr(16)  # to a tile: the least that tl.dot takes
_COLUMNS = tl.constexpr(128)
_DITHER_HASH = tl.constexpr(DITHER_HASH)
_SPLITS = 8  # of the inputs: a term has too few outputs to give every multiprocessor some


def group(keys: Tensor, count: int) -> Groups:
    return routing.group(keys, count, _ROWS.value)


def add_terms(product: Tensor, x: Tensor, terms: Terms, groups: Groups) -> None:
    (rows, inputs), outputs, tiles, rank = x.shape, product.shape[1], len(groups.tiles), terms.most_rank
    share = triton.cdiv(inputs, _SPLITS * _COLUMNS.value) * _COLUMNS.value
    splits = triton.cdiv(inputs, share)
    low = x.new_empty(rows, splits, rank, dtype=torch.float32)
    with torch.cuda.device_of(x):
        _shrink[tiles, splits, rank // _RANKS.value](*groups, terms.places, x, low, inputs, share, splits, rank)
        _expand[tiles, triton.cdiv(outputs, _COLUMNS.value)](
            *groups, terms.places, x, low, product, outputs, splits, rank, num_stages=1
        )


@triton.jit
def _shrink(
    tiles: tl.tensor,
    members: tl.tensor,
    places: tl.tensor,
    x: tl.tensor,
    low: tl.tensor,
    INPUTS: tl.constexpr,
    SHARE: tl.constexpr,
    SPLITS: tl.constexpr,
    MOST_RANK: tl.constexpr,
) -> None:
    tile, split, first_rank = tl.program_id(0), tl.program_id(1), tl.program_id(2) * _RANKS
    count, place = tl.load(tiles + tile * 3 + 2), places + tl.load(tiles + tile * 3) * 3
    ranks = tl.load(place + 2).to(tl.int32)
    if (count == 0) | (first_rank >= ranks):
        return
    a = _pointer(place, x)
    row, live_row = members_of(tiles, members, tile, _ROWS)[:, None], tl.arange(0, _ROWS)[:, None] < count
    rank = first_rank + tl.arange(0, _RANKS)
    sums = tl.zeros([_ROWS, _RANKS], tl.float32)
    for start in range(0, SHARE, _COLUMNS):
        column = split * SHARE + start + tl.arange(0, _COLUMNS)[None, :]
        values = tl.load(x + row * INPUTS + column, live_row & (column < INPUTS), 0.0)
        weights = tl.load(a + rank[:, None] * INPUTS + column, (rank[:, None] < ranks) & (column < INPUTS), 0.0)
        sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
    tl.store(low + (row * SPLITS + split) * MOST_RANK + rank[None, :], sums, live_row)


@triton.jit
def _expand(
    tiles: tl.tensor,
    members: tl.tensor,
    places: tl.tensor,
    x: tl.tensor,
    low: tl.tensor,
    product: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    MOST_RANK: tl.constexpr,
) -> None:
    """Of `x`, only the dtype is used."""
    tile = tl.program_id(0)
    count, place = tl.load(tiles + tile * 3 + 2), places + tl.load(tiles + tile * 3) * 3
    ranks = tl.load(place + 2).to(tl.int32)
    if (count == 0) | (ranks == 0):
        return
    b = _pointer(place + 1, x)
    row, live_row = members_of(tiles, members, tile, _ROWS)[:, None], tl.arange(0, _ROWS)[:, None] < count
    output = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    sums = tl.zeros([_ROWS, _COLUMNS], tl.float32)
    for start in range(0, ranks, _RANKS):
        rank = start + tl.arange(0, _RANKS)
        values = tl.zeros([_ROWS, _RANKS], tl.float32)
        for split in tl.static_range(SPLITS):
            values += tl.load(low + (row * SPLITS + split) * MOST_RANK + rank[None, :], live_row, 0.0)
        weights = tl.load(b + rank[:, None] * OUTPUTS + output, (rank[:, None] < ranks) & (output < OUTPUTS), 0.0)
        sums = tl.dot(values.to(weights.dtype), weights, sums, input_precision="ieee")
    at, live = product + row * OUTPUTS + output, live_row & (output < OUTPUTS)
    tl.store(at, _with_term(tl.load(at, live, 0.0), sums), live)


@triton.jit
def _with_term(product: tl.tensor, term: tl.tensor) -> tl.tensor:
    """As `reference.with_term`, but still in float32."""
    total = product.to(tl.float32) + term
    if product.dtype.primitive_bitwidth == 16:
        dropped = 23 - product.dtype.fp_mantissa_width
        noise = ((product.to(tl.int16, bitcast=True).to(tl.int32) & 0x7FFF) * _DITHER_HASH & 0xFFFF) >> (16 - dropped)
        cut = ((total.to(tl.int32, bitcast=True) + noise) >> dropped << dropped).to(tl.float32, bitcast=True)
        total = tl.where(total == total, cut, total)
    return total


@triton.jit
def _pointer(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A term is an allocation of its own, and so is aligned."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)
