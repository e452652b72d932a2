"""Drawing tokens from logits on their own device, with no wait for it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.kernels.device_batch import upload
from tokenport_server.kernels.select import select_kernels

_EXTREME = 1e30  # a temperature is kept within this factor of 1, so that its inverse is an ordinary float32
_BELOW_ONE = 1 - 2**-24  # in float32, any total times this is less than the total


def draw(logits: Tensor, settings: NDArray[np.float64]) -> Tensor:
    """One token for each row of float32 `logits`, which may be overwritten; -1 where the largest is not finite.

    The columns of `settings` are temperature (0 is greedy), top_k (0 is all), top_p, min_p and a uniform in [0, 1).
    The filters apply in that order, and keep all ties. The token is the first, by id, at which the cumulative
    probability exceeds the uniform.
    """
    temperature, top_k, top_p, min_p, uniform = settings.T
    greedy = temperature == 0
    if greedy.all():
        top, tokens = logits.max(dim=1)
        return tokens.where(top.isfinite(), -1)

    vocab = logits.shape[1]
    top_k = np.where((top_k > 0) & (top_k < vocab), top_k, vocab)
    # A greedy row among others keeps only its likeliest tokens, and takes the first.
    columns = [
        1 / np.clip(temperature, 1 / _EXTREME, _EXTREME),
        np.minimum(min_p, 1),
        np.where(greedy, 0, np.minimum(uniform, _BELOW_ONE)),
        np.where(top_p < 1, top_p, np.inf),
        np.where(greedy, np.inf, -np.inf),
    ]
    coldness, least_weight, point, mass, floor = upload(np.array(columns, np.float32), logits.device)
    top = logits.amax(dim=1)  # NaN if the row has one
    floor = floor.minimum(top)

    ranked = np.flatnonzero(~greedy & ((top_k < vocab) | (top_p < 1)))
    if len(ranked):
        rows, counts = upload(np.array([ranked, top_k[ranked]], np.int64), logits.device)
        floor[rows] = _least_kept(logits[rows], coldness[rows], counts, mass[rows], int(top_k[ranked].max()))

    tokens = select_kernels(logits.device).pick(logits, top, floor, coldness, least_weight, point)
    return tokens.where(top.isfinite(), -1)


def _least_kept(logits: Tensor, coldness: Tensor, top_k: Tensor, top_p: Tensor, largest_k: int) -> Tensor:
    """Each row's lowest logit that passes top_k and then top_p. It overwrites `logits`."""
    ordered = logits.topk(largest_k, dim=1).values
    top, coldness, last = ordered[:, :1], coldness[:, None], top_k[:, None] - 1
    # The total is over the whole row, since ties with the k-th logit count too.
    logits.masked_fill_(logits < ordered.gather(1, last), -torch.inf)
    total = logits.sub_(top).mul_(coldness).exp_().sum(dim=1, keepdim=True)
    sums = (ordered - top).mul_(coldness).exp_().cumsum(dim=1)
    short = (sums < top_p[:, None] * total).sum(dim=1, keepdim=True)
    return ordered.gather(1, short.minimum(last))[:, 0]
