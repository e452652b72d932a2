"""The kernels of the layers that keep a state, in plain torch. `select.Kernels` says what each one does."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenport_server.kernels.device_batch import DeviceBatch, upload
from tokenport_server.kernels.operands import Convolution, DeltaRule, Norm

_CHUNK = 64  # the most rows that one triangular system takes


class _Chunks(NamedTuple):
    """Equally long runs of rows, of different sequences. Only a run's last row may have its state kept."""

    sequences: Tensor
    rows: Tensor  # [sequences, length]
    kept: Tensor  # which of the runs that holds for
    slots: Tensor  # and where their states go


def convolve(x: Tensor, convolution: Convolution, histories: Tensor, batch: DeviceBatch) -> Tensor:
    weights, bias, gated = convolution
    width, channels = weights.shape
    values = x[:, :channels].float() * x[:, 2 * channels :] if gated else x[:, :channels].float()
    histories, out = histories.unflatten(1, (width - 1, channels)), x.new_empty(len(x), channels)
    current = histories[batch.runs.reads]
    for sequences, rows, kept, slots in _chunks(batch):
        window = torch.cat([current[sequences], values[rows]], dim=1)
        total = (window.unfold(1, width, 1) * weights.T).sum(dim=3) + (0 if bias is None else bias)
        out[rows] = (total * x[rows, channels : 2 * channels] if gated else functional.silu(total)).to(x.dtype)
        current[sequences] = last = window[:, rows.shape[1] :]
        histories[slots] = last[kept]
    return out


def delta_rule(qkv: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: DeviceBatch) -> Tensor:
    """A chunk's corrections to the state each depend on those before, so together they solve a triangular system."""
    key_heads, heads, key_dim, value_dim, log_rates, step_bias = rule
    both = qkv[:, : 2 * key_heads * key_dim].float().unflatten(1, (-1, key_dim))
    both = both * (both.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(heads // key_heads, dim=1).chunk(2, dim=1)
    values = qkv[:, 2 * key_heads * key_dim :].float().unflatten(1, (heads, value_dim))
    strengths = ba[:, :heads, None].sigmoid()
    log_decays = (-log_rates.exp() * functional.softplus(ba[:, heads:] + step_bias))[..., None]
    states, out = states.unflatten(1, (heads, key_dim, value_dim)), torch.empty_like(values)
    current = states[batch.runs.reads]
    for sequences, rows, kept, slots in _chunks(batch):
        q, k, v, beta, g = (each[rows].transpose(1, 2) for each in (queries, keys, values, strengths, log_decays))
        state, g = current[sequences], g.cumsum(dim=2)
        decays = (g - g.mT).clamp(max=0).exp().tril()  # from each row to each later one
        corrections = beta * (v - g.exp() * (k @ state))
        if rows.shape[1] > 1:
            system = beta * (k @ k.mT) * decays
            corrections = torch.linalg.solve_triangular(system, corrections, upper=False, unitriangular=True)
        out[rows] = (g.exp() * (q @ state) + (q @ k.mT * decays) @ corrections).transpose(1, 2)
        current[sequences] = state = g[:, :, -1:].exp() * state + k.mT * decays[:, :, -1:] @ corrections
        states[slots] = state[kept]
    return out.flatten(1).mul_(key_dim**-0.5).to(qkv.dtype)


def apply_gate(x: Tensor, gates: Tensor, norm: Norm | None = None) -> Tensor:
    if norm is None:
        return (x * gates.float().sigmoid()).to(x.dtype)
    assert norm.weight is not None
    normed = functional.rms_norm(x.float().unflatten(1, (-1, norm.width)), [norm.width], eps=norm.epsilon)
    return ((normed * norm.weight).flatten(1) * functional.silu(gates.float())).to(x.dtype)


def _chunks(batch: DeviceBatch) -> list[_Chunks]:
    """All rows, with each sequence's in order."""
    if _Chunks not in batch.plans:
        writes, groups = batch.host.state_writes, defaultdict(list)
        assert writes is not None
        for sequence, (first, end) in enumerate(pairwise(batch.host.row_starts.tolist())):
            cuts = sorted({*range(first, end, _CHUNK), *(first + 1 + writes[first:end].nonzero()[0]).tolist(), end})
            for turn, (start, stop) in enumerate(pairwise(cuts)):
                groups[turn, stop - start].append((sequence, start))
        batch.plans[_Chunks] = plan = []
        for (_, length), members in sorted(groups.items()):
            sequences, starts = np.array(members).T
            slots = writes[starts + length - 1]
            arrays = sequences, starts[:, None] + np.arange(length), slots.nonzero()[0], slots[slots != 0]
            plan.append(_Chunks(*(upload(each.astype(np.int64), batch.tokens.device) for each in arrays)))
    return batch.plans[_Chunks]
