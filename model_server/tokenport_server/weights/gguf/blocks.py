"""ggml's blocks of weights, read as integer codes with a scale and an offset for each group."""

from collections.abc import Callable

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, QK_K, dequantize, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.files.gguf import StoredTensor
from tokenport_server.kernels.quantized import Quantized, join

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

# For each block: its codes, and its groups' scales and offsets. A weight is `code * scale + offset`.
_Parts = tuple[Tensor, Tensor, Tensor | None]


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives the lowest bits of them all, then the next higher ones, and so on."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1).view(torch.int8)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _q2_k(blocks: Tensor) -> _Parts:
    scales, floors = _fields(blocks[:, :16], 4, 16).chunk(2, dim=1)
    return _fields(blocks[:, 16:80], 2, 32), scales * _half(blocks, 80), -floors * _half(blocks, 82)


def _q3_k(blocks: Tensor) -> _Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return codes - 4, (scales - 32) * _half(blocks, 108), None


def _with_k_scales(blocks: Tensor, codes: Tensor, middle: int) -> _Parts:
    scales, floors = map(torch.from_numpy, quants.Q4_K.get_scale_min(blocks[:, 4:16].contiguous().numpy()))
    return _centred(codes, middle, scales * _half(blocks, 0), floors * -_half(blocks, 2))


def _centred(codes: Tensor, middle: int, scales: Tensor, offsets: Tensor) -> _Parts:
    return codes - middle, scales, offsets + middle * scales


def _q6_k(blocks: Tensor) -> _Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes - 32, blocks[:, 192:208].view(torch.int8) * _half(blocks, 208), None


def _looked_up(data: Tensor) -> Tensor:
    return torch.tensor(quants.IQ4_NL.kvalues, dtype=torch.int8)[_fields(data, 4, 16).int()]


def _iq4_xs(blocks: Tensor) -> _Parts:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _looked_up(blocks[:, 8:]), (scales - 32) * _half(blocks, 0), None


# The bits that we hold a code in, and how to read a block.
_READERS: dict[Type, tuple[int, Callable[[Tensor], _Parts]]] = {
    Type.Q8_0: (8, lambda b: (b[:, 2:].view(torch.int8), _half(b, 0), None)),
    Type.Q4_0: (4, lambda b: (_fields(b[:, 2:], 4, 16) - 8, _half(b, 0), None)),
    Type.Q4_1: (4, lambda b: _centred(_fields(b[:, 4:], 4, 16), 8, _half(b, 0), _half(b, 2))),
    Type.Q5_0: (8, lambda b: (_five_bits(b[:, 2:]) - 16, _half(b, 0), None)),
    Type.Q5_1: (8, lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    Type.Q2_K: (4, _q2_k),
    Type.Q3_K: (4, _q3_k),
    Type.Q4_K: (4, lambda b: _with_k_scales(b, _fields(b[:, 16:], 4, 32), 8)),
    Type.Q5_K: (8, lambda b: _with_k_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4, 16)),
    Type.Q6_K: (8, _q6_k),
    Type.IQ4_NL: (8, lambda b: (_looked_up(b[:, 2:]), _half(b, 0), None)),
    Type.IQ4_XS: (8, _iq4_xs),
}


def has_codes(tensor: StoredTensor) -> bool:
    return tensor.type in _READERS


def read_codes(rows: NDArray[np.uint8], kind: Type) -> Quantized:
    bits, read = _READERS[kind]
    codes, scales, offsets = read(torch.from_numpy(rows).view(-1, GGML_QUANT_SIZES[kind][1]))
    offsets = None if offsets is None else offsets.reshape(len(rows), -1).half()
    return Quantized(codes.reshape(len(rows), -1), bits, scales.reshape(len(rows), -1).half(), offsets)


def held_bits(kinds: list[Type]) -> float:
    """What each weight takes once matrices of these types are joined, with its share of the scales."""
    rows = {
        kind: np.zeros((1, QK_K // GGML_QUANT_SIZES[kind][0] * GGML_QUANT_SIZES[kind][1]), np.uint8) for kind in kinds
    }
    sample = join([read_codes(row, kind) for kind, row in rows.items()])
    return sample.bits + (16 if sample.offsets is None else 32) / sample.group


def read_floats(rows: NDArray[np.uint8], kind: Type) -> Tensor:
    return torch.from_numpy(rows).view(FLOATS[kind]) if kind in FLOATS else torch.from_numpy(dequantize(rows, kind))
