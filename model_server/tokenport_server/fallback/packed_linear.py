"""A linear layer on oneDNN. torch's own is MKL's, which on AMD's processors reaches half of the rate."""

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """Its weights are in oneDNN's own layout, to which each call would otherwise copy them."""

    def __init__(self, linear: nn.Linear, with_gelu: bool = False) -> None:
        super().__init__()
        self.in_features, self.bias = linear.in_features, linear.bias
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, 1024)
        self._activation: tuple[str, list[float], str] = ("gelu", [], "tanh") if with_gelu else ("none", [], "")

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, *self._activation)
