"""The layout that holds 16-bit floats as 16-bit integers, which x86 multiplies at twice the rate of floats.

A strip is its columns' scales, and then its panels. A panel is [inputs / 2, PANEL, 2]: one instruction takes a pair of
inputs for each column. A row is its 16-bit levels, and then the unit of each group of them.
"""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from msgspec import Struct
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.kernels.cpu.compiler import LANES, PAIR_PRODUCT, REGISTERS, Pointer, compile_apart, entry
from tokenport_server.kernels.cpu.layout import MULTIPLY, ROUND_ROW, as_bits, in_strips
from tokenport_server.kernels.cpu.strips import PANEL, PANELS, STRIP, emit_cases, plain_loop, prefetch, stride_from
from tokenport_server.kernels.cpu.vectors import (
    F32,
    FLOATS,
    HALVES,
    I32,
    I64,
    PAIRS,
    SHORTS,
    WORDS,
    advance,
    at,
    call,
    floats,
    fma,
    instruction,
    ints,
    load,
    pointer,
    repeat,
    round_to_levels,
    splat,
    store,
    store_levels,
    total,
    vector,
)

GROUP = 64  # inputs that are summed as integers
_LARGEST_LEVEL = 32767
# A group's sum is at most the product of two norms, so with these it fits 32 bits.
_LEVELS_NORM, _CODES_NORM = 65400, 32700
_TILE_ROWS = REGISTERS // 4
_SCALE_BYTES = 4 * STRIP
_QUAD_BYTES = 8 * PANEL  # of a panel, for four inputs
_FETCH_DISTANCE = 6 << 10  # how far ahead it fetches weights that it passes over once
_int = types.int64


class Words(Struct, frozen=True, tag=True):
    """A weight moves by at most 1/_CODES_NORM of its column's largest group norm.

    A scale is a power of two, so most bfloat16 weights do not move at all.
    """

    def row_bytes(self, inputs: int) -> int:
        return _row_bytes(inputs)

    def pack(self, weight: Tensor, gated: bool) -> NDArray[Any]:
        sources = in_strips(np.arange(1, len(weight) + 1), gated) - 1
        strips = np.zeros(len(sources), _strip_type(weight.shape[1]))
        _pack(as_bits(weight), weight.dtype == torch.float16, sources, strips.ctypes.data, np.empty(GROUP, np.int16))
        return strips

    def unpack(self, strips: NDArray[np.uint8], outputs: NDArray[np.int32]) -> NDArray[np.float32]:
        fields = strips.view(_strip_type((strips.shape[1] - _SCALE_BYTES) // (2 * STRIP)))[:, 0]
        strip, column = np.divmod(outputs, STRIP)
        codes = np.ascontiguousarray(fields["pairs"][strip, column // PANEL, :, column % PANEL]).view(np.int16)
        return codes * fields["scales"][strip, column, None]


@cache
def _strip_type(inputs: int) -> "np.dtype[np.void]":
    return np.dtype([("scales", np.float32, STRIP), ("pairs", np.uint32, (PANELS, inputs // 2, PANEL))])


@cache
def compile_kernels(_layout: Words) -> tuple[Any, Any]:
    return compile_apart(_round_row, types.void(*ROUND_ROW)), compile_apart(_multiply, types.void(*MULTIPLY))


@register_jitable
def _row_bytes(inputs: int) -> int:
    """An odd number of cache lines, so that rows share no cache set."""
    return (2 * inputs + 4 * inputs // GROUP + 127) // 128 * 128 + 64


@instruction(vector, _int, types.boolean)
def _widen(builder: ir.IRBuilder, address: ir.Value, float16: ir.Value) -> ir.Value:
    bits = builder.load(at(builder, address, SHORTS), align=2)
    brain = builder.bitcast(builder.shl(builder.zext(bits, WORDS), WORDS([16] * LANES)), FLOATS)
    return builder.select(float16, builder.fpext(builder.bitcast(bits, HALVES), FLOATS), brain)


@entry
def _pack(weight: Any, float16: bool, sources: Any, strips: int, codes: Any) -> None:
    """`sources` has the output that each column of each strip holds, or -1."""
    inputs, start, spare = weight.shape[1], np.int64(weight.ctypes.data), np.int64(codes.ctypes.data)
    for index in range(len(sources)):
        strip = strips + index * (_SCALE_BYTES + 2 * STRIP * inputs)
        for column in range(STRIP):
            row, most = start + 2 * inputs * sources[index, column], np.float32(1e-30)
            for first in range(0, inputs if sources[index, column] >= 0 else 0, GROUP):
                squares = splat(0.0)
                for i in range(GROUP // LANES):
                    value = _widen(row + 2 * (first + i * LANES), float16)
                    squares = fma(value, value, squares)
                most = max(most, total(squares))
            floats(strip)[column] = np.exp2(np.ceil(np.log2(np.sqrt(most) / _CODES_NORM)))
        for first in range(0, inputs, GROUP):
            for column in range(STRIP):
                if sources[index, column] >= 0:
                    row, steps = start + 2 * inputs * sources[index, column], np.float32(1) / floats(strip)[column]
                    for i in range(0, GROUP, LANES):
                        store_levels(spare + 2 * i, _widen(row + 2 * (first + i), float16) * splat(steps))
                    pairs = ints(strip + _SCALE_BYTES + 2 * PANEL * (column // PANEL * inputs + first))
                    for i in range(GROUP // 2):
                        pairs[i * PANEL + column % PANEL] = ints(spare)[i]


def _round_row(x: Pointer, inputs: int, levels: int, row: int, rows: int) -> None:
    """Each group has a unit of its own, so an outlier costs the other groups nothing."""
    levels += row * _row_bytes(inputs)
    for group in range(inputs // GROUP):
        first = group * GROUP
        unit = round_to_levels(x + first, GROUP, _LARGEST_LEVEL, _LEVELS_NORM, levels + 2 * first)
        floats(levels + 2 * inputs)[group] = unit


def _emit_tile(builder: ir.IRBuilder, operands: tuple[ir.Value, ...], rows: int) -> None:
    levels, stride, panel, groups, scales, out, fetch, fetch_step = operands
    offset, lines = partial(stride_from, builder), _QUAD_BYTES // 64
    cells = [(row, column) for row in range(rows) for column in range(2)]
    totals = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
    with plain_loop(builder, groups) as group:
        sums = {cell: cgutils.alloca_once_value(builder, WORDS(None)) for cell in cells}
        with plain_loop(builder, I64(GROUP // 4)) as quad:
            done = offset(quad, group, I64(GROUP // 4))
            for line in range(lines):
                prefetch(builder, offset(fetch, offset(I64(line), done, I64(lines)), fetch_step))
            source = at(builder, offset(panel, done, I64(_QUAD_BYTES)), PAIRS)
            for pair in range(2):
                codes = [builder.load(builder.gep(source, [I64(2 * pair + column)]), align=2) for column in range(2)]
                first = offset(builder.add(levels, I64(4 * pair)), done, I64(8))
                for row, column in cells:
                    word = repeat(builder, builder.load(at(builder, offset(first, I64(row), stride), I32)))
                    products = call(builder, str(PAIR_PRODUCT), WORDS, codes[column], builder.bitcast(word, PAIRS))
                    builder.store(builder.add(builder.load(sums[row, column]), products), sums[row, column])
        units = offset(offset(levels, groups, I64(2 * GROUP)), group, I64(4))
        for row, column in cells:
            unit = repeat(builder, builder.load(at(builder, offset(units, I64(row), stride), F32)))
            whole = builder.sitofp(builder.load(sums[row, column]), FLOATS)
            builder.store(fma(builder, whole, unit, builder.load(totals[row, column])), totals[row, column])
    for row, column in cells:
        scale = load(builder, advance(builder, scales, I64(column * LANES)))
        target = advance(builder, out, I64(row * STRIP + column * LANES))
        store(builder, target, builder.fmul(builder.load(totals[row, column]), scale))


@instruction(types.void, _int, _int, _int, _int, _int, pointer, pointer, _int, _int)
def _tile(builder: ir.IRBuilder, rows: ir.Value, *operands: ir.Value) -> None:
    emit_cases(builder, rows, range(1, _TILE_ROWS + 1), partial(_emit_tile, builder, operands))


def _multiply(strip: int, inputs: int, levels: int, rows: int, out: Pointer, following: int) -> None:
    size, stride, tiles = 2 * PANEL * inputs, _row_bytes(inputs), (rows + _TILE_ROWS - 1) // _TILE_ROWS
    fetch_step = (64 + tiles - 1) // tiles
    for index in range(PANELS):
        panel, scales, row = strip + _SCALE_BYTES + index * size, floats(strip) + index * PANEL, 0
        # Several tiles pass over the same panel, so they share the fetching of the next one.
        ahead = panel + _FETCH_DISTANCE if tiles == 1 else panel + size if index + 1 < PANELS else following
        for tile in range(tiles):
            count = (rows - row) // (tiles - tile)
            target, fetch = out + (row * STRIP + index * PANEL), ahead + size * tile // tiles
            _tile(count, levels + row * stride, stride, panel, inputs // GROUP, scales, target, fetch, fetch_step)
            row += count
