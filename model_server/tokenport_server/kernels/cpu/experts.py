"""Routing: which experts each row picks, the picks grouped by expert, and the sum of what they give.

A row's choice reads nothing but its own scores, and its picks are added up in the order of their scores.
"""

import numpy as np

from tokenport_server.kernels.cpu.compiler import LANES, Pointer, Record, kernel
from tokenport_server.kernels.cpu.program import operation, row_of
from tokenport_server.kernels.cpu.records import COMBINE, ROUTER
from tokenport_server.kernels.cpu.team import phase
from tokenport_server.kernels.cpu.vectors import (
    address_of,
    exp,
    floats,
    fma,
    ints,
    largest,
    load,
    maximum,
    minimum,
    splat,
    store,
    total,
)

_FEW_ROWS = 4  # are not worth a phase of their own


def scratch_bytes(experts: int) -> int:
    return 4 * 2 * (experts + LANES)


@kernel
def most_bands(picks: int, experts: int, band: int) -> int:
    return min(picks, experts + picks // band)


@operation(ROUTER)
def route(member: Record, step: Record, op: Record, _row: int) -> None:
    scratch = step.scratch + member.index * step.scratch_bytes
    few = step.rows <= _FEW_ROWS
    for row in phase(member, 0 if few else step.rows):
        _choose(step, op, row, floats(scratch))
    for _ in phase(member, 1):
        for row in range(step.rows if few else 0):
            _choose(step, op, row, floats(scratch))
        _group(step, op, ints(scratch))


@kernel
def _choose(step: Record, op: Record, row: int, ranks: Pointer) -> None:
    scores, weights, count = row_of(step, op.scores, row), row_of(step, op.choices, row), op.experts
    _score(scores, count, op.sigmoid)
    for expert in range(count):
        ranks[expert] = scores[expert] + (floats(step.arena + op.choice_bias)[expert] if op.choice_bias else 0)
    if op.top_groups < op.groups:
        _drop_groups(ranks, ranks + count, op.groups, count // op.groups, op.top_groups)
    chosen, whole = ints(address_of(weights + op.top_k)), np.float32(1e-20)
    for pick in range(op.top_k):
        expert = _take_best(ranks, count)
        chosen[pick], weights[pick] = expert, scores[expert]
        whole += scores[expert]
    for pick in range(op.top_k):
        weights[pick] *= op.scale / whole if op.normalize else op.scale
        if op.expert_scales:
            weights[pick] *= floats(step.arena + op.expert_scales)[chosen[pick]]


@kernel
def _score(scores: Pointer, count: int, sigmoid: int) -> None:
    for i in range(count, (count + LANES - 1) // LANES * LANES):
        scores[i] = -np.inf
    tops, totals = splat(-np.inf), splat(0.0)
    for i in range(0, count, LANES):
        tops = maximum(tops, load(scores + i))
    top = splat(0.0 if sigmoid else largest(tops))
    for i in range(0, count, LANES):
        weights = exp(minimum(splat(80.0), load(scores + i) - top))
        store(scores + i, weights)
        totals = totals + weights
    for i in range(0, count, LANES):
        store(scores + i, load(scores + i) / (load(scores + i) + splat(1.0) if sigmoid else splat(total(totals))))


@kernel
def _take_best(ranks: Pointer, count: int) -> int:
    """The first of the highest, which then drops out. Among NaNs it is still one of them all."""
    best, top = 0, ranks[0]
    for i in range(1, count):
        if ranks[i] > top:
            best, top = i, ranks[i]
    ranks[best] = -np.inf
    return best


@kernel
def _drop_groups(ranks: Pointer, merits: Pointer, groups: int, size: int, kept: int) -> None:
    for group in range(groups):
        first = second = np.float32(-np.inf)
        for i in range(group * size, (group + 1) * size):
            first, second = max(first, ranks[i]), max(second, min(first, ranks[i]))
        merits[group] = first + second if size > 1 else first
    for _ in range(kept):
        _take_best(merits, groups)
    for i in range(groups * size):
        if merits[i // size] > -np.inf:
            ranks[i] = -np.inf


@kernel
def _group(step: Record, op: Record, places: Pointer) -> None:
    """Sort the picks by expert. `step.bands` is their count, then (expert, first pick, picks) for each."""
    for expert in range(op.experts):
        places[expert] = 0
    for row in range(step.rows):
        chosen = ints(address_of(row_of(step, op.choices, row) + op.top_k))
        for pick in range(op.top_k):
            places[chosen[pick]] += 1
    bands, count, first = ints(step.bands), 0, 0
    for expert in range(op.experts):
        picks, places[expert] = places[expert], first
        for left in range((picks + op.band - 1) // op.band, 0, -1):
            size = picks // left
            bands[3 * count + 1], bands[3 * count + 2], bands[3 * count + 3] = expert, first, size
            count, first, picks = count + 1, first + size, picks - size
    bands[0] = count
    for row in range(step.rows):
        chosen = ints(address_of(row_of(step, op.choices, row) + op.top_k))
        for pick in range(op.top_k):
            place = places[chosen[pick]]
            places[chosen[pick]], chosen[op.top_k + pick], ints(step.picks)[place] = place + 1, place, row


@operation(COMBINE, by_row=True)
def combine(member: Record, step: Record, op: Record, row: int) -> None:
    weights, target = row_of(step, op.choices, row), row_of(step, op.target, row)
    for i in range(0, op.width, LANES):
        store(target + i, load(row_of(step, op.base, row) + i) if op.base else splat(0.0))
    for pick in range(op.top_k):
        source, weight = row_of(step, op.source, ints(address_of(weights + 2 * op.top_k))[pick]), splat(weights[pick])
        for i in range(0, op.width, LANES):
            store(target + i, fma(load(source + i), weight, load(target + i)))
