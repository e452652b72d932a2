"""MXFP4, as gpt-oss's experts are saved: 4-bit floats, with a power of two for each 32 of them."""

from functools import partial

import torch
from gguf import quants
from torch import Tensor

from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.quantized.quantization import Quantization, Settings
from tokenport_server.weights.source import Source, Stored

NAME = "mxfp4"
_TABLE = quants.MXFP4.kvalues  # twice each value, which makes them whole numbers


def describe(settings: Settings) -> Quantization:
    return Quantization(NAME, 4)


def join_stacks(saved: Source) -> Source:
    """A stack's blocks are [experts, outputs, groups, 16 bytes], and its scales [experts, outputs, groups]."""
    source = dict(saved)
    for name in [name.removesuffix("_blocks") for name in saved if name.endswith("_blocks")]:
        if f"{name}_scales" in saved:
            blocks, scales = source.pop(f"{name}_blocks"), source.pop(f"{name}_scales")
            experts, outputs, groups, _ = blocks.shape
            shape = partial(tuple, (experts, 32 * groups, outputs))
            source[name] = Stored(shape, partial(_read, blocks, scales), partial(_widen, blocks, scales))
    return source


def _read(blocks: Stored, scales: Stored, expert: int) -> Quantized:
    pairs = blocks.widen(expert).view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1).view(torch.int8) - 8
    return Quantized(codes, 4, (scales.widen(expert).float() - 128).exp2().bfloat16(), table=_TABLE)


def _widen(blocks: Stored, scales: Stored, experts: slice | int) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if isinstance(experts, int):
        return _widen(blocks, scales, slice(experts, experts + 1))[0]
    return convert_moe_packed_tensors(blocks.widen(experts), scales.widen(experts))
