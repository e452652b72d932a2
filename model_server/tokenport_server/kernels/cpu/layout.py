"""What the layouts of packed weights share. A layout packs strips, reads a row back, and has two kernels."""

from typing import Any, Protocol

import numpy as np
import torch
from numba import types
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.kernels.cpu.strips import STRIP
from tokenport_server.kernels.cpu.vectors import pointer

_int = types.int64
# (x, inputs, levels, row, rows): write x as one row of a band's levels.
ROUND_ROW = (pointer, _int, _int, _int, _int)
# (strip, inputs, levels, rows, out, following): out[rows, STRIP] = levels @ strip. The `following` strip is read next.
MULTIPLY = (_int, _int, _int, _int, pointer, _int)


class Layout(Protocol):
    def row_bytes(self, inputs: int) -> int:
        """Of one row's levels."""

    def pack(self, weight: Any, gated: bool) -> NDArray[Any]:
        """The first dimension counts strips."""

    def unpack(self, strips: NDArray[np.uint8], outputs: NDArray[np.int32]) -> NDArray[np.float32]:
        """Some outputs' weights, from [strips, bytes]. Padding may follow each one's inputs."""


def as_bits(values: Tensor) -> NDArray[Any]:
    """numpy moves small elements several times faster than torch, and has no bfloat16."""
    octets = values.detach().contiguous().flatten().view(torch.uint8).numpy()
    return octets.view(f"u{values.dtype.itemsize}").reshape(values.shape)


def in_strips(outputs: NDArray[Any], gated: bool) -> NDArray[Any]:
    """[outputs, ...] as [strips, STRIP, ...], padded with zeros.

    The outputs of a `gated` matrix are a gate's and then an up projection's. Each strip takes 16 of both.
    """
    rest = outputs.shape[1:]
    parts = outputs.reshape(2 if gated else 1, -1, *rest)
    if missing := -parts.shape[1] % (STRIP // len(parts)):
        parts = np.pad(parts, [(0, 0), (0, missing)] + [(0, 0)] * len(rest))
    return parts.reshape(len(parts), -1, STRIP // len(parts), *rest).swapaxes(0, 1).reshape(-1, STRIP, *rest)
