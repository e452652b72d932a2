"""The experts of a mixture as quantized layers. transformers holds them all in two tensors of three dimensions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tokenport_server.fallback.quantized.linear import QuantizedLinear

# A checkpoint has a module for each expert, with its gate, up and down projections under either set of names.
EXPERT_LAYER = re.compile(r"(.+\.experts)\.(\d+\.\w+)")
_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))

Expert = Sequence[QuantizedLinear]  # gate, up and down


def are_plain_experts(module: nn.Module) -> bool:
    """By the marks that transformers puts on the classes whose forward pass it can swap."""
    wanted = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
    marked = all(getattr(module, mark, None) is value for mark, value in wanted.items())
    return marked and not getattr(module, "has_post_expert_norm", False)


def sort_experts(module: str, layers: Mapping[str, QuantizedLinear]) -> list[Expert]:
    """`layers` are named as in "0.gate_proj"."""
    for names in _NAMES:
        keys = [[f"{index}.{name}" for name in names] for index in range(len(layers) // 3)]
        if {key for three in keys for key in three} == set(layers):
            return [[layers[key] for key in three] for three in keys]
    raise ValueError(f"the experts in {module} are not all quantized, each with a gate, an up and a down projection")


class QuantizedExperts(nn.Module):
    """Takes the place of `plain`, which it empties and keeps for its activation."""

    def __init__(self, plain: Any, experts: Sequence[Expert]) -> None:
        super().__init__()
        del plain.gate_up_proj, plain.down_proj
        self.plain = plain
        self.experts: Any = nn.ModuleList(map(nn.ModuleList, experts))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[rows, hidden], and each row's experts and their weights: [rows, top_k]."""
        mixed = torch.zeros_like(hidden_states)
        choices = top_k_index.flatten()
        counts = choices.bincount(minlength=len(self.experts)).tolist()  # the one wait for the device
        for (gate, up, down), chosen in zip(self.experts, choices.argsort().split(counts), strict=True):
            if len(chosen):
                rows = chosen // top_k_index.shape[1]
                x = hidden_states[rows]
                product = down(self.plain._apply_gate(torch.cat([gate(x), up(x)], dim=1)))
                mixed.index_add_(0, rows, (product * top_k_weights.flatten()[chosen, None]).to(mixed.dtype))
        return mixed
