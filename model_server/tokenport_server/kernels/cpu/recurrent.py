"""The layers that keep a state in place of keys and values, and the gates that come with them.

The delta rule runs token by token. A state is stored in float32 just as it is held between tokens, so a token has the
same bits wherever a step begins or ends.
"""

import numpy as np
from llvmlite import ir
from numba import types

from tokenport_server.kernels.cpu.compiler import LANES, Pointer, Record, kernel
from tokenport_server.kernels.cpu.program import operation, row_of
from tokenport_server.kernels.cpu.records import CONVOLUTION, DELTA_RULE, GATE
from tokenport_server.kernels.cpu.strips import prefetch
from tokenport_server.kernels.cpu.team import phase
from tokenport_server.kernels.cpu.vectors import (
    FLOATS,
    I32,
    Vector,
    address_of,
    exp,
    floats,
    fma,
    instruction,
    ints,
    load,
    minimum,
    pointer,
    splat,
    store,
    sum_squares,
    vector,
)

TILE = 4 * LANES  # columns of a head's state that stay in the first-level cache while all rows pass over them
FACTORS = 16  # floats after a head's outputs, for the four numbers that its tiles share
_CHANNELS = 1024  # in an item of a convolution
_LINE = 16  # floats in a cache line
_ROWS_AHEAD = 4

Cells = tuple[Vector, Vector, Vector, Vector]  # one row of a tile


@instruction(types.void, pointer, vector)
def _stream(builder: ir.IRBuilder, target: ir.Value, value: ir.Value) -> None:
    """An aligned store that passes the caches by, which saves reading what it overwrites. It needs a `_fence`."""
    stored = builder.store(value, builder.bitcast(target, FLOATS.as_pointer()), align=4 * LANES)
    stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@instruction(types.void)
def _fence(builder: ir.IRBuilder) -> None:
    builder.fence("seq_cst")


@instruction(types.void, pointer)
def _prefetch(builder: ir.IRBuilder, source: ir.Value) -> None:
    prefetch(builder, address_of(builder, source))


@kernel
def _over_sigmoid(x: Vector) -> Vector:
    return splat(1.0) + exp(minimum(splat(80.0), splat(0.0) - x))


@kernel
def _state(step: Record, slot: int, offset: int) -> Pointer:
    return floats(step.states) + (slot * step.slot_floats + offset)


@operation(GATE, by_row=True)
def gate(member: Record, step: Record, op: Record, row: int) -> None:
    target, gates = row_of(step, op.target, row), row_of(step, op.gates, row)
    for i in range(0, op.width, LANES):
        store(target + i, load(target + i) / _over_sigmoid(splat(gates[0]) if op.single else load(gates + i)))


@operation(CONVOLUTION)
def convolve(member: Record, step: Record, op: Record, _row: int) -> None:
    """An item is some channels of one row."""
    channels, padded, width, gated = op.channels, op.padded, op.width, op.gated != 0
    for item in phase(member, (channels + _CHANNELS - 1) // _CHANNELS * step.rows):
        piece, row = divmod(item, step.rows)
        start, stop = piece * _CHANNELS, min((piece + 1) * _CHANNELS, channels)
        sequence, write = ints(step.sequences)[row], ints(step.state_writes)[row]
        place, target = row - ints(step.row_starts)[sequence], row_of(step, op.target, row)
        history, kept = _state(step, ints(step.state_reads)[sequence], op.state), _state(step, write, op.state)
        for tap in range(width):
            fresh = place + tap >= width - 1  # this step has the value, and else the history does
            x = row_of(step, op.source, row + tap - (width - 1)) if fresh else history + (place + tap) * padded
            weights, sums = (
                floats(step.arena + op.weights) + tap * padded,
                target if tap else floats(step.arena + op.bias),
            )
            for i in range(start, stop, LANES):
                value = load(x + i) * load(x + (2 * channels + i)) if gated and fresh else load(x + i)
                store(target + i, fma(value, load(weights + i), load(sums + i)))
                if write and tap:
                    store(kept + ((tap - 1) * padded + i), value)
        after = row_of(step, op.source, row) + channels
        for i in range(start, stop, LANES):
            total = load(target + i)
            store(target + i, total * load(after + i) if gated else total / _over_sigmoid(total))


@operation(DELTA_RULE)
def delta_rule(member: Record, step: Record, op: Record, _row: int) -> None:
    """An item is one value head of one sequence."""
    for item in phase(member, step.sequence_count * op.heads):
        sequence, head = divmod(item, op.heads)
        first, end = ints(step.row_starts)[sequence], ints(step.row_starts)[sequence + 1]
        for row in range(first, end):
            _fetch_inputs(step, op, head, min(row + _ROWS_AHEAD, end - 1))
            _find_factors(step, op, head, row)
        for column in range(0, op.padded_dim, TILE):
            _run_tile(step, op, sequence, head, column, floats(step.scratch + member.index * step.scratch_bytes))
        for row in range(first, end):
            _norm_and_gate(step, op, head, row)
        _fence()


@kernel
def _query(step: Record, op: Record, head: int, row: int) -> Pointer:
    """The head's key lies `op.keys` floats further on."""
    return row_of(step, op.source, row) + head // op.group * op.key_dim


@kernel
def _outputs(step: Record, op: Record, head: int, row: int) -> Pointer:
    return row_of(step, op.outputs, row) + head * (op.padded_dim + FACTORS)


@kernel
def _value(step: Record, op: Record, head: int, row: int) -> Pointer:
    return row_of(step, op.source, row) + (2 * op.keys + head * op.value_dim)


@kernel
def _z(step: Record, op: Record, head: int, row: int) -> Pointer:
    return row_of(step, op.gates, row) + (2 * op.keys + (op.heads + head) * op.value_dim)


@kernel
def _fetch_inputs(step: Record, op: Record, head: int, row: int) -> None:
    """A head's rows lie too far apart for the processor to foresee."""
    for i in range(0, op.key_dim, _LINE):
        _prefetch(_query(step, op, head, row) + i)
        _prefetch(_query(step, op, head, row) + (op.keys + i))
    for i in range(0, op.value_dim, _LINE):
        _prefetch(_value(step, op, head, row) + i)
        _prefetch(_z(step, op, head, row) + i)


@kernel
def _find_factors(step: Record, op: Record, head: int, row: int) -> None:
    """The decay, the strength of the update, and what scales the key and the query."""
    query, ba, one = _query(step, op, head, row), row_of(step, op.ba, row), np.float32(1)
    a = ba[op.heads + head] + floats(step.arena + op.step_bias)[head]
    log_decay = -floats(step.arena + op.rates)[head] * (a if a > 20 else np.log1p(np.exp(a)))
    factors = _outputs(step, op, head, row) + op.padded_dim
    factors[0] = 0 if log_decay < -60 else np.exp(log_decay)  # no denormals
    factors[1] = one / (one + np.exp(-ba[head]))
    factors[2] = 1 / np.sqrt(sum_squares(query + op.keys, op.key_dim) + 1e-6)
    factors[3] = 1 / np.sqrt((sum_squares(query, op.key_dim) + 1e-6) * op.key_dim)


@kernel
def _run_tile(step: Record, op: Record, sequence: int, head: int, column: int, work: Pointer) -> None:
    """One pass over the tile for each row updates it, and multiplies it by the query and by the next row's key."""
    first, end, dim = ints(step.row_starts)[sequence], ints(step.row_starts)[sequence + 1], op.key_dim
    offset = op.state + (head * op.padded_dim + column) * dim
    state, zero = _state(step, ints(step.state_reads)[sequence], offset), splat(0.0)
    following, key, recalled = state + dim * TILE, _query(step, op, head, first) + op.keys, (zero, zero, zero, zero)
    for i in range(dim):
        recalled = _add_times(recalled, key[i], _load(state + i * TILE))
    for row in range(first, end):
        query, outputs, write = _query(step, op, head, row), _outputs(step, op, head, row), ints(step.state_writes)[row]
        key, next_key = query + op.keys, _query(step, op, head, min(row + 1, end - 1)) + op.keys
        factors, kept, last = outputs + op.padded_dim, _state(step, write, offset), row + 1 == end
        decay, strength, key_scale = factors[0], factors[1], factors[2]
        value = _load(_value(step, op, head, row) + column)
        change = _times(_add_times(value, -decay * key_scale, recalled), strength * key_scale)
        mixed = recalled = (zero, zero, zero, zero)
        for i in range(dim):
            cells = _add_times(_times(_load(state + i * TILE), decay), key[i], change)
            mixed = _add_times(mixed, query[i], cells)
            if last:
                for ahead in range(0, TILE, _LINE):
                    _prefetch(following + (i * TILE + ahead))
            else:
                _store(work + i * TILE, cells)
                recalled = _add_times(recalled, next_key[i], cells)
            if write:
                _stream_cells(kept + i * TILE, cells)
        _store(outputs + column, _times(mixed, factors[3]))
        state = work


@kernel
def _norm_and_gate(step: Record, op: Record, head: int, row: int) -> None:
    dim, outputs, weight = op.value_dim, _outputs(step, op, head, row), floats(step.arena + op.norm.weight)
    scale = splat(1 / np.sqrt(sum_squares(outputs, dim) / dim + op.norm.epsilon))
    for i in range(0, dim, LANES):
        z = load(_z(step, op, head, row) + i)
        store(outputs + i, load(outputs + i) * scale * load(weight + i) * z / _over_sigmoid(z))
    target = row_of(step, op.target, row) + head * dim
    for i in range(dim):
        target[i] = outputs[i]


@kernel
def _load(source: Pointer) -> Cells:
    return load(source), load(source + LANES), load(source + 2 * LANES), load(source + 3 * LANES)


@kernel
def _store(target: Pointer, cells: Cells) -> None:
    store(target, cells[0])
    store(target + LANES, cells[1])
    store(target + 2 * LANES, cells[2])
    store(target + 3 * LANES, cells[3])


@kernel
def _stream_cells(target: Pointer, cells: Cells) -> None:
    _stream(target, cells[0])
    _stream(target + LANES, cells[1])
    _stream(target + 2 * LANES, cells[2])
    _stream(target + 3 * LANES, cells[3])


@kernel
def _times(cells: Cells, factor: float) -> Cells:
    by = splat(factor)
    return cells[0] * by, cells[1] * by, cells[2] * by, cells[3] * by


@kernel
def _add_times(base: Cells, factor: float, cells: Cells) -> Cells:
    by = splat(factor)
    return (
        fma(cells[0], by, base[0]),
        fma(cells[1], by, base[1]),
        fma(cells[2], by, base[2]),
        fma(cells[3], by, base[3]),
    )
