"""Operations on the residual stream, a row at a time."""

import numpy as np

from tokenport_server.kernels.cpu.compiler import LANES, Record
from tokenport_server.kernels.cpu.program import operation, row_of
from tokenport_server.kernels.cpu.records import ADD_FEATURES, ADD_NORM, KEEP
from tokenport_server.kernels.cpu.team import phase
from tokenport_server.kernels.cpu.vectors import floats, ints, load, splat, store, sum_squares


@operation(ADD_NORM, by_row=True)
def add_norm(member: Record, step: Record, op: Record, row: int) -> None:
    width, total_scale = op.width, op.total_scale
    for piece in range(op.pieces):
        source, target = row_of(step, op.source, row) + piece * width, row_of(step, op.target, row) + piece * width
        scale = op.scale
        if op.norm.width:
            scale /= np.sqrt(sum_squares(source, width) / np.float32(op.norm.width) + op.norm.epsilon)
        weight, base = floats(step.arena + op.norm.weight), row_of(step, op.base, row) + piece * width
        weighted, added = op.norm.weight != 0, op.base != 0
        whole = width // LANES * LANES
        for i in range(0, whole, LANES):
            values = load(source + i) * splat(scale)
            values = values * load(weight + i) if weighted else values
            store(target + i, (values + load(base + i) if added else values) * splat(total_scale))
        for i in range(whole, width):
            value = source[i] * scale * weight[i] if weighted else source[i] * scale
            target[i] = (value + base[i] if added else value) * total_scale


@operation(ADD_FEATURES, by_row=True)
def add_image_features(member: Record, step: Record, op: Record, row: int) -> None:
    if op.layer < step.feature_layers:
        place = ints(step.image_places)[ints(step.logit_rows)[row] if op.logit_rows_only else row]
        features = floats(step.features) + (op.layer * step.image_rows + place) * op.width
        target = row_of(step, op.target, row)
        for i in range(op.width if place >= 0 else 0):
            target[i] += features[i]


@operation(KEEP)
def keep_logit_rows(member: Record, step: Record, op: Record, _row: int) -> None:
    """Move them to the buffer's first rows. They ascend, so one pass in order overwrites none that it needs."""
    for _ in phase(member, 1):
        for row in range(step.rows):
            source, target = row_of(step, op.buffer, ints(step.logit_rows)[row]), row_of(step, op.buffer, row)
            for i in range(0, op.width if ints(step.logit_rows)[row] != row else 0, LANES):
                store(target + i, load(source + i))
