"""The kernels of a layout of codes, which are generated from its fields.

Activations are rounded to 8-bit levels, with a unit for each span of 32. A band's levels are [spans, passes, rows].
The codes of one span are unpacked into registers once, and all rows of the band then pass over them. A group's
products are summed exactly, as integers, and its scale and the span's unit are applied to that sum.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenport_server.kernels.cpu import byte_products
from tokenport_server.kernels.cpu.codes import SPAN, Codes, pieces
from tokenport_server.kernels.cpu.compiler import LANES, REGISTERS, Pointer, compile_apart
from tokenport_server.kernels.cpu.layout import MULTIPLY, ROUND_ROW
from tokenport_server.kernels.cpu.strips import STRIP, plain_loop, prefetch, stride_from
from tokenport_server.kernels.cpu.vectors import (
    F32,
    FLOATS,
    HALVES,
    I8,
    I32,
    I64,
    WORDS,
    advance,
    at,
    call,
    fma,
    instruction,
    load,
    repeat,
    store,
)

_COLUMNS = REGISTERS // 16  # vectors of columns whose codes for one span fill half of the registers
_SUMS = REGISTERS // 4  # integer sums in flight, which hide the products' latency
_FETCH_DISTANCES = (4096, 512)  # each line is asked for twice, so far ahead: asking once reads 5 to 15% slower
_OCTETS, _REALS = ir.VectorType(I8, LANES), ir.VectorType(F32, SPAN)
_LEAST_TOP = 27 << 23  # the bits of 2^-100, which stands in for the largest of a span of zeros
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's lowest bits


@cache
def compile_kernels(layout: Codes) -> tuple[Any, Any]:
    emit_round = instruction(types.void, *ROUND_ROW)(partial(_emit_round_row, layout))
    emit_multiply = instruction(types.void, *MULTIPLY)(partial(_emit_multiply, layout))

    def round_row(x: Pointer, inputs: int, levels: int, row: int, rows: int) -> None:
        emit_round(x, inputs, levels, row, rows)

    def multiply(strip: int, inputs: int, levels: int, rows: int, out: Pointer, following: int) -> None:
        emit_multiply(strip, inputs, levels, rows, out, following)

    return (
        compile_apart(round_row, types.void(*ROUND_ROW), repr(layout)),
        compile_apart(multiply, types.void(*MULTIPLY), repr(layout)),
    )


def _value_bits(layout: Codes) -> int:
    """Of what a code stands for."""
    return max(abs(2 * value + 1) for value in layout.table).bit_length() if layout.table else layout.bits


def _excess(layout: Codes) -> int:
    """What is added to the weights' side of a product, so that it has no sign."""
    bits = _value_bits(layout)
    return 1 << bits - 1 if byte_products.takes_unsigned(bits) else 0


def _count(builder: ir.IRBuilder, inputs: ir.Value, size: int) -> ir.Value:
    return builder.udiv(builder.add(inputs, I64(size - 1)), I64(size))


def _all(kind: ir.VectorType, value: float) -> ir.Value:
    return kind([value] * kind.count)


def _emit_round_row(layout: Codes, builder: ir.IRBuilder, *operands: ir.Value) -> None:
    x, inputs, levels, row, rows = operands
    offset = partial(stride_from, builder)
    with plain_loop(builder, _count(builder, inputs, SPAN)) as span:
        values = builder.load(builder.gep(builder.bitcast(x, _REALS.as_pointer()), [span]), align=4)
        for turn in range(layout.passes):
            index = offset(row, offset(I64(turn), span, I64(layout.passes)), rows)
            values = _round_span(layout, builder, values, offset(levels, index, I64(layout.entry_bytes)))


def _round_span(layout: Codes, builder: ir.IRBuilder, values: ir.Value, entry: ir.Value) -> ir.Value:
    """Write an entry, and return what it leaves over.

    With offsets, a group's sum is what its levels stand for. Without, it is what takes the excess back out.
    """
    whole, small, size = ir.VectorType(I32, SPAN), ir.VectorType(I8, SPAN), min(layout.group, SPAN)

    def times(factors: ir.Value, scalar: ir.Value, addends: ir.Value) -> ir.Value:
        first = builder.insert_element(_REALS(None), scalar, I32(0))
        scalars = builder.shuffle_vector(first, first, whole(None))
        return call(builder, f"llvm.fma.v{SPAN}f32", _REALS, factors, scalars, addends)

    # Compared as integers, a NaN is the largest, so it reaches the unit.
    sizes = builder.and_(builder.bitcast(values, whole), _all(whole, 0x7FFFFFFF))
    top = call(builder, f"llvm.vector.reduce.umax.v{SPAN}i32", I32, sizes)
    top = builder.bitcast(call(builder, "llvm.umax.i32", I32, top, I32(_LEAST_TOP)), F32)
    unit = builder.fmul(top, F32(1 / 127))
    rounded = times(values, builder.fdiv(F32(127), top), _all(_REALS, _ROUNDER))
    octets = builder.trunc(builder.bitcast(rounded, whole), small)
    builder.store(octets, at(builder, entry, small), align=1)
    builder.store(unit, at(builder, builder.add(entry, I64(SPAN)), F32))
    for index in range(SPAN // size):
        lanes = ir.VectorType(I32, size)
        group = builder.shuffle_vector(octets, octets, lanes(list(range(index * size, (index + 1) * size))))
        total = call(builder, f"llvm.vector.reduce.add.v{size}i32", I32, builder.sext(group, lanes))
        if layout.offsets:
            total = builder.fmul(builder.sitofp(total, F32), unit)
        else:
            total = builder.mul(total, I32(-_excess(layout)))
        builder.store(total, at(builder, builder.add(entry, I64(SPAN + 4 + 4 * index)), total.type))
    return times(builder.fsub(_all(_REALS, _ROUNDER), rounded), unit, values)


def _unpack(builder: ir.IRBuilder, address: ir.Value, stride: int, bits: int, kind: ir.VectorType) -> list[ir.Value]:
    """Eight runs of bytes, from planes that are `stride` apart."""
    planes = [builder.load(at(builder, builder.add(address, I64(i * stride)), kind), align=1) for i in range(bits)]
    runs = []
    for run in range(8):
        value = kind(None)
        for plane, shift, width, place in pieces(bits, run):
            move = builder.lshr if shift > place else builder.shl
            moved = move(planes[plane], _all(kind, abs(shift - place)))
            value = builder.or_(value, builder.and_(moved, _all(kind, 0x01010101 * ((1 << width) - 1 << place))))
        runs.append(value)
    return runs


def _emit_multiply(layout: Codes, builder: ir.IRBuilder, *operands: ir.Value) -> None:
    """One row has a copy of the code to itself, with no loop over rows and with its totals in registers."""
    strip, inputs, levels, rows, out, _following = operands
    with builder.if_else(builder.icmp_signed("==", rows, I64(1))) as (one, several):
        with one:
            totals = builder.bitcast(cgutils.alloca_once(builder, FLOATS, size=STRIP // LANES), out.type)
            _emit_strip(layout, builder, strip, inputs, levels, I64(1), totals)
            for i in range(0, STRIP, LANES):
                store(builder, advance(builder, out, I64(i)), load(builder, advance(builder, totals, I64(i))))
        with several:
            _emit_strip(layout, builder, strip, inputs, levels, rows, out)


def _emit_strip(layout: Codes, builder: ir.IRBuilder, *operands: ir.Value) -> None:
    strip, inputs, levels, rows, out = operands
    offset, size = partial(stride_from, builder), layout.block_type.itemsize
    spans, together = layout.block // SPAN, _SUMS // _COLUMNS // max(SPAN // layout.group, 1)
    pass_bytes = builder.mul(rows, I64(layout.entry_bytes))
    with plain_loop(builder, rows) as row:
        for i in range(0, STRIP, LANES):
            store(builder, advance(builder, out, offset(I64(i), row, I64(STRIP))), FLOATS(None))
    with plain_loop(builder, _count(builder, inputs, layout.block)) as index:
        block = offset(strip, index, I64(size))
        steps = _unpack_steps(layout, builder, block) if layout.step_bits else None
        with plain_loop(builder, I64(spans)) as span:
            share = offset(block, span, I64(size // spans))
            for line, distance in product(range(0, size // spans, 64), _FETCH_DISTANCES):
                prefetch(builder, builder.add(share, I64(line + distance)))
            entries = offset(levels, offset(span, index, I64(spans)), builder.mul(pass_bytes, I64(layout.passes)))
            planes = offset(builder.add(block, I64(layout.start_of("codes"))), span, I64(4 * STRIP * layout.bits))
            with plain_loop(builder, I64(STRIP // LANES // _COLUMNS)) as sweep:
                columns = [offset(I64(i * LANES), sweep, I64(_COLUMNS * LANES)) for i in range(_COLUMNS)]
                codes = [_load_codes(layout, builder, offset(planes, column, I64(4))) for column in columns]
                scales = [_load_scales(layout, builder, block, steps, span, column) for column in columns]
                targets = [advance(builder, out, column) for column in columns]
                with plain_loop(builder, I64(layout.passes)) as turn:
                    emit = partial(
                        _emit_rows, layout, builder, codes, scales, offset(entries, turn, pass_bytes), targets
                    )
                    _over_rows(builder, rows, together, emit)


def _over_rows(builder: ir.IRBuilder, rows: ir.Value, together: int, emit: Callable[[list[ir.Value]], None]) -> None:
    tiles = builder.udiv(rows, I64(together))
    with plain_loop(builder, tiles) as tile:
        emit([stride_from(builder, I64(i), tile, I64(together)) for i in range(together)])
    with plain_loop(builder, builder.urem(rows, I64(together))) as rest:
        emit([stride_from(builder, rest, tiles, I64(together))])


def _unpack_steps(layout: Codes, builder: ir.IRBuilder, block: ir.Value) -> ir.Value:
    """The address of the block's steps, as bytes: [groups, scale and offset, STRIP]."""
    field, start = layout.block_type["steps"], layout.start_of("steps")
    run = ir.VectorType(I32, field.shape[1] // 4)
    runs = cgutils.alloca_once(builder, run, size=8)
    for index, value in enumerate(
        _unpack(builder, builder.add(block, I64(start)), field.shape[1], field.shape[0], run)
    ):
        builder.store(value, builder.gep(runs, [I64(index)]))
    return builder.ptrtoint(runs, I64)


def _load_codes(layout: Codes, builder: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """One vector of columns, for each four inputs of a span: their values, plus the excess."""
    quads, excess = _unpack(builder, address, 4 * STRIP, layout.bits, WORDS), _excess(layout)
    if layout.table:
        return [byte_products.look_up(builder, [value + excess for value in layout.table], quad) for quad in quads]
    return quads if excess else [builder.xor(quad, _all(WORDS, 0x80808080)) for quad in quads]


def _load_scales(
    layout: Codes, builder: ir.IRBuilder, block: ir.Value, steps: ir.Value | None, span: ir.Value, column: ir.Value
) -> list[list[ir.Value]]:
    """For each group in the span, its scale and any offset. The offset is that of values with the excess."""
    offset, kinds, groups = partial(stride_from, builder), 1 + layout.offsets, max(SPAN // layout.group, 1)

    def octets(address: ir.Value) -> ir.Value:
        return builder.zext(builder.load(at(builder, address, _OCTETS), align=1), WORDS)

    def read(group: int, kind: int) -> ir.Value:
        place = builder.add(column, I64((kind if steps else group * kinds + kind) * STRIP))
        if layout.exponents:
            return builder.bitcast(builder.shl(octets(builder.add(block, place)), _all(WORDS, 23)), FLOATS)
        value = builder.fpext(builder.load(at(builder, offset(block, place, I64(2)), HALVES), align=2), FLOATS)
        if steps is None:
            return value
        first = offset(builder.add(steps, column), span, I64(groups * kinds * STRIP))
        counts = octets(builder.add(first, I64((group * kinds + kind) * STRIP)))
        counts = builder.sub(counts, _all(WORDS, 0 if layout.offsets else 1 << layout.step_bits - 1))
        return builder.fmul(builder.sitofp(counts, FLOATS), value)

    scales = [[read(group, kind) for kind in range(kinds)] for group in range(groups)]
    if layout.offsets and not steps:
        return [[scale, fma(builder, scale, _all(FLOATS, -_excess(layout)), shift)] for scale, shift in scales]
    return scales


def _emit_rows(
    layout: Codes,
    builder: ir.IRBuilder,
    codes: list[list[ir.Value]],
    scales: list[list[list[ir.Value]]],
    entries: ir.Value,
    targets: list[ir.Value],
    rows: list[ir.Value],
) -> None:
    """Add one span's products to some rows' totals. `codes`, `scales` and `targets` are by vector of columns."""
    groups = len(scales[0])
    starts = [stride_from(builder, entries, row, I64(layout.entry_bytes)) for row in rows]

    def word(row: int, byte: int, kind: ir.Type = I32) -> ir.Value:
        return repeat(builder, builder.load(at(builder, builder.add(starts[row], I64(byte)), kind)))

    sums = {}
    for row in range(len(rows)):
        for group in range(groups):
            first = WORDS(None) if layout.offsets or not _excess(layout) else word(row, SPAN + 4 + 4 * group)
            for column in range(len(codes)):
                sums[row, group, column] = byte_products.Sum(builder, _value_bits(layout), first)
    for quad in range(8 // groups):
        for (row, group, column), running in sums.items():
            index = group * 8 // groups + quad
            running.add(codes[column][index], word(row, 4 * index))
    for row in range(len(rows)):
        for column, own in enumerate(scales):
            whole = [builder.sitofp(sums[row, group, column].result(), FLOATS) for group in range(groups)]
            scaled = builder.fmul(whole[0], own[0][0])
            for group in range(1, groups):
                scaled = fma(builder, whole[group], own[group][0], scaled)
            target = advance(builder, targets[column], builder.mul(rows[row], I64(STRIP)))
            total = fma(builder, scaled, word(row, SPAN, F32), load(builder, target))
            for group in range(groups if layout.offsets else 0):
                total = fma(builder, own[group][1], word(row, SPAN + 4 + 4 * group, F32), total)
            store(builder, target, total)
