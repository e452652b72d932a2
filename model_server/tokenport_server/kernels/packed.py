"""Quantized weights as a torch device holds them: two 4-bit codes to a byte."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from tokenport_server.kernels.quantized import Quantized


@dataclass(frozen=True)
class Packed:
    """A `Quantized` whose tensors are contiguous. A 4-bit code is held plus 8, the even column's in the low half."""

    codes: Tensor  # [outputs, inputs * bits / 8]: uint8 with 4 bits, else int8 or float8_e4m3fn
    scales: Tensor
    offsets: Tensor | None
    order: Tensor | None
    table: tuple[int, ...] | None = None

    @staticmethod
    def of(weight: Quantized, device: torch.device | None = None) -> "Packed":
        """Codes of more than 4 bits take 8."""
        codes = weight.codes
        if weight.bits <= 4:
            unsigned = (codes + 8).view(torch.uint8)
            codes = unsigned[:, 0::2] | unsigned[:, 1::2] << 4

        def held(tensor: Tensor) -> Tensor:  # a copy, since a view would keep its checkpoint's file mapped
            return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

        offsets, order = (None if tensor is None else held(tensor) for tensor in (weight.offsets, weight.order))
        return Packed(held(codes), held(weight.scales), offsets, order, weight.table)

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.uint8 else 8

    @property
    def group(self) -> int:
        return self.codes.shape[1] * 8 // self.bits // self.scales.shape[1]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: Tensor | slice) -> "Packed":
        offsets = None if self.offsets is None else self.offsets[outputs]
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], offsets=offsets)

    def unpack(self) -> Quantized:
        codes = self.codes
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1).view(torch.int8).sub_(8)
        return Quantized(codes, self.bits, self.scales, self.offsets, self.order, self.table)

    def float(self) -> Tensor:
        """Only the first call with a table copies from the host, so a later one can be part of a CUDA graph."""
        weight = self.unpack()
        if self.table:
            codes = _on_device(self.table, self.codes.device)[weight.codes.int() + 8]
            weight = replace(weight, codes=codes, bits=8, table=None)
        return weight.float()


@cache
def _on_device(table: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(table, dtype=torch.int8).to(device)
