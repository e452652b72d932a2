"""The layout that keeps floats as they are, for the micro-kernel in `strips`. A row's levels are its floats."""

from functools import cache
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numba import types
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.kernels.cpu.compiler import LANES, Pointer, compile_apart
from tokenport_server.kernels.cpu.layout import MULTIPLY, ROUND_ROW, as_bits, in_strips
from tokenport_server.kernels.cpu.memory import row_stride
from tokenport_server.kernels.cpu.strips import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    PANEL,
    PANELS,
    STRIP,
    Strip,
    float_strip,
    multiply,
)
from tokenport_server.kernels.cpu.vectors import floats, load, store

FORMATS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}
_DTYPES = {number_format: dtype for dtype, number_format in FORMATS.items()}


class Floats(Struct, frozen=True, tag=True):
    format: int

    def row_bytes(self, inputs: int) -> int:
        return 4 * row_stride(inputs)

    def pack(self, weight: Tensor, gated: bool) -> NDArray[Any]:
        strips = in_strips(as_bits(weight), gated)
        panels = strips.reshape(len(strips), -1, PANEL, weight.shape[1])
        return (panels[:, :, self._columns()] if self.format == BFLOAT16 else panels).swapaxes(2, 3)

    def unpack(self, strips: NDArray[np.uint8], outputs: NDArray[np.int32]) -> NDArray[np.float32]:
        dtype = _DTYPES[self.format]
        panels = strips.view(f"i{dtype.itemsize}").reshape(len(strips) * PANELS, -1, PANEL)
        rows = panels[outputs // PANEL, :, self._columns().argsort()[outputs % PANEL]]
        return torch.from_numpy(rows).view(dtype).float().numpy()

    def _columns(self) -> NDArray[np.intp]:
        """The order of a panel's columns in memory."""
        return np.arange(PANEL).reshape(2, LANES).ravel("F" if self.format == BFLOAT16 else "C")


@cache
def compile_kernels(layout: Floats) -> tuple[Any, Any]:
    number_format = layout.format

    def copy_row(x: Pointer, inputs: int, levels: int, row: int, rows: int) -> None:
        for i in range(0, inputs, LANES):
            store(floats(levels) + (row * row_stride(inputs) + i), load(x + i))

    def multiply_floats(address: int, inputs: int, levels: int, rows: int, out: Pointer, following: int) -> None:
        own = float_strip(address, number_format, inputs, 0)
        strip = Strip(address, own.format, inputs, own.row_stride, own.panel_stride, following)
        multiply(floats(levels), row_stride(inputs), rows, strip, out, STRIP, False)

    return (
        compile_apart(copy_row, types.void(*ROUND_ROW), repr(layout)),
        compile_apart(multiply_floats, types.void(*MULTIPLY), repr(layout)),
    )
