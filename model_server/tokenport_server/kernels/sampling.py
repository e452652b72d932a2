"""Drawing tokens from logits on their own device, with no wait for it."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.kernels.device_batch import upload
from tokenport_server.kernels.noise import KEYS
from tokenport_server.kernels.select import select_kernels

_EXTREME = 1e30  # a temperature is kept within this factor of 1, so that its inverse is an ordinary float32


def draw(logits: Tensor, settings: NDArray[np.float64]) -> Tensor:
    """One token for each row of float32 `logits`, which may be overwritten; -1 where the largest is not finite.

    The columns of `settings` are temperature (0 is greedy), top_k (0 is all), top_p, min_p and a uniform in [0, 1).
    The filters apply in that order, and keep all ties. The uniform gives the key of the draw's `noise`.
    """
    if not settings[:, 0].any():
        top, tokens = logits.max(dim=1)
    else:
        top, *filters = _filters(logits, settings)
        tokens = select_kernels(logits.device).pick(logits, top, *filters)
    return tokens.where(top.isfinite(), -1)


def drawn_logprobs(logits: Tensor, settings: NDArray[np.float64], tokens: Tensor) -> Tensor:
    """Of the distributions from which `draw` took these `tokens`."""
    top, floor, inverse_temp, least_weight, _ = (each[:, None] for each in _filters(logits, settings))
    scaled = (logits - top) * inverse_temp
    greedy = upload(settings[:, :1] == 0, logits.device)
    dropped = (logits < floor) | (scaled.exp() < least_weight) | greedy
    dropped.scatter_(1, tokens.clamp(min=0)[:, None], False)  # a kernel may round a filter's edge the other way
    return scaled.masked_fill_(dropped, -np.inf).log_softmax(-1)


def _filters(logits: Tensor, settings: NDArray[np.float64]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Each row's largest logit, its least logit that is kept, its inverse temperature, its min_p and its key."""
    temperature, top_k, top_p, min_p, uniform = settings.T
    greedy = temperature == 0
    # A greedy row among others keeps only its likeliest tokens, and takes the first.
    columns = [
        1 / np.clip(temperature, 1 / _EXTREME, _EXTREME),
        np.minimum(min_p, 1),
        np.where(greedy, -1, np.floor(uniform * KEYS)),
        np.where(greedy, np.inf, -np.inf),
    ]
    inverse_temp, least_weight, key, floor = upload(np.array(columns, np.float32), logits.device)
    top = logits.amax(dim=1)  # NaN if the row has one
    floor = floor.minimum(top)

    kernels = select_kernels(logits.device)
    top_k = np.where(~greedy & (top_k > 0) & (top_k < logits.shape[1]), top_k, np.inf)
    top_p = np.where(~greedy & (top_p < 1), top_p, np.inf)
    if np.isfinite([top_k, top_p]).any():
        floor = floor.maximum(kernels.least_kept(logits, top, inverse_temp, top_k, top_p))
    return top, floor, inverse_temp, least_weight, key
