"""A linear layer over quantized weights, for any transformers model on any device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tokenport_server.kernels.packed import Packed
from tokenport_server.kernels.quantized import Quantized
from tokenport_server.kernels.select import select_kernels


class QuantizedLinear(nn.Module):
    """The weights stay packed, and each product widens only what it is reading."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None
    order: Tensor | None
    bias: Tensor | None

    def __init__(self, weight: Quantized, bias: Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        for name, tensor in {**vars(Packed.of(weight)), "bias": None if bias is None else bias.detach()}.items():
            self.register_buffer(name, tensor)

    def quantized(self) -> Quantized:
        return self._packed().unpack()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous()
        product = select_kernels(x.device).linear(rows, self._packed(), self.bias)
        return product.view(*x.shape[:-1], self.out_features)

    def _packed(self) -> Packed:
        return Packed(self.codes, self.scales, self.offsets, self.order)


class DeferredLinear(QuantizedLinear):
    """Holds nothing, and reads its weights from their mapped file whenever they are wanted."""

    def __init__(self, read: Callable[[], Quantized | None], shape: torch.Size) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = shape
        self.bias, self._read = None, read

    def quantized(self) -> Quantized:
        weight = self._read()
        assert weight
        return weight

    def _packed(self) -> Packed:
        return Packed.of(self.quantized())
