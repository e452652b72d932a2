"""A token's logprob, its rank and the likeliest alternatives, in a few passes over a row that stays in the cache."""

import numpy as np
import torch
from numpy.typing import NDArray

from tokenport_server.kernels.cpu.compiler import LANES, Pointer, entry, kernel
from tokenport_server.kernels.cpu.memory import round_up
from tokenport_server.kernels.cpu.sampling import GROUP
from tokenport_server.kernels.cpu.vectors import exp, floats, largest_of, load, splat, total


def score(logits: torch.Tensor, targets: torch.Tensor, hidden: torch.Tensor, alternatives: int) -> torch.Tensor:
    """For each row: its target's logprob and rank, then the alternatives' ids, then their logprobs.

    `hidden` has -inf for each token that is never ranked or listed, and else 0. A tie goes to the lower id.
    """
    table = np.empty((len(logits), 2 + 2 * alternatives), np.float32)
    scratch = np.full(round_up(logits.shape[1], GROUP), -np.inf, np.float32)
    _score_rows(logits.numpy(), targets.numpy(), hidden.numpy(), scratch, table)
    return torch.from_numpy(table)


@entry
def _score_rows(
    logits: NDArray[np.float32],
    targets: NDArray[np.int64],
    hidden: NDArray[np.float32],
    scratch: NDArray[np.float32],
    table: NDArray[np.float32],
) -> None:
    vocab, size, count = logits.shape[1], len(scratch), table.shape[1] // 2 - 1
    scores, terms = floats(scratch.ctypes.data), floats(hidden.ctypes.data)
    for row in range(len(logits)):
        source, line = floats(logits.ctypes.data) + row * vocab, floats(table.ctypes.data) + row * table.shape[1]
        for i in range(vocab):
            scores[i] = source[i]
        top, log_total = _normalizer(scores, size)
        own, above = scores[targets[row]], np.int32(0)
        for i in range(vocab):
            scores[i] += terms[i]
            above = np.int32(above + (scores[i] > own))
        line[0], line[1] = own - top - log_total, above + 1
        ids, best = line + 2, line + (2 + count)
        _find_best(scores, size if count else 0, count, ids, best)
        for i in range(count):
            best[i] = best[i] - top - log_total


@kernel
def _normalizer(scores: Pointer, size: int) -> tuple[np.float32, np.float32]:
    """The top score, and the logarithm of the total weight, which is NaN if a score is NaN or the top is infinite."""
    top, mass = largest_of(scores, size), 0.0
    for group in range(0, size, GROUP):
        sums = splat(0.0)
        for i in range(group, group + GROUP, LANES):
            sums = sums + exp(load(scores + i) - splat(top))
        mass += total(sums)
    return top, np.float32(np.log(mass))


@kernel
def _find_best(scores: Pointer, size: int, count: int, ids: Pointer, best: Pointer) -> None:
    """By insertion. Few groups have a score above the least that is held, and only those are looked into."""
    for i in range(count):
        ids[i], best[i] = 0, -np.inf
    for group in range(0, size, GROUP):
        for i in range(group, group + GROUP if largest_of(scores + group, GROUP) > best[count - 1] else group):
            if scores[i] > best[count - 1]:
                place = count - 1
                while place and scores[i] > best[place - 1]:
                    ids[place], best[place] = ids[place - 1], best[place - 1]
                    place -= 1
                ids[place], best[place] = i, scores[i]
