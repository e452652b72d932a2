"""ggml's blocks of weights, read as integer codes with a scale and an offset for each group."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, dequantize, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.files.gguf import StoredTensor
from tokenport_server.kernels.quantized import Quantized, Steps

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

# For each block: its codes, without a sign, and its float16 numbers: a scale, and perhaps the value of the lowest code.
# In a K-quant those are units, and each group's counts of them follow, as [groups, 1 or 2].
_Parts = tuple[Tensor, Tensor, Tensor | None]


@dataclass(frozen=True)
class _Format:
    width: int  # of a code
    read: Callable[[Tensor], _Parts]
    step_bits: int = 0
    table: tuple[int, ...] | None = None


def _halves(blocks: Tensor, at: int, count: int = 1) -> Tensor:
    return blocks[:, at : at + 2 * count].clone(memory_format=torch.contiguous_format).view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes gives the lowest bits of them all, then the next higher ones, and so on."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1).view(torch.int8)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _k_units(blocks: Tensor, at: int) -> Tensor:
    """The second is of what ggml subtracts."""
    return _halves(blocks, at, 2) * torch.tensor([1, -1], dtype=torch.float16)


def _q2_k(blocks: Tensor) -> _Parts:
    counts = _fields(blocks[:, :16], 4, 1).unflatten(1, (-1, 2))
    return _fields(blocks[:, 16:80], 2, 32), _k_units(blocks, 80), counts


def _q3_k(blocks: Tensor) -> _Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    counts = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return codes, _halves(blocks, 108), counts[..., None] - 32


def _with_k_scales(blocks: Tensor, codes: Tensor) -> _Parts:
    counts = np.stack(quants.Q4_K.get_scale_min(blocks[:, 4:16].contiguous().numpy()), 2)
    return codes, _k_units(blocks, 0), torch.from_numpy(counts).view(torch.int8)


def _q5_k(blocks: Tensor) -> _Parts:
    return _with_k_scales(blocks, _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Tensor) -> _Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes, _halves(blocks, 208), blocks[:, 192:208, None].view(torch.int8)


def _iq4_xs(blocks: Tensor) -> _Parts:
    counts = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _fields(blocks[:, 8:], 4, 16), _halves(blocks, 0), counts[..., None] - 32


def _mxfp4(blocks: Tensor) -> _Parts:
    """The table holds each value twice over, and bfloat16 every power of two."""
    return _fields(blocks[:, 1:], 4, 16), (blocks[:, :1].float() - 128).exp2().bfloat16(), None


_FORMATS = {
    Type.Q8_0: _Format(8, lambda b: ((b[:, 2:] ^ 128).view(torch.int8), _halves(b, 0), None)),
    Type.Q4_0: _Format(4, lambda b: (_fields(b[:, 2:], 4, 16), _halves(b, 0), None)),
    Type.Q4_1: _Format(4, lambda b: (_fields(b[:, 4:], 4, 16), _halves(b, 0, 2), None)),
    Type.Q5_0: _Format(5, lambda b: (_five_bits(b[:, 2:]), _halves(b, 0), None)),
    Type.Q5_1: _Format(5, lambda b: (_five_bits(b[:, 4:]), _halves(b, 0, 2), None)),
    Type.Q2_K: _Format(2, _q2_k, 4),
    Type.Q3_K: _Format(3, _q3_k, 6),
    Type.Q4_K: _Format(4, lambda b: _with_k_scales(b, _fields(b[:, 16:], 4, 32)), 6),
    Type.Q5_K: _Format(5, _q5_k, 6),
    Type.Q6_K: _Format(6, _q6_k, 8),
    Type.IQ4_NL: _Format(4, lambda b: (_fields(b[:, 2:], 4, 16), _halves(b, 0), None), table=quants.IQ4_NL.kvalues),
    Type.IQ4_XS: _Format(4, _iq4_xs, 6, quants.IQ4_NL.kvalues),
    Type.MXFP4: _Format(4, _mxfp4, table=quants.MXFP4.kvalues),
}


def has_codes(tensor: StoredTensor) -> bool:
    return tensor.type in _FORMATS


def read_codes(rows: NDArray[np.uint8], kind: Type) -> Quantized:
    form, outputs = _FORMATS[kind], len(rows)
    codes, numbers, counts = form.read(torch.from_numpy(rows).view(-1, GGML_QUANT_SIZES[kind][1]))
    middle, bits, kinds = 1 << form.width - 1, 4 if form.width <= 4 else 8, numbers.shape[1]
    values = (numbers.float() if counts is None else counts * numbers.float()[:, None]).reshape(outputs, -1, kinds)
    scales, steps = values[..., 0], None
    offsets = (values[..., 1] + middle * scales).half() if kinds == 2 else None
    if counts is not None:
        steps = Steps(form.step_bits, counts.reshape(outputs, -1, kinds), numbers.reshape(outputs, -1, kinds))
    codes = codes.add_(-middle).reshape(outputs, -1)
    return Quantized(codes, bits, scales.to(numbers.dtype), offsets, None, form.table, form.width % bits, steps)


def held_bits(kind: Type, narrow: bool) -> float:
    """What a weight takes, with its share of the scales. Only the CPU decoder holds it as `narrow` as the file does."""
    weights, size = GGML_QUANT_SIZES[kind]
    if narrow:
        return 8 * size / weights
    sample = read_codes(np.zeros((1, size), np.uint8), kind)
    return sample.bits + (16 if sample.offsets is None else 32) / sample.group


def read_floats(rows: NDArray[np.uint8], kind: Type) -> Tensor:
    return torch.from_numpy(rows).view(FLOATS[kind]) if kind in FLOATS else torch.from_numpy(dequantize(rows, kind))
