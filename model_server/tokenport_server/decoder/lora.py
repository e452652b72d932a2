"""A LoRA's terms, joined as the fused decoder joins its projections."""

from collections.abc import Mapping

import torch

from tokenport_server.decoder.weights import AdapterWeights, LowRank
from tokenport_server.weights.lora import Shapes

_JOINED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def join_terms(terms: Mapping[str, LowRank], shapes: Shapes) -> AdapterWeights:
    """The ranks of joined projections add up, and each one's `b` reaches only its own outputs."""
    adapter: AdapterWeights = []
    while f"model.layers.{len(adapter)}.mlp.down_proj" in shapes:
        layer = {}
        for joined, parts in _JOINED.items():
            names = [f"model.layers.{len(adapter)}.{part}" for part in parts]
            if present := [terms[name] for name in names if name in terms]:
                blocks = (
                    terms[name].b if name in terms else present[0].b.new_zeros(shapes[name][0], 0) for name in names
                )
                layer[joined] = LowRank(torch.cat([term.a for term in present]), torch.block_diag(*blocks))
        adapter.append(layer)
    return adapter
