"""A delta net's tensors in a GGUF file, put back as transformers has them.

The converter stores `-exp(A_log)`, sorts Qwen3-Next's joined projection by kind, and may merge two of Qwen3.5's. It
also lists Qwen3.5's value heads with the first of each key head's together, then the second, and so on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenport_server.files.gguf import StoredTensor
from tokenport_server.kernels.quantized import Quantized, join
from tokenport_server.weights.source import ALL, Stored

Take = Callable[[str, Sequence[int]], Stored]  # a file's tensor, which must have that shape

_NAMES = {
    "A_log": "ssm_a",
    "conv1d.weight": "ssm_conv1d.weight",
    "dt_bias": "ssm_dt.bias",
    "in_proj_a.weight": "ssm_alpha.weight",
    "in_proj_b.weight": "ssm_beta.weight",
    "in_proj_ba.weight": "ssm_ba.weight",
    "in_proj_qkv.weight": "attn_qkv.weight",
    "in_proj_qkvz.weight": "ssm_in.weight",  # only older files have it whole
    "in_proj_z.weight": "attn_gate.weight",
    "norm.weight": "ssm_norm.weight",
    "out_proj.weight": "ssm_out.weight",
}


def split_merged(tensors: Mapping[str, StoredTensor], config: Any) -> Mapping[str, StoredTensor]:
    """With each merged pair of matrices as two."""
    if not (heads := getattr(config, "linear_num_value_heads", 0)):
        return tensors
    merges = {  # the two names, and the rows of the second
        "attn_qkv_gate": ("attn_qkv", "attn_gate", heads * config.linear_value_head_dim),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", heads),
    }
    split = dict(tensors)
    for name, whole in tensors.items():
        layer, _, kind = name.removesuffix(".weight").rpartition(".")
        if kind in merges:
            first, second, rows = merges[kind]
            del split[name]
            top = split[f"{layer}.{first}.weight"] = replace(whole, shape=(whole.shape[0] - rows, *whole.shape[1:]))
            split[f"{layer}.{second}.weight"] = replace(
                whole, start=whole.start + top.nbytes, shape=(rows, *whole.shape[1:])
            )
    return split


def restored(name: str, shape: Sequence[int], config: Any, tensors: Mapping[str, StoredTensor], take: Take) -> Stored:
    layer, own = f"blk.{name.split('.')[2]}.", name.partition("linear_attn.")[2]
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys, values = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    if own == "in_proj_qkvz.weight" and layer + _NAMES[own] not in tensors:
        qkv = take(layer + _NAMES["in_proj_qkv.weight"], (2 * keys + values, shape[1]))
        z = take(layer + _NAMES["in_proj_z.weight"], (values, shape[1]))
        by_kind = torch.arange(shape[0]).split([keys, keys, values, values])
        rows = torch.cat([each.view(key_heads, -1) for each in by_kind], dim=1).flatten()
        return _made(shape, lambda *parts: _joined(parts)[rows], qkv, z)

    stored = take(layer + _NAMES[own], shape)
    if own == "A_log":
        stored = _made(shape, lambda rates: rates.float().neg().log(), stored)
    if config.model_type == "qwen3_next" or key_heads == heads or own == "norm.weight":
        return stored

    def places(size: int) -> Tensor:
        """Where the file has each of so many rows or columns, which the value heads share equally."""
        return torch.arange(size).view(heads // key_heads, key_heads, -1).transpose(0, 1).flatten()

    if own == "out_proj.weight":
        return _made(shape, partial(_columns, places(values)), stored)
    fixed = 2 * keys if own in ("in_proj_qkv.weight", "conv1d.weight") else 0
    rows = torch.cat([torch.arange(fixed), fixed + places(shape[0] - fixed)])
    return _made(shape, lambda weight: weight[rows], stored)


def _made(shape: Sequence[int], make: Callable[..., Any], *parts: Stored) -> Stored:
    return Stored(
        partial(tuple, shape),
        lambda rows: make(*(part.read(ALL) for part in parts))[rows],
        lambda rows: make(*(part.widen(ALL) for part in parts))[rows],
    )


def _joined(parts: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    codes = [part for part in parts if isinstance(part, Quantized)]
    return join(codes) if len(codes) == len(parts) else torch.cat([part.float() for part in parts])


def _columns(places: Tensor, weight: Tensor | Quantized) -> Tensor | Quantized:
    """Codes stay where they are, since a block of them may span two heads."""
    return weight[:, places] if isinstance(weight, Tensor) else replace(weight, order=places.argsort())
