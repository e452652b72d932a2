"""Drawing a token with one pass over the logits: weigh each chunk of a row, pick a chunk, then pick within it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK = 2048
_SETTINGS = ["top", "floor", "coldness", "min_p"]  # views whose alignment changes with the number of rows


def pick(logits: Tensor, top: Tensor, floor: Tensor, coldness: Tensor, min_p: Tensor, uniform: Tensor) -> Tensor:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK)
    totals = logits.new_empty(rows, chunks)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    block = triton.next_power_of_2(chunks)
    with torch.cuda.device_of(logits):
        _weigh_chunks[rows, chunks](logits, top, floor, coldness, min_p, totals, vocab, _CHUNK, chunks)
        _pick[(rows,)](logits, top, floor, coldness, min_p, uniform, totals, tokens, vocab, _CHUNK, chunks, block)
    return tokens


@triton.jit(do_not_specialize_on_alignment=_SETTINGS)
def _weigh_chunks(
    logits: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
    totals: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    weights = _weights(logits, top, floor, coldness, min_p, row, chunk, VOCAB, CHUNK)
    tl.store(totals + row * CHUNKS + chunk, tl.sum(weights))


@triton.jit(do_not_specialize_on_alignment=[*_SETTINGS, "uniform"])
def _pick(
    logits: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
    uniform: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNKS_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, CHUNKS_BLOCK)
    chunk_weights = tl.load(totals + row * CHUNKS + index, index < CHUNKS, 0.0)
    point = tl.load(uniform + row) * tl.sum(chunk_weights)
    chunk = _first_past(chunk_weights, point, CHUNKS_BLOCK)
    point -= tl.sum(tl.where(index < chunk, chunk_weights, 0.0))
    weights = _weights(logits, top, floor, coldness, min_p, row, chunk, VOCAB, CHUNK)
    tl.store(tokens + row, chunk * CHUNK + _first_past(weights, point, CHUNK))


@triton.jit
def _weights(
    logits: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    coldness: tl.tensor,
    min_p: tl.tensor,
    row: tl.tensor,
    chunk: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    logit = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf"))
    weights = tl.exp((logit - tl.load(top + row)) * tl.load(coldness + row))
    return tl.where((logit >= tl.load(floor + row)) & (weights >= tl.load(min_p + row)), weights, 0.0)


@triton.jit
def _first_past(weights: tl.tensor, point: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where the running sum first exceeds `point`; if rounding leaves it short, the last place of any weight."""
    index = tl.arange(0, SIZE)
    first = tl.min(tl.where((tl.cumsum(weights, 0) > point) & (weights > 0), index, SIZE))
    return tl.minimum(first, tl.max(tl.where(weights > 0, index, 0)))
