"""The micro-kernel for 8-bit and 4-bit weights.

Each row of activations is rounded to 16-bit levels, which loses next to nothing. Levels times codes are summed as
integers, two inputs to an instruction, and each group's sum is then scaled.

A panel holds, group by group, PANEL float16 scales and then the codes. These come four inputs at a time, as four
vectors of [LANES columns, 2 inputs]: both halves of the panel for one pair of inputs, and then for the next pair.
With 8 bits the vectors follow each other. With 4, they are the four nibbles of one vector's 16-bit lanes.
"""

from functools import partial

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils

from tokenport_server.kernels.cpu.compiler import LANES, PAIR_PRODUCT, REGISTERS, Pointer, Record, kernel
from tokenport_server.kernels.cpu.memory import row_stride
from tokenport_server.kernels.cpu.records import MATRIX
from tokenport_server.kernels.cpu.strips import (
    FLOAT16,
    INT4,
    INT8,
    PANEL,
    PANELS,
    STRIP,
    Strip,
    emit_cases,
    float_strip,
    load_panel,
    multiply,
    plain_loop,
    prefetch,
    stride_from,
    strip_type,
)
from tokenport_server.kernels.cpu.vectors import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    WORDS,
    Vector,
    advance,
    at,
    call,
    floats,
    fma,
    instruction,
    ints,
    largest,
    linked,
    load,
    maximum,
    pointer,
    repeat,
    splat,
    store,
    total,
    vector,
)

SHORTEST_GROUP, LONGEST_GROUP = 16, 256  # a group is whole vectors, and a longer one's sum could overflow
_TILE_ROWS = REGISTERS // 4
_PAIRS = ir.VectorType(I16, 2 * LANES)


def level_stride(inputs: int) -> int:
    """Bytes for one row: its levels in the room of as many floats, then its unit, then each group's sum."""
    return 4 * row_stride(inputs + 1 + inputs // SHORTEST_GROUP)


def _pair_products(builder: ir.IRBuilder, codes: ir.Value, levels: ir.Value) -> ir.Value:
    if PAIR_PRODUCT:
        return call(builder, PAIR_PRODUCT, WORDS, codes, levels)
    products = []
    for first in range(2):
        lanes = WORDS(list(range(first, 2 * LANES, 2)))
        products.append(
            builder.mul(*(builder.sext(builder.shuffle_vector(v, v, lanes), WORDS) for v in (codes, levels)))
        )
    return builder.add(*products)


def _load_codes(builder: ir.IRBuilder, address: ir.Value, number_format: int, index: int) -> ir.Value:
    if number_format == INT8:
        first = at(builder, address, ir.VectorType(I8, 2 * LANES))
        return builder.sext(builder.load(builder.gep(first, [I64(index)]), align=1), _PAIRS)
    nibbles = builder.load(at(builder, address, _PAIRS), align=1)
    return builder.ashr(builder.shl(nibbles, _PAIRS([12 - 4 * index] * 2 * LANES)), _PAIRS([12] * 2 * LANES))


def _emit_tile(builder: ir.IRBuilder, operands: tuple[ir.Value, ...], number_format: int, rows: int) -> None:
    levels, stride, strip_value, group_size, out, fetch, fetch_step = operands
    strip, offset = Strip(*cgutils.unpack_tuple(builder, strip_value)), partial(stride_from, builder)
    quad_bytes = I64(PANEL * (4 if number_format == INT8 else 2))
    quads = builder.lshr(group_size, I64(2))
    cells = [(row, column) for row in range(rows) for column in range(2)]
    with plain_loop(builder, strip.depth) as group:
        scales = offset(strip.address, group, strip.row_stride)
        sums = {cell: cgutils.alloca_once_value(builder, WORDS(None)) for cell in cells}
        with plain_loop(builder, quads) as quad:
            done = offset(quad, group, quads)
            prefetch(builder, offset(fetch, done, fetch_step))
            source = offset(builder.add(scales, I64(2 * PANEL)), quad, quad_bytes)
            for pair in range(2):
                codes = [_load_codes(builder, source, number_format, 2 * pair + column) for column in range(2)]
                first = offset(builder.add(levels, I64(4 * pair)), done, I64(8))
                for row, column in cells:
                    word = builder.load(at(builder, offset(first, I64(row), stride), I32))
                    products = _pair_products(builder, codes[column], builder.bitcast(repeat(builder, word), _PAIRS))
                    builder.store(builder.add(builder.load(sums[row, column]), products), sums[row, column])
        factors = load_panel(builder, scales, FLOAT16)
        for row, column in cells:
            target = advance(builder, out, I64(row * STRIP + column * LANES))
            whole = builder.sitofp(builder.load(sums[row, column]), FLOATS)
            store(builder, target, fma(builder, whole, factors[column], load(builder, target)))


_int = types.int64


@instruction(types.void, _int, _int, _int, strip_type, _int, pointer, _int, _int)
def _tile(builder: ir.IRBuilder, rows: ir.Value, *operands: ir.Value) -> None:
    emit_cases(builder, operands[2], (INT8, INT4), rows, _TILE_ROWS, partial(_emit_tile, builder, operands))


@instruction(vector, _int, vector)
def _store_levels(builder: ir.IRBuilder, address: ir.Value, values: ir.Value) -> ir.Value:
    """Round, store as 16-bit integers, and return what was stored."""
    rounded = call(builder, f"llvm.rint.v{LANES}f32", FLOATS, values)
    shorts = ir.VectorType(I16, LANES)
    builder.store(builder.trunc(builder.fptosi(rounded, WORDS), shorts), at(builder, address, shorts), align=2)
    return rounded


@kernel
def _magnitude(value: Vector) -> Vector:
    return maximum(value, splat(0.0) - value)


@kernel
def round_row(matrix: Record, x: Pointer, levels: int) -> None:
    """Write one row's levels, in the order of the matrix's columns."""
    if matrix.order:  # the levels are half as wide, so they never overtake the floats that they are made from
        for i in range(matrix.inputs):
            floats(levels)[i] = x[ints(matrix.order)[i]]
        x = floats(levels)
    tops, check = splat(1e-30), splat(0.0)
    for i in range(0, matrix.inputs, LANES):
        tops = maximum(_magnitude(load(x + i)), tops)
        check = fma(load(x + i), splat(0.0), check)  # carries a NaN or an infinity into the unit
    unit = largest(tops) / 32767 + total(check)
    summary = floats(levels + 4 * matrix.inputs)
    for group in range(matrix.inputs // matrix.group):
        sums = splat(0.0)
        for i in range(group * matrix.group, (group + 1) * matrix.group, LANES):
            sums = sums + _store_levels(levels + 2 * i, load(x + i) * splat(1 / unit))
        summary[1 + group] = total(sums)
    summary[0] = unit


@linked(from_dtype(MATRIX), _int, _int, _int, _int, pointer)
def multiply_codes(matrix: Record, index: int, levels: int, stride: int, rows: int, out: Pointer) -> None:
    """out[rows, STRIP] = the rounded rows @ one strip of the matrix."""
    groups = matrix.inputs // matrix.group
    group_bytes = PANEL * (2 + matrix.group // (1 if matrix.format == INT8 else 2))
    size = groups * group_bytes
    for i in range(0, rows * STRIP, LANES):
        store(out + i, splat(0.0))
    tiles = (rows + _TILE_ROWS - 1) // _TILE_ROWS
    quads = tiles * matrix.inputs // 4
    for panel in range(PANELS):
        address = matrix.address + (index * PANELS + panel) * size
        strip = Strip(address, matrix.format, groups, group_bytes, 0, address + size)
        row = 0
        for tile in range(tiles):
            count = (rows - row) // (tiles - tile)
            target, fetch = out + (row * STRIP + panel * PANEL), strip.following + size * tile // tiles
            _tile(count, levels + row * stride, stride, strip, matrix.group, target, fetch, (size + quads - 1) // quads)
            row += count
    summaries = floats(levels + 4 * matrix.inputs)
    if matrix.offsets:
        multiply(
            summaries + 1, stride // 4, rows, float_strip(matrix.offsets, FLOAT16, groups, index), out, STRIP, True
        )
    for row in range(rows):
        for i in range(row * STRIP, (row + 1) * STRIP, LANES):
            store(out + i, load(out + i) * splat(summaries[row * stride // 4]))
