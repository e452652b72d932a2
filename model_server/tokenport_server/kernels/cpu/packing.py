"""Lay weights out as the micro-kernels read them."""

import numpy as np
import torch
from torch import Tensor

from tokenport_server.kernels.cpu.codes import LONGEST_GROUP, SHORTEST_GROUP
from tokenport_server.kernels.cpu.compiler import LANES
from tokenport_server.kernels.cpu.memory import Arena, round_up
from tokenport_server.kernels.cpu.records import MATRIX
from tokenport_server.kernels.cpu.strips import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, PANEL, STRIP
from tokenport_server.kernels.quantized import Quantized

_FORMATS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}


def pack(arena: Arena, weight: Tensor | Quantized, bias: Tensor | None = None, gated: bool = False) -> np.void:
    """Pack weight[outputs, inputs], and describe it as a MATRIX.

    The outputs of a `gated` matrix are a gate's and then an up projection's. Each strip takes 16 of both.
    """
    matrix = np.zeros(1, MATRIX)[0]
    matrix["strips"], matrix["inputs"], matrix["gated"] = -(-weight.shape[0] // STRIP), weight.shape[1], gated
    if bias is not None:
        matrix["bias"] = _copy(arena, _in_strip_order(bias[:, None].float(), gated))
    if isinstance(weight, Quantized):
        _pack_codes(arena, weight, gated, matrix)
    else:
        matrix["address"], matrix["format"] = _pack_floats(arena, weight, gated), _FORMATS[weight.dtype]
    return matrix


def _pack_floats(arena: Arena, weight: Tensor, gated: bool) -> int:
    panels = _in_strip_order(weight, gated).view(-1, 2, LANES, weight.shape[1])
    return _copy(arena, panels.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else panels.permute(0, 3, 1, 2))


def _pack_codes(arena: Arena, weight: Quantized, gated: bool, matrix: np.void) -> None:
    sizes = [size for size in range(SHORTEST_GROUP, LONGEST_GROUP + 1, SHORTEST_GROUP) if weight.group % size == 0]
    if not sizes:
        raise ValueError(f"the CPU kernels need groups of a multiple of {SHORTEST_GROUP} weights, not {weight.group}")
    group = sizes[-1]
    groups = weight.shape[1] // group

    def by_group(values: Tensor) -> Tensor:
        return values.half().repeat_interleave(weight.group // group, dim=1)

    # From [panel, half, column, group, quad, pair, input] to [panel, group, quad, vector, lane].
    codes = _in_strip_order(weight.codes, gated).view(-1, 2, LANES, groups, group // 4, 2, 2)
    codes = codes.permute(0, 3, 4, 5, 1, 2, 6).reshape(len(codes), groups, -1, 4, 2 * LANES).view(torch.uint8)
    if weight.bits == 4:
        codes = (codes[..., 0::2, :] & 15 | codes[..., 1::2, :] << 4).transpose(3, 4)
    scales = _in_strip_order(by_group(weight.scales), gated).view(-1, PANEL, groups).transpose(1, 2).contiguous()
    matrix["address"] = _copy(
        arena, torch.cat([scales.flatten().view(torch.uint8).view(len(codes), groups, -1), codes.flatten(2)], dim=2)
    )
    matrix["format"], matrix["group"] = INT8 if weight.bits == 8 else INT4, group
    if weight.offsets is not None:
        matrix["offsets"] = _pack_floats(arena, by_group(weight.offsets), gated)
    if weight.order is not None:
        matrix["order"] = _copy(arena, weight.order.int())


def _in_strip_order(outputs: Tensor, gated: bool) -> Tensor:
    parts = outputs.detach().reshape(2 if gated else 1, -1, outputs.shape[1])
    if missing := round_up(parts.shape[1], STRIP // len(parts)) - parts.shape[1]:
        parts = torch.nn.functional.pad(parts, (0, 0, 0, missing))
    return parts.unflatten(1, (-1, STRIP // len(parts))).transpose(0, 1).reshape(-1, outputs.shape[1]).contiguous()


def _copy(arena: Arena, values: Tensor) -> int:
    packed = arena.zeros((values.nbytes,), np.uint8)
    torch.from_numpy(packed).view(values.dtype).view(values.shape).copy_(values)
    return packed.ctypes.data
