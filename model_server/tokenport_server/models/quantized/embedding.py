"""An embedding over quantized weights."""

import torch
from torch import Tensor, nn

from tokenport_server.kernels.packed import Packed
from tokenport_server.kernels.quantized import Quantized
from tokenport_server.models.quantized.linear import QuantizedLinear


class QuantizedEmbedding(nn.Module):
    """Only the rows that are looked up are widened, to `dtype`. `table` serves as a tied head."""

    def __init__(self, weight: Quantized, dtype: torch.dtype) -> None:
        super().__init__()
        self.table = QuantizedLinear(weight)
        # A parameter, so that it follows the model's dtype and leads its parameters as an embedding does.
        self.one = nn.Parameter(torch.ones((), dtype=dtype), requires_grad=False)

    def forward(self, tokens: Tensor) -> Tensor:
        table = self.table
        rows = Packed(table.codes, table.scales, table.offsets, table.order)[tokens.flatten()].unpack().float()
        return rows.mul(self.one).to(torch.mul(self.one, 1).dtype).unflatten(0, tokens.shape)
