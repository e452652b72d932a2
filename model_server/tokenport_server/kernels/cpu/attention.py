"""Attention over the paged cache.

A block of keys is a strip, [head_dim, 32 tokens], and a block of values is strips side by side, [32 tokens, head_dim].
The context is cut into fixed segments, each with a softmax of its own, and these are merged in order. So the result
is the same whether one thread walks a token's segments or several share them.

With a cache of integers, queries and the softmax's weights are rounded to 16-bit levels too, since x86 multiplies those
at twice the rate of floats.
"""

from typing import NamedTuple

import numpy as np
from numba import from_dtype, types

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.cpu.cache import (
    LEVELS_NORM,
    block_at,
    key_strip,
    units_of,
    value_strip,
    values_offset,
)
from tokenport_server.kernels.cpu.compiler import LANES, Pointer, Record, kernel
from tokenport_server.kernels.cpu.program import operation, row_of
from tokenport_server.kernels.cpu.records import ATTENTION, STEP
from tokenport_server.kernels.cpu.strips import FLOAT32, STRIP, fetch_line, multiply
from tokenport_server.kernels.cpu.team import phase
from tokenport_server.kernels.cpu.vectors import (
    address_of,
    exp,
    first_lane,
    floats,
    fma,
    ints,
    largest,
    linked,
    load,
    load_integers,
    masked,
    maximum,
    pointer,
    softcap,
    splat,
    store,
    store_levels,
    total,
)

assert BLOCK_SIZE == STRIP

SEGMENT = 256  # tokens; more could overflow the sums of levels
TILE = 16  # the most tokens of a sequence whose queries pass over its cache together
SPLIT_ROWS = 4  # a step with no more rows than this has too few items for the threads, so its segments are items too
SCORE_STRIDE = SEGMENT + 16
STATE_EXTRA = 16  # a softmax's state is its weighted values, and then its top score, total weight and unit
_LOWEST = np.finfo(np.float32).min


class _Row(NamedTuple):
    """One query's part of a segment. `summary` is the end of its state."""

    scores: Pointer
    start: int
    end: int
    summary: Pointer
    integers: bool


def scratch_bytes(group: int, padded_dim: int) -> int:
    return 4 * TILE * group * (SCORE_STRIDE + 2 * (padded_dim + STATE_EXTRA)) + 4 * 2 * SEGMENT


@kernel
def _mask(op: Record, row: _Row, first_seen: int, end_seen: int, query_unit: float, key_units: Pointer) -> None:
    """Turn a query's sums into its scores, which are -inf outside the seen ones. Note the top one."""
    tops, cap = splat(-np.inf), op.softcap
    for offset in range(row.start, row.end, LANES):
        place = row.scores + offset
        scores = load_integers(place) * load(key_units + offset) * splat(query_unit) if row.integers else load(place)
        scores = masked(softcap(scores, cap) if cap else scores, first_seen - offset, end_seen - offset)
        store(place, scores)
        tops = maximum(tops, scores)
    row.summary[0] = largest(tops)


@kernel
def _weigh(row: _Row, value_units: Pointer) -> None:
    """Turn scores into weights, and note their total.

    For integers, each is multiplied by its value's unit and rounded. Those levels take the first half of the row.
    """
    top, totals, squares = splat(max(row.summary[0], _LOWEST)), splat(0.0), splat(1e-36)  # which keeps out denormals
    for offset in range(row.start, row.end, LANES):
        weights = exp(load(row.scores + offset) - top)
        totals = totals + weights
        if row.integers:
            weights = weights * load(value_units + offset)
            squares = fma(weights, weights, squares)
        store(row.scores + offset, weights)
    unit = np.sqrt(total(squares)) * np.float32(1 / LEVELS_NORM)
    row.summary[1], row.summary[2] = total(totals), unit
    for offset in range(row.start, row.end if row.integers else 0, LANES):
        store_levels(address_of(row.scores) + 2 * offset, load(row.scores + offset) * splat(np.float32(1) / unit))


@kernel
def _clear(op: Record, state: Pointer) -> None:
    for d in range(0, op.padded_dim, LANES):
        store(state + d, splat(0.0))
    state[op.padded_dim], state[op.padded_dim + 1] = -np.inf, 0


@kernel
def _merge(op: Record, state: Pointer, part: Pointer) -> None:
    top, weight = op.padded_dim, op.padded_dim + 1
    if part[weight] == 0:
        return
    new_top = max(state[top], part[top])
    kept, added = exp(splat(state[top] - new_top)), exp(splat(part[top] - new_top))
    for d in range(0, op.padded_dim, LANES):
        store(state + d, fma(load(state + d), kept, load(part + d) * added))
    state[top], state[weight] = new_top, state[weight] * first_lane(kept) + part[weight] * first_lane(added)


@kernel
def _last_seen(step: Record, op: Record, row: int) -> int:
    """It never falls from one of a sequence's rows to the next."""
    return ints(step.last_seen if op.both_ways else step.positions)[row]


@linked(from_dtype(STEP), from_dtype(ATTENTION), *4 * [types.int64], pointer, pointer)
def _attend_segment(
    step: Record, op: Record, head: int, row: int, tokens: int, segment: int, scores: Pointer, part: Pointer
) -> None:
    """The softmax states, over one segment alone, of `tokens` rows' queries that share one head's keys."""
    size, key_units = op.padded_dim + STATE_EXTRA, scores + TILE * op.group * SCORE_STRIDE
    queries, value_units, integers = tokens * op.group, key_units + SEGMENT, step.cache_format != FLOAT32
    position = ints(step.positions)[row]
    window = op.window if op.window else position + tokens
    base = segment * SEGMENT
    start = max(position + 1 - window - base, 0) // BLOCK_SIZE * BLOCK_SIZE
    end = min(_last_seen(step, op, row + tokens - 1) + 1 - base, SEGMENT)
    table_start = ints(step.window_table_starts if op.window else step.table_starts)[ints(step.sequences)[row]]
    table = ints(step.tables + 4 * (table_start + base // BLOCK_SIZE))
    query_rows = row_of(step, op.queries, 0) + (head * step.rows + row) * op.group * op.head_dim
    for offset in range(start, end, BLOCK_SIZE):
        keys = block_at(step, op, head, table[offset // BLOCK_SIZE])
        # Keys fetch the next keys, and the last ones the first values.
        following = block_at(step, op, head, table[start // BLOCK_SIZE]) + values_offset(step, op)
        if offset + BLOCK_SIZE < end:
            following = block_at(step, op, head, table[offset // BLOCK_SIZE + 1])
        units, strip = units_of(step, op, keys), key_strip(step, op, keys, following)
        for i in range(0, 2 * BLOCK_SIZE if integers else 0, 16):
            fetch_line(units + i)
        multiply(query_rows, op.head_dim, queries, strip, scores + offset, SCORE_STRIDE, False)
    for offset in range(start, end if integers else 0, LANES):
        units = units_of(step, op, block_at(step, op, head, table[offset // BLOCK_SIZE])) + offset % BLOCK_SIZE
        store(key_units + offset, load(units))
        store(value_units + offset, load(units + BLOCK_SIZE))
    # What an earlier owner left in the last block is kept out: a NaN there would survive a zero weight.
    for offset in range(max(end, 0), (end + LANES - 1) // LANES * LANES):
        value_units[offset] = 0
    for query in range(queries):
        own = _Row(scores + query * SCORE_STRIDE, start, end, part + (query * size + op.padded_dim), integers)
        first_seen = position + query // op.group + 1 - window - base
        end_seen = _last_seen(step, op, row + query // op.group) + 1 - base
        _clear(op, part + query * size)
        _mask(op, own, first_seen, end_seen, query_rows[(query + 1) * op.head_dim - 1], key_units)
        _weigh(own, value_units)
    for offset in range(start, end, BLOCK_SIZE):
        block = block_at(step, op, head, table[offset // BLOCK_SIZE])
        following = block_at(step, op, head, table[min(offset + BLOCK_SIZE, end - 1) // BLOCK_SIZE])
        weights = scores + (offset // 2 if integers else offset)
        for d in range(0, op.padded_dim, STRIP):
            strip = value_strip(step, op, block, following, min(end - offset, BLOCK_SIZE), d)
            multiply(weights, SCORE_STRIDE, queries, strip, part + d, size, True)
    for query in range(queries if integers else 0):
        sums = part + query * size
        for d in range(0, op.padded_dim, LANES):
            store(sums + d, load_integers(sums + d) * splat(sums[op.padded_dim + 2]))


@operation(ATTENTION)
def attend(member: Record, step: Record, op: Record, _row: int) -> None:
    size, whole = op.padded_dim + STATE_EXTRA, op.head_dim // LANES * LANES
    state = floats(step.scratch + member.index * step.scratch_bytes)
    part = state + TILE * op.group * size
    scores = part + TILE * op.group * size
    segments = (step.longest + SEGMENT - 1) // SEGMENT
    if op.window:
        segments = min(segments, (op.window + op.both_ways * SPLIT_ROWS + SEGMENT - 1) // SEGMENT + 1)
    split = step.rows <= SPLIT_ROWS and segments > 1
    for item in phase(member, op.kv_heads * step.rows * segments if split else 0):
        head, row = divmod(item // segments, step.rows)
        shared = floats(step.parts) + item * op.group * size
        _attend_segment(step, op, head, row, 1, _first_segment(step, op, row) + item % segments, scores, shared)
    for item in phase(member, op.kv_heads * step.rows):
        head, row = divmod(item, step.rows)
        sequence = ints(step.sequences)[row]
        if not split and (row - ints(step.row_starts)[sequence]) % TILE:
            continue
        tokens = 1 if split else min(TILE, ints(step.row_starts)[sequence + 1] - row)
        for query in range(tokens * op.group):
            merged = state + query * size
            _clear(op, merged)
            if op.sinks:
                merged[op.padded_dim] = floats(step.arena + op.sinks)[head * op.group + query % op.group]
                merged[op.padded_dim + 1] = 1
        first = _first_segment(step, op, row)
        for segment in range(first, _last_seen(step, op, row + tokens - 1) // SEGMENT + 1):
            if split:
                part = floats(step.parts) + (item * segments + segment - first) * op.group * size
            else:
                _attend_segment(step, op, head, row, tokens, segment, scores, part)
            for query in range(tokens * op.group):
                _merge(op, state + query * size, part + query * size)
        for query in range(tokens * op.group):
            token, member_head = divmod(query, op.group)
            merged = state + query * size
            out = row_of(step, op.target, row + token) + (head * op.group + member_head) * op.head_dim
            share = np.float32(1) / merged[op.padded_dim + 1]
            for d in range(0, whole, LANES):
                store(out + d, load(merged + d) * splat(share))
            for d in range(whole, op.head_dim):
                out[d] = merged[d] * share


@kernel
def _first_segment(step: Record, op: Record, row: int) -> int:
    return max(ints(step.positions)[row] + 1 - op.window, 0) // SEGMENT if op.window else 0
