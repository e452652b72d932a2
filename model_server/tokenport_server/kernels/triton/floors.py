"""The lowest logit that top_k or top_p keeps, found with no sort.

Float32s are ordered as integers, and the one sought is found four bits at a time: weigh the logits at or above each of
16 pivots, and go on from the highest pivot that has enough. Sums have a fixed order, so the answer is repeatable.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.kernels.device_batch import upload

_CHUNK, _BLOCK = 4096, 512
_PIVOTS = tl.constexpr(16)
_FIRST_SHIFT = tl.constexpr(28)


def least_kept(
    logits: Tensor, top: Tensor, inverse_temp: Tensor, top_k: NDArray[np.float64], top_p: NDArray[np.float64]
) -> Tensor:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK)
    block = triton.next_power_of_2(chunks)
    floor = logits.new_full((rows,), -torch.inf)
    sums = logits.new_empty(rows, chunks, _PIVOTS.value)
    keys = logits.new_empty(rows, dtype=torch.int64)
    with torch.cuda.device_of(logits):
        for wanted, by_weight in ((top_k, False), (top_p, True)):
            if np.isinf(wanted).all():
                continue
            goal = upload(wanted.astype(np.float32), logits.device)
            for shift in range(_FIRST_SHIFT.value, -1, -4):
                _weigh[rows, chunks](
                    logits, top, inverse_temp, floor, goal, keys, sums, shift, by_weight, vocab, _CHUNK, _BLOCK
                )
                _narrow[(rows,)](floor, goal, keys, sums, shift, by_weight, chunks, block, num_warps=1)
    return floor


@triton.jit(do_not_specialize=["shift"], do_not_specialize_on_alignment=["inverse_temp"])
def _weigh(
    logits: tl.tensor,
    top: tl.tensor,
    inverse_temp: tl.tensor,
    floor: tl.tensor,
    goal: tl.tensor,
    keys: tl.tensor,
    sums: tl.tensor,
    shift: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(goal + row) == float("inf"):
        return
    digit = tl.arange(0, _PIVOTS)
    pivot = _as_float(tl.load(keys + row, shift < _FIRST_SHIFT, 0) + (digit.to(tl.int64) << shift))
    least = tl.load(floor + row)
    pivot = tl.where(pivot < least, least, pivot)[:, None]
    totals = tl.zeros([_PIVOTS, BLOCK], tl.float32)
    for start in tl.static_range(0, CHUNK, BLOCK):
        token = chunk * CHUNK + start + tl.arange(0, BLOCK)[None, :]
        logit = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf"))
        weight = tl.exp((logit - tl.load(top + row)) * tl.load(inverse_temp + row)) if BY_WEIGHT else 1.0
        totals = tl.where(logit >= pivot, totals + weight, totals)
    tl.store(sums + (row * tl.num_programs(1) + chunk) * _PIVOTS + digit, tl.sum(totals, 1))


@triton.jit(do_not_specialize=["shift"])
def _narrow(
    floor: tl.tensor,
    goal: tl.tensor,
    keys: tl.tensor,
    sums: tl.tensor,
    shift: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNKS_BLOCK: tl.constexpr,
) -> None:
    """One warp, so that no thread reads what another has already replaced."""
    row = tl.program_id(0).to(tl.int64)
    needed = tl.load(goal + row)
    if needed == float("inf"):
        return
    digit, chunk = tl.arange(0, _PIVOTS), tl.arange(0, CHUNKS_BLOCK)[:, None]
    totals = tl.sum(tl.load(sums + (row * CHUNKS + chunk) * _PIVOTS + digit[None, :], chunk < CHUNKS, 0.0), 0)
    key = tl.load(keys + row, shift < _FIRST_SHIFT, 0)
    if BY_WEIGHT:  # noqa: SIM102 (only this test is settled at compile time)
        if shift == _FIRST_SHIFT:  # the share becomes a weight: everything is above the first pivot
            needed *= tl.max(totals)
            tl.store(goal + row, needed)
    key += tl.max(tl.where((totals >= needed) & (totals > 0), digit, 0)).to(tl.int64) << shift
    tl.store(keys + row, key)
    if shift == 0:
        tl.store(floor + row, tl.maximum(_as_float(key), tl.load(floor + row)))


@triton.jit
def _as_float(key: tl.tensor) -> tl.tensor:
    """Keys rise from 0 to 2**32 as floats do. The NaNs at the bottom become minus infinity; those at the top stay."""
    bits = tl.where(key >= 1 << 31, key - (1 << 31), -1 - tl.maximum(key, 0x7FFFFF))
    return bits.to(tl.int32).to(tl.float32, bitcast=True)
