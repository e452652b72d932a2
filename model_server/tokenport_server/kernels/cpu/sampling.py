"""Draw tokens from logits with no sort: each filter is a threshold, found by bisection."""

import numpy as np
import torch
from numpy.typing import NDArray

from tokenport_server.kernels.cpu.compiler import LANES, Pointer, entry, kernel
from tokenport_server.kernels.cpu.memory import round_up
from tokenport_server.kernels.cpu.vectors import (
    exp,
    floats,
    largest_of,
    load,
    splat,
    store,
    total,
    unless_below,
)
from tokenport_server.kernels.noise import BELOW_ONE, FIRST_MIXER, KEY_STEP, KEYS, SECOND_MIXER, TOKEN_STEP, UNIT

GROUP = 256  # logits summed in float32 before their sum joins a float64 total
_LOWEST = float(np.finfo(np.float32).min)


def draw(logits: torch.Tensor, settings: NDArray[np.float64]) -> torch.Tensor:
    """The same contract as `kernels.sampling.draw`."""
    rows, vocab = logits.shape
    tokens = np.empty(rows, np.int64)
    _draw_rows(logits.numpy(), settings, np.empty((2, round_up(vocab, GROUP)), np.float32), tokens)
    return torch.from_numpy(tokens)


@entry
def _draw_rows(
    logits: NDArray[np.float32],
    settings: NDArray[np.float64],
    scratch: NDArray[np.float32],
    tokens: NDArray[np.int64],
) -> None:
    vocab, size = logits.shape[1], scratch.shape[1]
    scores = floats(scratch.ctypes.data)
    weights = scores + size
    for row in range(len(logits)):
        temperature, top_k, top_p = settings[row, 0], settings[row, 1], settings[row, 2]
        min_p, uniform = settings[row, 3], settings[row, 4]
        source = floats(logits.ctypes.data) + row * vocab
        broken = False
        for i in range(vocab):
            scores[i] = source[i]
            broken |= source[i] != source[i]
        for i in range(vocab, size):
            scores[i] = -np.inf
        top = np.float64(largest_of(scores, size))
        if broken or abs(top) == np.inf:
            tokens[row] = -1
        elif temperature == 0:
            tokens[row] = 0
            while scores[tokens[row]] != top:
                tokens[row] += 1
        else:
            inverse_temperature = splat(min(max(1 / temperature, 1e-30), 1e30))
            for i in range(0, size, LANES):
                store(weights + i, exp((load(scores + i) - splat(top)) * inverse_temperature))
            floor = _LOWEST
            if 0 < top_k < vocab:
                floor = _threshold(scores, weights, size, floor, top, top_k, True)
            if top_p < 1:
                floor = _threshold(scores, weights, size, floor, top, top_p, False)
            if min_p > 0:
                floor = max(floor, top + temperature * np.log(min_p))
            tokens[row] = _race(scores, weights, size, np.float32(floor), int(uniform * KEYS))


@kernel
def _tally(scores: Pointer, weights: Pointer, size: int, floor: float) -> tuple[float, float]:
    """The count and the total weight of the scores that reach `floor`."""
    counts, mass = splat(0.0), 0.0
    for group in range(0, size, GROUP):
        sums = splat(0.0)
        for i in range(group, group + GROUP, LANES):
            counts = counts + unless_below(splat(1.0), load(scores + i), splat(floor))
            sums = sums + unless_below(load(weights + i), load(scores + i), splat(floor))
        mass += total(sums)
    return float(total(counts)), mass


@kernel
def _threshold(
    scores: Pointer, weights: Pointer, size: int, low: float, top: float, wanted: float, by_count: bool
) -> float:
    """A floor, from `low` up, that keeps the fewest best scores that make the `wanted` count or share of weight."""
    low_count, mass = _tally(scores, weights, size, low)
    if by_count and low_count <= wanted:
        return low
    wanted *= 1 if by_count else mass
    high, middle, high_count, reach = top, top, 0.0, 4.0
    while low_count - high_count > 1:
        count, mass = _tally(scores, weights, size, middle)
        if (count if by_count else mass) >= wanted:
            low, low_count = middle, count
        else:
            high, high_count = middle, count
        # Walk down from the top in growing strides until the floor is bracketed, and then halve.
        reach *= 2
        middle = np.float64(np.float32(max((low + high) / 2, high - reach * max(1.0, abs(high) / 1024))))
        if not low < middle < high:
            break
    return low


@kernel
def _race(scores: Pointer, weights: Pointer, size: int, floor: float, key: int) -> int:
    """A wait is never less than its uniform, so few groups can hold a new leader, and only those need logarithms."""
    token, best = -1, np.float32(np.inf)  # the least wait for each unit of weight
    for group in range(0, size, GROUP):
        contended = False
        for i in range(group, group + GROUP):
            contended |= (_uniform(i, key) < best * weights[i]) & (scores[i] >= floor)
        for i in range(group, group + GROUP if contended else group):
            uniform = _uniform(i, key)
            if uniform < best * weights[i] and scores[i] >= floor:
                wait = np.float32(-np.log1p(-np.float64(uniform)) / weights[i])
                if wait < best:
                    token, best = i, wait
    return token


@kernel
def _uniform(token: int, key: int) -> np.float32:
    """numba widens every sum to 64 bits. Each cast lets LLVM keep it at 32."""
    bits = np.uint32(token * TOKEN_STEP + key * KEY_STEP)
    bits = np.uint32((bits ^ bits >> np.uint32(16)) * np.uint32(FIRST_MIXER))
    bits = np.uint32((bits ^ bits >> np.uint32(15)) * np.uint32(SECOND_MIXER))
    uniform = (np.float32(np.int32(bits >> np.uint32(1))) + np.float32(0.5)) * np.float32(UNIT)
    return min(uniform, np.float32(BELOW_ONE))
