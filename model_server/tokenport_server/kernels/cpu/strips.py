"""The micro-kernel for floats and for pairs of integers: some rows times a strip of 32 columns, summed in registers.

Weights, keys and values are all kept as strips. A strip is read in panels of two vectors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenport_server.kernels.cpu.byte_products import add_pair_products
from tokenport_server.kernels.cpu.compiler import LANES, REGISTERS, Pointer, kernel
from tokenport_server.kernels.cpu.vectors import (
    FLOATS,
    HALVES,
    I8,
    I32,
    I64,
    PAIRS,
    WORDS,
    advance,
    at,
    call,
    fma,
    instruction,
    linked,
    load,
    pointer,
    repeat,
    store,
)

STRIP = 32
PANEL = 2 * LANES
PANELS = STRIP // PANEL
TILE_ROWS = REGISTERS * 3 // 8  # two sums for each row, and a quarter of the registers for the operands
# These wait on memory, which a core reads faster in four streams: they fetch a strip's quarters in turn.
_FEW_ROWS = 4

# How a strip's numbers are stored. In BFLOAT16 a word holds two columns, LANES apart: a shift or a mask widens them.
# An element of the last two is a pair of integers, neighbours along the depth. In the place of each float, their rows
# hold a pair of 16-bit integers, and their sums are 32-bit integers.
BFLOAT16, FLOAT16, FLOAT32, SHORT_PAIRS, BYTE_PAIRS = _FORMATS = range(5)
_ELEMENT_BYTES = (2, 2, 4, 4, 2)


class Strip(NamedTuple):
    """Strides are in bytes."""

    address: int
    format: int
    depth: int
    row_stride: int
    panel_stride: int
    following: int  # the address of what is read next, which is fetched during the arithmetic


strip_type = types.NamedUniTuple(types.int64, len(Strip._fields), Strip)


def stride_from(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
    return builder.add(base, builder.mul(index, stride))


def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), at(builder, address, I8), I32(0), I32(2), I32(1))


@contextmanager
def plain_loop(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """A loop that LLVM may not unroll: it would mix the turns, and the sums would no longer fit the registers."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        body = builder.block
    hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    hints.operands = (hints, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    body.terminator.set_metadata("llvm.loop", hints)


def emit_cases(builder: ir.IRBuilder, chosen: ir.Value, cases: range, emit: Callable[[int], None]) -> None:
    """Jump to the code that `emit` unrolls for the chosen case."""
    done = builder.append_basic_block()
    switch = builder.switch(chosen, done)
    for case in cases:
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        emit(case)
        builder.branch(done)
    builder.position_at_end(done)


def load_panel(builder: ir.IRBuilder, address: ir.Value, number_format: int) -> list[ir.Value]:
    if number_format == BFLOAT16:
        words = builder.load(at(builder, address, WORDS), align=4)
        low, high = builder.shl(words, WORDS([16] * LANES)), builder.and_(words, WORDS([-1 << 16] * LANES))
        return [builder.bitcast(half, FLOATS) for half in (low, high)]
    if number_format == BYTE_PAIRS:
        first = at(builder, address, ir.VectorType(I8, 2 * LANES))
        pairs = (builder.sext(builder.load(builder.gep(first, [I64(i)]), align=2), PAIRS) for i in range(2))
        return [builder.bitcast(each, FLOATS) for each in pairs]
    first = at(builder, address, HALVES if number_format == FLOAT16 else FLOATS)
    vectors = [builder.load(builder.gep(first, [I64(i)]), align=2) for i in range(2)]
    return [builder.fpext(half, FLOATS) for half in vectors] if number_format == FLOAT16 else vectors


def _multiply_add(
    builder: ir.IRBuilder, number_format: int, left: ir.Value, right: ir.Value, sums: ir.Value
) -> ir.Value:
    if number_format not in (SHORT_PAIRS, BYTE_PAIRS):
        return fma(builder, left, right, sums)
    words = (builder.bitcast(each, WORDS) for each in (sums, left, right))
    return builder.bitcast(add_pair_products(builder, *words), FLOATS)


def _emit_tile(builder: ir.IRBuilder, operands: tuple[ir.Value, ...], number_format: int, rows: int) -> None:
    x, x_stride, strip_value, out, out_stride, add, fetch, fetch_step, quarter = operands
    strip = Strip(*cgutils.unpack_tuple(builder, strip_value))
    # Few rows take the whole strip in one pass, for enough sums in flight to hide the multiply-add's latency.
    panels = PANELS if rows * PANELS < TILE_ROWS else 1
    cells = [(row, column) for row in range(rows) for column in range(2 * panels)]

    offset = partial(stride_from, builder)

    cursor = cgutils.alloca_once_value(builder, fetch)
    step = builder.lshr(fetch_step, I64((PANELS // panels).bit_length() - 1))
    with plain_loop(builder, I64(PANELS // panels)) as sweep:
        first = builder.mul(sweep, I64(PANEL))
        targets = [
            advance(builder, out, offset(builder.add(first, I64(c * LANES)), I64(r), out_stride)) for r, c in cells
        ]
        sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in cells]
        with builder.if_then(add):
            for target, running in zip(targets, sums, strict=True):
                builder.store(load(builder, target), running)
        with plain_loop(builder, strip.depth) as k:
            ahead, move = builder.load(cursor), step
            for line in range(0, panels * PANEL * _ELEMENT_BYTES[number_format], 64):
                prefetch(builder, builder.add(ahead, I64(line)))
            if rows <= _FEW_ROWS:
                goes_on = builder.icmp_signed("<", ahead, offset(fetch, I64(3), quarter))
                move = builder.select(goes_on, quarter, offset(step, I64(-3), quarter))
            builder.store(builder.add(ahead, move), cursor)
            start = offset(offset(strip.address, sweep, strip.panel_stride), k, strip.row_stride)
            weights = [
                weight
                for panel in range(panels)
                for weight in load_panel(builder, offset(start, I64(panel), strip.panel_stride), number_format)
            ]
            for (row, column), running in zip(cells, sums, strict=True):
                if column == 0:
                    factor = repeat(builder, builder.load(advance(builder, x, offset(k, I64(row), x_stride))))
                total = _multiply_add(builder, number_format, factor, weights[column], builder.load(running))
                builder.store(total, running)
        for target, running in zip(targets, sums, strict=True):
            store(builder, target, builder.load(running))


_int = types.int64


@instruction(types.void, _int, pointer, _int, strip_type, pointer, _int, types.boolean, _int, _int, _int)
def _tile(builder: ir.IRBuilder, rows: ir.Value, *operands: ir.Value) -> None:
    def of_format(number_format: int) -> None:
        emit_cases(builder, rows, range(1, TILE_ROWS + 1), partial(_emit_tile, builder, operands, number_format))

    emit_cases(builder, builder.extract_value(operands[2], Strip._fields.index("format")), _FORMATS, of_format)


@linked(pointer, _int, _int, strip_type, pointer, _int, types.boolean)
def multiply(x: Pointer, x_stride: int, rows: int, strip: Strip, out: Pointer, out_stride: int, add: bool) -> None:
    """out[rows, 32] = x[rows, depth] @ strip, or += with `add`. Each output is summed along the depth in order."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    fetch_step = (STRIP * _ELEMENT_BYTES[strip.format] + tiles - 1) // tiles
    quarter = fetch_step * strip.depth // 4 if rows <= _FEW_ROWS else 0
    row = 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)
        fetch = strip.following + tile * fetch_step * strip.depth
        _tile(
            count,
            x + row * x_stride,
            x_stride,
            strip,
            out + row * out_stride,
            out_stride,
            add,
            fetch,
            fetch_step,
            quarter,
        )
        row += count


@instruction(types.void, pointer)
def fetch_line(builder: ir.IRBuilder, source: ir.Value) -> None:
    prefetch(builder, builder.ptrtoint(source, I64))


@kernel
def float_strip(address: int, number_format: int, depth: int, index: int) -> Strip:
    """One of a run of strips, each laid out as [panels, depth, PANEL]."""
    row_bytes = PANEL * (4 if number_format == FLOAT32 else 2)
    size = PANELS * depth * row_bytes
    return Strip(
        address + index * size, number_format, depth, row_bytes, depth * row_bytes, address + (index + 1) * size
    )
