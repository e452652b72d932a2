"""The product of several rows and a matrix, or of each group of rows and its own matrix of a stack.

Packed weights are widened a tile at a time for the tensor cores.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.kernels.operands import Stack
from tokenport_server.kernels.triton.routing import Groups, members_of
from tokenport_server.kernels.triton.tables import as_constant, look_up


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int


# Up to this many rows the time goes to reading weights, so small tiles keep more multiprocessors at it.
_NARROW_ROWS = 64
_NARROW, _WIDE, _FOR_ANY_BATCH = Tile(16, 32, 128, 4), Tile(128, 128, 64, 8), Tile(64, 64, 64, 4)
_FLOAT32 = Tile(16, 32, 64, 4)  # which has no tensor cores at full precision, and needs far more registers
_BAND = 8  # tiles of rows that pass over the weights together, so that both stay in the L2 cache


def choose_tile(rows: int, dtype: torch.dtype, repeatable: bool) -> Tile:
    """`rows` is how many share a matrix."""
    if dtype == torch.float32:
        return _FLOAT32
    return _FOR_ANY_BATCH if repeatable else _NARROW if rows <= _NARROW_ROWS else _WIDE


def multiply(
    x: Tensor, stack: Stack, tile: Tile, groups: Groups | None = None, uses: int = 1, dtype: torch.dtype | None = None
) -> Tensor:
    """Each row of `x` gives `uses` neighbouring rows of the product. Those are what `groups` are made of."""
    rows, inputs, weight = len(x) * uses, x.shape[1], stack.weight
    out = x.new_empty(rows, stack.outputs, dtype=dtype)
    held: tuple[Tensor, Tensor | None, Tensor | None]
    if isinstance(weight, Tensor):
        held, group, bits, fp8, table = (weight, None, None), inputs, 0, False, 0
    else:
        group, bits, fp8, table = weight.group, weight.bits, weight.codes.is_floating_point(), as_constant(weight.table)
        # Triton has no FP8 type before sm_89.
        held = (weight.codes.view(torch.uint8) if fp8 else weight.codes, weight.scales, weight.offsets)
    tiles = len(groups.tiles) if groups else triton.cdiv(rows, tile.rows)
    with torch.cuda.device_of(x):
        _multiply_tile[min(tiles, _BAND), triton.cdiv(stack.outputs, tile.outputs), triton.cdiv(tiles, _BAND)](
            rows,
            tiles,
            *(groups or (None, None)),
            x,
            *held,
            stack.orders,
            stack.bias,
            out,
            USES=uses,
            OUTPUTS=stack.outputs,
            INPUTS=inputs,
            GROUP=group,
            BITS=bits,
            FP8=fp8,
            TABLE=table,
            RUN=math.gcd(group, tile.inputs),
            ROWS_BLOCK=tile.rows,
            OUTPUTS_BLOCK=tile.outputs,
            INPUTS_BLOCK=tile.inputs,
            num_warps=tile.warps,
        )
    return out


@triton.jit
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    line: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    FP8: tl.constexpr,
    TABLE: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS_BLOCK: tl.constexpr,
    INPUTS_BLOCK: tl.constexpr,
) -> tl.tensor:
    """A tile of weights in float32, from column `start`, with zeros outside the matrix. RUN columns share a scale."""
    byte = start // (8 // BITS) + tl.arange(0, INPUTS_BLOCK * BITS // 8)[None, :]
    held = tl.load(codes + line * (INPUTS * BITS // 8) + byte, live & (byte < INPUTS * BITS // 8), 0).to(tl.int32)
    if FP8:  # the same bits, moved to float16's places, stand for a 256th of the value
        values = ((held & 128) << 8 | (held & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        unsigned = tl.interleave(held & 15, held >> 4) if BITS == 4 else held + 128
        if TABLE != 0:
            unsigned = look_up(unsigned, TABLE)
        ZERO: tl.constexpr = 8 if BITS == 4 and TABLE == 0 else 128
        # Written into the low bits of 2**23, since a GPU converts integers to floats slowly.
        values = (unsigned | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    column = start + tl.arange(0, INPUTS_BLOCK // RUN)[None, :] * RUN
    group, inside = line * (INPUTS // GROUP) + column // GROUP, live & (column < INPUTS)
    runs = values.reshape(OUTPUTS_BLOCK, INPUTS_BLOCK // RUN, RUN)
    runs *= tl.load(scales + group, inside, 0.0).to(tl.float32)[:, :, None]
    if offsets is not None:
        runs += tl.load(offsets + group, inside, 0.0).to(tl.float32)[:, :, None]
    return runs.reshape(OUTPUTS_BLOCK, INPUTS_BLOCK)


@triton.jit(do_not_specialize=["rows", "tile_count"])
def _multiply_tile(
    rows: tl.tensor,
    tile_count: tl.tensor,
    tiles: tl.tensor,
    members: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    orders: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    USES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    FP8: tl.constexpr,
    TABLE: tl.constexpr,
    RUN: tl.constexpr,
    ROWS_BLOCK: tl.constexpr,
    OUTPUTS_BLOCK: tl.constexpr,
    INPUTS_BLOCK: tl.constexpr,
) -> None:
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    count = rows - tile * ROWS_BLOCK if tiles is None else tl.load(tiles + tile * 3 + 2, tile < tile_count, 0)
    if count <= 0:
        return
    output = tl.program_id(1) * OUTPUTS_BLOCK + tl.arange(0, OUTPUTS_BLOCK)
    line = output.to(tl.int64)
    if tiles is None:
        row = tile.to(tl.int64) * ROWS_BLOCK + tl.arange(0, ROWS_BLOCK)
    else:
        matrix = tl.load(tiles + tile * 3).to(tl.int64)
        row = members_of(tiles, members, tile, ROWS_BLOCK)
        line += matrix * OUTPUTS
    live_row, live_output = (tl.arange(0, ROWS_BLOCK) < count)[:, None], output < OUTPUTS
    source = x + (row // USES * INPUTS)[:, None]

    sums = tl.zeros([ROWS_BLOCK, OUTPUTS_BLOCK], tl.float32)
    for start in range(0, INPUTS, INPUTS_BLOCK):
        column = start + tl.arange(0, INPUTS_BLOCK)[None, :]
        inside = column < INPUTS
        if scales is None:
            weights = tl.load(weight + line[:, None] * INPUTS + column, live_output[:, None] & inside, 0.0)
        else:
            weights = _widen(
                weight,
                scales,
                offsets,
                line[:, None],
                live_output[:, None],
                start,
                INPUTS,
                GROUP,
                BITS,
                FP8,
                TABLE,
                RUN,
                OUTPUTS_BLOCK,
                INPUTS_BLOCK,
            ).to(x.dtype.element_ty)
        if orders is not None:
            column = tl.load(orders + matrix * INPUTS + column, inside, 0)
        values = tl.load(source + column, live_row & inside, 0.0).to(weights.dtype)
        sums = tl.dot(values, tl.trans(weights), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + line, live_output, 0.0).to(tl.float32)[None, :]
    tl.store(out + row[:, None] * OUTPUTS + output[None, :], sums, live_row & live_output[None, :])
