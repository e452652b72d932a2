"""A decoder's weights, apart from the transformers model that they came from."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tokenport_server.kernels.quantized import Quantized

LINEARS = ("qkv", "out", "gate_up", "down")  # of `LayerWeights`, in the order that they run


@dataclass(frozen=True)
class DecoderShape:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    norm_epsilon: float
    windows: tuple[int, ...]  # for each layer, how many tokens a token sees, itself included; 0 is all


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor | Quantized  # [outputs, inputs]
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: torch.Tensor
    qkv: Linear  # the outputs are all queries, then all keys, then all values
    query_norm: torch.Tensor | None  # [head_dim], applied to each head before rope
    key_norm: torch.Tensor | None
    out: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear  # the outputs are the gate's, then the up projection's
    down: Linear


@dataclass(frozen=True)
class DecoderWeights:
    shape: DecoderShape
    embedding: torch.Tensor | Quantized  # [vocab, hidden]
    # Each layer is taken out of its source as it is read, so the weights are never held twice.
    layers: Iterator[LayerWeights]
    final_norm: torch.Tensor
    head: torch.Tensor | Quantized  # [vocab, hidden]; the same object as `embedding` when they are tied
    rope_frequencies: torch.Tensor  # [head_dim / 2], float32, with any scaling applied
    rope_scale: float  # multiplies the cosines and sines


@dataclass(frozen=True)
class LowRank:
    """Adds x @ a.T @ b.T to a linear layer's outputs. The adapter's scaling is already in `b`."""

    a: torch.Tensor  # [rank, inputs]
    b: torch.Tensor  # [outputs, rank], in the dtype of `a`


# For each layer, the low-rank terms by the name of their `Linear` in `LayerWeights`.
AdapterWeights = list[dict[str, LowRank]]
