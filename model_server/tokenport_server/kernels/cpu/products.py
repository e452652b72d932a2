"""Matrix products over packed weights."""

import numpy as np
import torch

from tokenport_server.kernels.cpu.compiler import LANES, Pointer, Record, kernel
from tokenport_server.kernels.cpu.memory import Arena, round_up
from tokenport_server.kernels.cpu.strips import BFLOAT16, FLOAT16, FLOAT32, PANEL, STRIP, Strip, multiply
from tokenport_server.kernels.cpu.team import phase
from tokenport_server.kernels.cpu.vectors import exp, floats, load, minimum, splat, store

MATRIX = np.dtype([(name, np.int64) for name in ("address", "format", "strips", "inputs", "bias", "gated")], align=True)

_FORMATS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
_HALF = STRIP // 2
BAND = 96  # the most rows that pass over the weights together: they stay in the core's own cache


def pack(arena: Arena, weight: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False) -> tuple[int, ...]:
    """Lay out weight[outputs, inputs] as [panels, inputs, PANEL], and describe it as a MATRIX.

    The outputs of a `gated` matrix are a gate's and then an up projection's. Each strip takes 16 of both.
    """
    columns = _in_strip_order(weight, gated)
    inputs = weight.shape[1]
    panels = columns.view(-1, 2, LANES, inputs)
    panels = panels.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else panels.permute(0, 3, 1, 2)
    packed = arena.zeros((panels.nbytes,), np.uint8)
    torch.from_numpy(packed).view(weight.dtype).view(panels.shape).copy_(panels)
    bias_address = 0 if bias is None else arena.floats(_in_strip_order(bias[:, None], gated).float().numpy())
    return packed.ctypes.data, _FORMATS[weight.dtype], len(columns) // STRIP, inputs, bias_address, gated


def _in_strip_order(outputs: torch.Tensor, gated: bool) -> torch.Tensor:
    parts = outputs.detach().reshape(2 if gated else 1, -1, outputs.shape[1])
    if missing := round_up(parts.shape[1], STRIP // len(parts)) - parts.shape[1]:
        parts = torch.nn.functional.pad(parts, (0, 0, 0, missing))
    return parts.unflatten(1, (-1, STRIP // len(parts))).transpose(0, 1).reshape(-1, outputs.shape[1])


@kernel
def product(
    member: Record,
    matrix: Record,
    x: Pointer,
    x_stride: int,
    rows: int,
    out: Pointer,
    out_stride: int,
    scratch: Pointer,
) -> None:
    """One phase: out = x @ matrix + bias, or silu(gate) * up of that. `scratch` is this thread's [BAND, STRIP]."""
    bands = (rows + BAND - 1) // BAND
    row_bytes = PANEL * (4 if matrix.format == FLOAT32 else 2)
    panel_bytes = matrix.inputs * row_bytes
    strip_bytes = panel_bytes * STRIP // PANEL
    for item in phase(member, bands * matrix.strips):
        band, index = divmod(item, matrix.strips)
        first = rows * band // bands
        count = rows * (band + 1) // bands - first
        address = matrix.address + index * strip_bytes
        strip = Strip(address, matrix.format, matrix.inputs, row_bytes, panel_bytes, address + strip_bytes)
        target, stride = (scratch, STRIP) if matrix.gated else (out + (first * out_stride + index * STRIP), out_stride)
        if matrix.bias:
            for row in range(count):
                for column in range(0, STRIP, LANES):
                    store(target + (row * stride + column), load(floats(matrix.bias) + (index * STRIP + column)))
        multiply(x + first * x_stride, x_stride, count, strip, target, stride, matrix.bias != 0)
        if matrix.gated:
            for row in range(count):
                _activate(scratch + row * STRIP, out + ((first + row) * out_stride + index * _HALF))


@kernel
def _activate(gate_up: Pointer, out: Pointer) -> None:
    for column in range(0, _HALF, LANES):
        gate = load(gate_up + column)
        decay = exp(minimum(splat(80.0), splat(0.0) - gate))
        store(out + column, gate / (splat(1.0) + decay) * load(gate_up + (_HALF + column)))
