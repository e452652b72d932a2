"""The two operations that BERT's layers have and a decoder's lack: LayerNorm, and the exact GELU."""

import math

import numpy as np

from tokenport_server.kernels.cpu.compiler import LANES, Record
from tokenport_server.kernels.cpu.program import operation, row_of
from tokenport_server.kernels.cpu.records import GELU, LAYER_NORM
from tokenport_server.kernels.cpu.vectors import exp, floats, fma, load, maximum, splat, store, sum_squares, total

# erfc(x) is exp(-x²) times a polynomial in 1 / (1 + slope * x), within 1.5e-7 (Abramowitz and Stegun, 7.1.26).
_ERFC_SLOPE = 0.3275911 / math.sqrt(2)
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@operation(LAYER_NORM, by_row=True)
def layer_norm(member: Record, step: Record, op: Record, row: int) -> None:
    x, base, target = row_of(step, op.source, row), row_of(step, op.base, row), row_of(step, op.target, row)
    width, sums = op.norm.width, splat(0.0)
    whole = width // LANES * LANES
    for i in range(0, whole, LANES):
        store(x + i, load(x + i) + load(base + i))
        sums = sums + load(x + i)
    mean = total(sums)
    for i in range(whole, width):
        x[i] += base[i]
        mean += x[i]
    mean /= np.float32(width)
    for i in range(width):
        x[i] -= mean
    scale = np.float32(1) / np.sqrt(sum_squares(x, width) / np.float32(width) + op.norm.epsilon)
    weight, bias = floats(step.arena + op.norm.weight), floats(step.arena + op.bias)
    for i in range(width):
        target[i] = x[i] * scale * weight[i] + bias[i]


@operation(GELU, by_row=True)
def gelu(member: Record, step: Record, op: Record, row: int) -> None:
    """In place, as max(x, 0) - |x| / 2 * erfc(|x| / √2). A buffer's rows are whole vectors."""
    values, zero = row_of(step, op.buffer, row), splat(0.0)
    for i in range(0, op.width, LANES):
        x = load(values + i)
        size = maximum(zero - x, x)
        t, series = splat(1.0) / fma(size, splat(_ERFC_SLOPE), splat(1.0)), zero
        for term in _ERFC_TERMS:
            series = fma(series, t, splat(term))
        half = size * splat(-0.5)
        store(values + i, fma(half * series * t, exp(half * size), maximum(zero, x)))
