"""An embedding over quantized weights."""

import torch
from torch import Tensor, nn

from tokenport_server.fallback.quantized.linear import QuantizedLinear
from tokenport_server.kernels.packed import Packed
from tokenport_server.kernels.quantized import Quantized


class QuantizedEmbedding(nn.Module):
    """Only the rows that are looked up are widened, to `dtype`. `table` serves as a tied head."""

    def __init__(self, weight: Quantized, dtype: torch.dtype) -> None:
        super().__init__()
        self.table = QuantizedLinear(weight)
        self.like = nn.Parameter(torch.empty(0, dtype=dtype), False)  # whatever widens the parameters widens the rows

    def forward(self, tokens: Tensor) -> Tensor:
        table = self.table
        rows = Packed(table.codes, table.scales, table.offsets, table.order)[tokens.flatten()].unpack().float()
        return rows.to(self.like).unflatten(0, tokens.shape)
