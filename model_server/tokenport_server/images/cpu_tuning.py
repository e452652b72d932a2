"""Speeds up a tower in bfloat16 on a CPU that multiplies those, where torch's defaults reach half of the rate."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import GELUTanh

from tokenport_server.fallback.packed_linear import PackedLinear

_ATTENTION = "tokenport_tower"
_SCORES = 2**20  # at a time, which stay in the processor's cache
_FEWEST_QUERIES = 256  # that share a pass over the keys
_MLPS = (("fc1", "activation_fn"), ("linear_fc1", "act_fn"))  # what families call an MLP's first layer and its GELU


def tune(model: nn.Module) -> None:
    """The model may then be given no padding, and only one image or tile at a time."""
    AttentionInterface.register(_ATTENTION, _attend)
    for module in list(model.modules()):
        if module is not model and hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = _ATTENTION  # type: ignore[union-attr]
        children = dict(module.named_children())
        fused = {layer: gelu for layer, gelu in _MLPS if type(children.get(gelu)) is GELUTanh}
        for name, child in children.items():
            if type(child) is nn.Linear:
                setattr(module, name, PackedLinear(child, with_gelu=name in fused))
                if name in fused:
                    setattr(module, fused[name], nn.Identity())


def _attend(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """Each patch sees all. Plain products use the bfloat16 instructions, which torch's fused attention does not."""
    (heads, length), group = queries.shape[1:3], queries.shape[1] // keys.shape[1]
    queries, keys, values = (queries[0] * scaling).contiguous(), keys[0].contiguous(), values[0].contiguous()
    mixed, rows = torch.empty_like(queries), max(_SCORES // length, _FEWEST_QUERIES)
    for head in range(heads):
        for some, out in zip(queries[head].split(rows), mixed[head].split(rows), strict=True):
            torch.mm((some @ keys[head // group].T).softmax(dim=1), values[head // group], out=out)
    return mixed.transpose(0, 1).contiguous()[None], None
