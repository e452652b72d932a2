"""Drawing a token with one pass over the logits: each chunk of a row has a winner, and the best of those is drawn."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.kernels import noise

_CHUNK = 2048
# Views whose alignment changes with the number of rows.
_SETTINGS = ["top", "floor", "inverse_temp", "min_p", "noise_keys"]
_TOKEN_STEP, _KEY_STEP = tl.constexpr(noise.TOKEN_STEP), tl.constexpr(noise.KEY_STEP)
_FIRST_MIXER, _SECOND_MIXER = tl.constexpr(noise.FIRST_MIXER), tl.constexpr(noise.SECOND_MIXER)
_UNIT, _BELOW_ONE = tl.constexpr(noise.UNIT), tl.constexpr(noise.BELOW_ONE)


def pick(logits: Tensor, top: Tensor, floor: Tensor, inverse_temp: Tensor, min_p: Tensor, key: Tensor) -> Tensor:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK)
    speeds, winners = logits.new_empty(rows, chunks), logits.new_empty(rows, chunks, dtype=torch.int64)
    with torch.cuda.device_of(logits):
        _race[rows, chunks](logits, top, floor, inverse_temp, min_p, key, speeds, winners, vocab, _CHUNK, chunks)
    return winners.gather(1, speeds.argmax(dim=1, keepdim=True))[:, 0]


@triton.jit(do_not_specialize_on_alignment=_SETTINGS)
def _race(
    logits: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    inverse_temp: tl.tensor,
    min_p: tl.tensor,
    noise_keys: tl.tensor,
    speeds: tl.tensor,
    winners: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    logit = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf"))
    weights = tl.exp((logit - tl.load(top + row)) * tl.load(inverse_temp + row))
    weights = tl.where((logit >= tl.load(floor + row)) & (weights >= tl.load(min_p + row)), weights, 0.0)
    key = tl.load(noise_keys + row)
    speed = weights / tl.where(key < 0, 1.0, _waits(token, tl.maximum(key, 0.0)))
    best = tl.max(speed)
    tl.store(speeds + row * CHUNKS + chunk, best)
    tl.store(winners + row * CHUNKS + chunk, tl.min(tl.where(speed == best, token, VOCAB)))


@triton.jit
def _waits(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = token.to(tl.uint32) * _TOKEN_STEP + key.to(tl.uint32) * _KEY_STEP
    bits = (bits ^ (bits >> 16)) * _FIRST_MIXER
    bits = (bits ^ (bits >> 15)) * _SECOND_MIXER
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * _UNIT, _BELOW_ONE)
    # Short waits decide for unlikely tokens, and 1 - uniform would round them away. They take the series.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5))))
    return tl.where(uniform < 1 / 16, series, -tl.log(1 - uniform))
