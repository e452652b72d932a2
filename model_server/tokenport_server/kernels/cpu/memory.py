"""Memory that kernels address directly."""

import math
import mmap
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import DTypeLike, NDArray

from tokenport_server.files.packed import as_array
from tokenport_server.heap import release_memory

Bytes = NDArray[np.uint8]

_CHUNK = 64 << 20
_ALIGNMENT = 128
_HUGE_PAGE = 2 << 20


@register_jitable
def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@register_jitable
def row_stride(width: int) -> int:
    """Floats from one row to the next: whole strips, and one cache line more so that rows share no cache set."""
    return round_up(width, 32) + 16


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32, *, sparse: bool = False) -> NDArray[Any]:
    """An aligned array. A large one's pages cost nothing until they are touched, or once it is freed.

    They are huge, unless it is `sparse`: first written at many places, each of which would then take 2 MB.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 2 * _HUGE_PAGE:
        room, alignment = np.zeros(size + _ALIGNMENT, np.uint8), _ALIGNMENT
    else:  # malloc may take even this from its heap, where it clears every page and keeps them all
        pages = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
        room, alignment = as_array(pages, huge=not sparse), _HUGE_PAGE
    return room[-room.ctypes.data % alignment :][:size].view(dtype).reshape(shape)


class Arena:
    """Collects arrays into one run of bytes, which works at any address. Each is known by its offset, never 0."""

    def __init__(self) -> None:
        self._chunks: list[tuple[int, Bytes]] = []  # each one's offset and bytes; the next may begin before its end
        self._size = _ALIGNMENT

    def add(self, values: NDArray[Any] | np.void, *, aligned: bool = True) -> int:
        """Unless it is `aligned`, the copy follows the last one with no gap."""
        offset = round_up(self._size, _ALIGNMENT) if aligned else self._size
        if not self._chunks or offset + values.nbytes > self._chunks[-1][0] + len(self._chunks[-1][1]):
            release_memory()  # packing leaves holes in the heap, which glibc would keep
            self._chunks.append((offset, zeros((max(values.nbytes, _CHUNK),), np.uint8)))
        start, chunk = self._chunks[-1]
        chunk[offset - start :][: values.nbytes].view(values.dtype).reshape(values.shape)[...] = values
        self._size = offset + values.nbytes
        return offset

    def seal(self) -> Bytes:
        """Each chunk is freed once it is copied, so the bytes are never held twice."""
        whole, end = zeros((self._size,), np.uint8), self._size
        while self._chunks:
            start, chunk = self._chunks.pop()
            used = chunk[: end - start]
            whole[start : start + len(used)], end = used, start
        whole.flags.writeable = False  # as one that is mapped from a file, so that a kernel is compiled once for both
        return whole
