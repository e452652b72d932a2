"""Matrix products over packed weights of any layout, with their bias, low-rank terms and activation.

An item is one strip for one band: rows that pass over the weights together. A mixture's bands are rows that picked
the same expert, so each expert's weights are read once.
"""

from tokenport_server.kernels.cpu.compiler import LANES, Pointer, Record, kernel
from tokenport_server.kernels.cpu.experts import most_bands
from tokenport_server.kernels.cpu.layout import MULTIPLY, ROUND_ROW
from tokenport_server.kernels.cpu.program import operation, row_of
from tokenport_server.kernels.cpu.records import MATRIX, PRODUCT
from tokenport_server.kernels.cpu.strips import STRIP, float_strip, multiply
from tokenport_server.kernels.cpu.team import phase
from tokenport_server.kernels.cpu.vectors import (
    Vector,
    exp,
    floats,
    fma,
    indirect,
    ints,
    load,
    longs,
    maximum,
    minimum,
    record_at,
    softcap,
    splat,
    store,
)

MAX_RANK = 1024  # of a low-rank term, over all the projections that a matrix joins
NARROW_STRIDE = MAX_RANK + 16
_MOST_ROWS, _FEWEST_ROWS = 96, 32  # in a full band
_BAND_BYTES = 512 << 10  # a band's levels stay in the core's own cache
_FEW_ROWS = 4  # each thread rounds these for itself, which is quicker than a phase
_HALF = STRIP // 2
_MATRIX_BYTES = MATRIX.itemsize
_matrix_at, _call_round_row, _call_multiply = record_at(MATRIX), indirect(*ROUND_ROW), indirect(*MULTIPLY)


def band_rows(row_bytes: int) -> int:
    return min(max(_BAND_BYTES // row_bytes // 8 * 8, _FEWEST_ROWS), _MOST_ROWS)


def scratch_bytes(band: int, row_bytes: int, order_size: int) -> int:
    """A band's sums, one row in the matrix's order, and the band's levels."""
    return 4 * STRIP * band + 4 * order_size + band * row_bytes


@operation(PRODUCT)
def product(member: Record, step: Record, op: Record, _row: int) -> None:
    rows, matrix = step.rows, _matrix_at(step.arena + op.matrices)
    strips, runs = matrix.count, step.run_count if op.number else 0
    sums = floats(step.scratch + member.index * step.scratch_bytes)
    spare = step.scratch + member.index * step.scratch_bytes + 4 * STRIP * op.band
    for run in phase(member, runs):
        _narrow(step, op, run, matrix.inputs)

    most = most_bands(rows * op.top_k, op.experts, op.band) if op.top_k else (rows + op.band - 1) // op.band
    size = (rows + most - 1) // most
    shared = rows > _FEW_ROWS and not op.top_k
    for row in phase(member, rows if shared else 0):
        top = row // size * size
        levels = step.levels + top * matrix.row_bytes
        _round_row(step, matrix, row_of(step, op.source, row), spare, levels, row - top, min(size, rows - top))

    held, table = -1, ints(step.bands)
    for item in phase(member, most * strips):
        # Outside an item, a late thread could not read how many bands a mixture has. So the items are as many as there
        # could be, and the idle ones are spread evenly.
        bands = table[0] if op.top_k else most
        done = item * bands // most
        if (item + 1) * bands // most == done:
            continue
        band, index = divmod(done, strips)
        top, count, following = band * size, min(size, rows - band * size), matrix
        if op.top_k:
            top, count = table[3 * band + 2], table[3 * band + 3]
            matrix = _matrix_at(step.arena + op.matrices + table[3 * band + 1] * _MATRIX_BYTES)
            following = _matrix_at(step.arena + op.matrices + table[3 * min(band + 1, bands - 1) + 1] * _MATRIX_BYTES)
        levels = step.levels + top * matrix.row_bytes if shared else spare + 4 * matrix.order_size
        for row in range(count if band != held and not shared else 0):
            x = row_of(step, op.source, ints(step.picks)[top + row] if op.gathers else top + row)
            _round_row(step, matrix, x, spare, levels, row, count)
        held = band
        strip = step.arena + matrix.strips + index * matrix.strip_bytes
        ahead = strip + matrix.strip_bytes if index + 1 < strips else step.arena + following.strips
        _call_multiply(longs(step.kernels)[matrix.multiply], strip, matrix.inputs, levels, count, sums, ahead)
        for run in range(runs):
            _add_term(step, op, run, index, top, count, sums)
        _finish(step, op, matrix, index, top, count, sums)


@kernel
def _round_row(step: Record, matrix: Record, x: Pointer, spare: int, levels: int, row: int, rows: int) -> None:
    if matrix.order:
        order = ints(step.arena + matrix.order)
        for i in range(matrix.order_size):
            floats(spare)[i] = x[order[i]] if order[i] >= 0 else 0
        x = floats(spare)
    _call_round_row(longs(step.kernels)[matrix.round_row], x, matrix.inputs, levels, row, rows)


@kernel
def _run(step: Record, op: Record, run: int) -> tuple[int, int, Pointer]:
    """A run's first and end rows, and its adapter's entry for this product."""
    first, end, slot = ints(step.runs)[3 * run], ints(step.runs)[3 * run + 1], ints(step.runs)[3 * run + 2]
    return int(first), int(end), longs(step.low_ranks + 32 * (slot * step.products + op.number))


@kernel
def _narrow(step: Record, op: Record, run: int, inputs: int) -> None:
    first, end, entry = _run(step, op, run)
    x, stride = row_of(step, op.source, first), longs(step.buffers)[2 * op.source + 1]
    for index in range((entry[0] + STRIP - 1) // STRIP):
        narrow = floats(step.narrow) + (first * NARROW_STRIDE + index * STRIP)
        multiply(x, stride, end - first, float_strip(entry[2], entry[1], inputs, index), narrow, NARROW_STRIDE, False)


@kernel
def _add_term(step: Record, op: Record, run: int, index: int, top: int, count: int, sums: Pointer) -> None:
    first, end, entry = _run(step, op, run)
    first, end = max(first, top), min(end, top + count)
    if entry[0] and first < end:
        narrow, strip = floats(step.narrow) + first * NARROW_STRIDE, float_strip(entry[3], entry[1], entry[0], index)
        multiply(narrow, NARROW_STRIDE, end - first, strip, sums + (first - top) * STRIP, STRIP, True)


@kernel
def _finish(step: Record, op: Record, matrix: Record, index: int, top: int, rows: int, sums: Pointer) -> None:
    bias = floats(step.arena + matrix.bias) + index * STRIP
    for i in range(0, rows * STRIP if matrix.bias else 0, LANES):
        store(sums + i, load(sums + i) + load(bias + i % STRIP))
    width = _HALF if op.gated else STRIP
    out, stride = row_of(step, op.target, top) + (op.column + index * width), longs(step.buffers)[2 * op.target + 1]
    if op.gated or op.ups:
        for row in range(rows):
            gates = sums + row * STRIP
            ups = gates + _HALF if op.gated else row_of(step, op.ups, top + row) + (op.up_column + index * STRIP)
            for i in range(0, width, LANES):
                store(out + (row * stride + i), _activate(op.activation, load(gates + i), load(ups + i)))
    else:
        scale, cap = splat(op.scale), op.softcap
        for row in range(rows):
            for i in range(0, STRIP, LANES):
                value = load(sums + (row * STRIP + i)) * scale
                store(out + (row * stride + i), softcap(value, cap) if cap else value)


@kernel
def _activate(activation: Record, gate: Vector, up: Vector) -> Vector:
    if activation.limit:
        gate = minimum(splat(activation.limit), gate)
        up = maximum(splat(-activation.limit), minimum(splat(activation.limit), up))
    power = gate * fma(gate * splat(-activation.cubic), gate, splat(-activation.slope))
    return gate * (up + splat(activation.up_offset)) / (splat(1.0) + exp(minimum(splat(80.0), power)))
