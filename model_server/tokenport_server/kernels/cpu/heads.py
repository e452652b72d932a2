"""From a projection's outputs to where attention reads them: the norms, the rope, and the write to the cache."""

import numpy as np

from tokenport_server.kernels.cpu.cache import write_query, write_token
from tokenport_server.kernels.cpu.compiler import LANES, Pointer, Record, kernel
from tokenport_server.kernels.cpu.program import operation, row_of
from tokenport_server.kernels.cpu.records import ANGLES, ATTENTION
from tokenport_server.kernels.cpu.team import phase
from tokenport_server.kernels.cpu.vectors import floats, ints, load, store, sum_squares


@operation(ANGLES, by_row=True)
def find_angles(member: Record, step: Record, op: Record, row: int) -> None:
    target = row_of(step, op.target, row)
    for i in range(op.turns):
        axis = ints(step.arena + op.axes)[i] if op.axes else 0
        angle = (
            np.float32(ints(step.rope_positions)[axis * step.rope_stride + row])
            * floats(step.arena + op.frequencies)[i]
        )
        target[i], target[op.turns + i] = np.cos(angle) * op.scale, np.sin(angle) * op.scale


@operation(ATTENTION, by_row=True)
def mean_head_squares(member: Record, step: Record, op: Record, row: int) -> None:
    """This rank's share of the mean. Ranks that hold the same keys each have a share of their part."""
    source, squares, keys = row_of(step, op.source, row), row_of(step, op.squares, row), op.kv_heads * op.head_dim
    squares[0] = sum_squares(source, keys * op.group) / max(op.query_norm.width, 1)
    squares[1] = sum_squares(source + keys * op.group, 0 if op.borrows else keys) / max(op.key_norm.width, 1)


@operation(ATTENTION)
def place_heads(member: Record, step: Record, op: Record, _row: int) -> None:
    """An item is one row's key and value for one head, and their group of queries."""
    dim, heads, spare = op.head_dim, op.kv_heads * op.group, floats(step.scratch + member.index * step.scratch_bytes)
    for item in phase(member, op.kv_heads * step.rows):
        head, row = divmod(item, step.rows)
        source, scale = row_of(step, op.source, row), op.scale
        if op.query_growth:
            scale *= np.float32(1 + op.query_growth * np.log1p(ints(step.positions)[row] // op.growth_period))
        key, value = source + (heads + head) * dim, source + (heads + op.kv_heads + head) * dim
        for index in range(op.group + (0 if op.borrows else 2)):
            kind = max(index - op.group + 1, 0)  # a query, the key or the value
            number = head if kind else head * op.group + index
            x = source + number * dim if kind == 0 else key if kind == 1 else value
            _prepare(step, op, kind, number, row, x)
            if kind == 0:
                query = row_of(step, op.queries, 0) + (item * op.group + index) * dim
                write_query(step, op, x, scale, query, spare)
        if not op.borrows:
            write_token(step, op, head, ints(step.window_slots if op.window else step.slots)[row], key, value, spare)


@kernel
def _prepare(step: Record, op: Record, kind: int, head: int, row: int, x: Pointer) -> None:
    """Norm, clip and turn one head, in place."""
    dim, clip, turns = op.head_dim, op.clip, op.turns if kind < 2 else 0
    norm = op.query_norm if kind == 0 else op.key_norm if kind == 1 else op.value_norm
    if norm.width:
        spans = op.squares != 0 and kind < 2
        mean = row_of(step, op.squares, row)[kind] if spans else sum_squares(x, dim) / np.float32(norm.width)
        scale = np.float32(1) / np.sqrt(mean + norm.epsilon)
        weight, weighted = floats(step.arena + norm.weight) + (head * dim if spans else 0), norm.weight != 0
        for d in range(dim):
            x[d] = x[d] * scale * weight[d] if weighted else x[d] * scale
    for d in range(dim if clip else 0):
        x[d] = clip if x[d] > clip else -clip if x[d] < -clip else x[d]
    angles, whole = row_of(step, op.angles, row), turns // LANES * LANES
    for d in range(0, whole, LANES):
        low, high, cosines, sines = load(x + d), load(x + turns + d), load(angles + d), load(angles + turns + d)
        store(x + d, low * cosines - high * sines)
        store(x + turns + d, high * cosines + low * sines)
    for d in range(whole, turns):
        a, b = x[d], x[turns + d]
        x[d], x[turns + d] = a * angles[d] - b * angles[turns + d], b * angles[d] + a * angles[turns + d]
