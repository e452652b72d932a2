"""A linear layer over quantized weights, for any transformers model on any device."""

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
        for name, tensor in {
            **vars(Packed.of(weight.without_table())),
            "bias": None if bias is None else bias.detach(),
        }.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous()
        packed = Packed(self.codes, self.scales, self.offsets, self.order)
        product = select_kernels(x.device).linear(rows, packed, self.bias)
        return product.view(*x.shape[:-1], self.out_features)
