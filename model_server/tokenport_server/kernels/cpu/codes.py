"""The layout of quantized weights, or codes, which keeps each format at its own width.

A strip is a run of blocks, each with the scales and then the codes of its 32 columns. Codes are held without a sign,
plus half of their range. Eight runs of codes that have b bits take b runs of bytes, in planes of 4, 2 and 1 bits.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.kernels.cpu.layout import as_bits, in_strips
from tokenport_server.kernels.cpu.strips import STRIP
from tokenport_server.kernels.quantized import SHORTEST_GROUP, STEPPED_BLOCK, Quantized

SPAN = 32  # inputs whose levels share a unit
_GROUPS = (256, 128, 64, 32, SHORTEST_GROUP)


class Codes(Struct, frozen=True, tag=True):
    bits: int
    group: int  # inputs that share a scale
    offsets: bool = False
    table: tuple[int, ...] | None = None
    step_bits: int = 0  # if not 0, scales and offsets are `Steps` of so many bits, and a block holds their units
    exponents: bool = False  # a scale is a power of two, held as a float32's exponent
    passes: int = 1  # a second multiplies what the rounding of the activations left over, which makes 16 bits in all

    @staticmethod
    def of(weight: Quantized, passes: int) -> "Codes":
        if weight.group % SHORTEST_GROUP:
            raise ValueError(f"the CPU kernels need groups of a multiple of {SHORTEST_GROUP}, not {weight.group}")
        group, offsets = next(size for size in _GROUPS if weight.group % size == 0), weight.offsets is not None
        # Scales in float16 stay so even where they are powers of two, so that all pieces of a matrix are held alike.
        may_be_exponents = weight.table is not None and not offsets and weight.scales.dtype != torch.float16
        exponents = may_be_exponents and not weight.steps and _powers_of_two(weight.scales)
        step_bits = weight.steps.bits if weight.steps else 0
        return Codes(weight.width or weight.bits, group, offsets, weight.table, step_bits, exponents, passes)

    @property
    def block(self) -> int:
        """Its inputs."""
        return STEPPED_BLOCK if self.step_bits else max(self.group, SPAN)

    @property
    def block_type(self) -> "np.dtype[np.void]":
        return _block_type(self)

    def start_of(self, field: str) -> int:
        """In a block."""
        fields: Any = self.block_type.fields
        return fields[field][1]

    @property
    def entry_bytes(self) -> int:
        """Of one row's span: its levels, their unit, and a sum of levels for each group in it."""
        return SPAN + 4 + 4 * max(SPAN // self.group, 1)

    def row_bytes(self, inputs: int) -> int:
        return -(-inputs // SPAN) * self.passes * self.entry_bytes

    def pack(self, weight: Quantized, gated: bool) -> NDArray[Any]:
        def arranged(values: NDArray[Any]) -> NDArray[Any]:
            """[outputs, blocks, ...] as [strips, blocks, ..., STRIP]."""
            return np.moveaxis(in_strips(values, gated), 1, -1)

        outputs, count = len(weight.codes), -(-weight.shape[1] // self.block)
        codes = _padded(as_bits(weight.codes) + np.uint8(1 << self.bits - 1), count * self.block)
        quads = codes.view(np.uint32).reshape(outputs, count, -1, 8)
        fields = {"codes": _to_planes(arranged(quads), self.bits)}
        if steps := weight.steps:
            counts = as_bits(steps.counts) + np.uint8(0 if self.offsets else 1 << steps.bits - 1)
            runs = arranged(counts.reshape(outputs, count, 8, -1))
            fields["steps"] = _to_planes(runs.reshape(*runs.shape[:3], -1), steps.bits)
            fields["scales"] = arranged(steps.units.numpy()[:, :, None])
        else:
            kinds = [weight.scales] + ([] if weight.offsets is None else [weight.offsets])
            values = torch.stack([each.float() for each in kinds], 2).repeat_interleave(weight.group // self.group, 1)
            held = (values.view(torch.int32) >> 23).to(torch.uint8) if self.exponents else values.half()
            groups = _padded(held.numpy(), count * self.block // self.group)
            fields["scales"] = arranged(groups.reshape(outputs, count, -1, len(kinds)))
        blocks = np.empty((len(fields["codes"]), count), self.block_type)
        for name, field in fields.items():
            blocks[name] = field
        return blocks

    def unpack(self, strips: NDArray[np.uint8], outputs: NDArray[np.int32]) -> NDArray[np.float32]:
        blocks, (strip, column) = strips.view(self.block_type), np.divmod(outputs, STRIP)
        shape = len(outputs), blocks.shape[1], self.block // self.group, -1
        quads = _from_planes(blocks["codes"][strip, ..., column][..., None], self.bits)
        codes, middle = np.ascontiguousarray(quads[..., 0]).view(np.uint8).reshape(shape), 1 << self.bits - 1
        values = np.array(self.table, np.float32)[codes] if self.table else codes - np.float32(middle)
        held = blocks["scales"][strip, ..., column]
        scales = (held.astype(np.uint32) << 23).view(np.float32) if self.exponents else held.astype(np.float32)
        if self.step_bits:
            planes = blocks["steps"].reshape(*blocks.shape, self.step_bits, -1, STRIP)[strip, ..., column]
            counts = _from_planes(planes, self.step_bits).reshape(shape).astype(np.float32)
            scales = scales * (counts if self.offsets else counts - (1 << self.step_bits - 1))
            values += middle if self.offsets else 0
        values *= scales[..., :1]
        return (values + scales[..., 1:] if self.offsets else values).reshape(len(outputs), -1)


@cache
def _block_type(layout: Codes) -> "np.dtype[np.void]":
    kinds, groups = 1 + layout.offsets, layout.block // layout.group
    scales = ("scales", np.uint8 if layout.exponents else np.float16, (1 if layout.step_bits else groups, kinds, STRIP))
    steps = ("steps", np.uint8, (layout.step_bits, groups * kinds // 8 * STRIP))
    codes = ("codes", np.uint32, (layout.block // SPAN, layout.bits, STRIP))  # a word is four inputs of one column
    return np.dtype([scales, steps, codes] if layout.step_bits else [scales, codes])


def _powers_of_two(scales: Tensor) -> bool:
    """Those too small for an exponent count as zero."""
    values = scales.float()
    return bool(((values.view(torch.int32) & ~0x7F800000 == 0) | (values >= 0) & (values < 2.0**-126)).all())


def _padded(values: NDArray[Any], size: int) -> NDArray[Any]:
    missing = size - values.shape[1]
    return np.pad(values, [(0, 0), (0, missing)] + [(0, 0)] * (values.ndim - 2)) if missing else values


def pieces(bits: int, run: int) -> Iterator[tuple[int, int, int, int]]:
    """Where one of eight runs is held. Each piece is (plane, shift in the plane, width, shift in the value)."""
    plane = done = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield plane + run * width // 8, run * width % 8, width, done
            plane, done = plane + width, done + width


def _mask(width: int, dtype: "np.dtype[Any]") -> Any:
    """The lowest bits of each byte."""
    return np.full(dtype.itemsize, (1 << width) - 1, np.uint8).view(dtype)[0]


def _to_planes(runs: NDArray[Any], bits: int) -> NDArray[Any]:
    """[..., 8, n] as [..., bits, n]."""
    if bits == 8:
        return runs
    planes = np.zeros_like(runs[..., :bits, :], order="C")
    for run in range(8):
        values = np.ascontiguousarray(runs[..., run, :])
        for plane, shift, width, place in pieces(bits, run):
            planes[..., plane, :] |= (values >> place & _mask(width, runs.dtype)) << shift
    return planes


def _from_planes(planes: NDArray[Any], bits: int) -> NDArray[Any]:
    if bits == 8:
        return planes
    runs = np.zeros((*planes.shape[:-2], 8, planes.shape[-1]), planes.dtype)
    for piece in zip(*(pieces(bits, run) for run in range(8)), strict=True):
        sources, shifts, widths, places = np.array(piece, planes.dtype).T
        runs |= (planes[..., sources, :] >> shifts[:, None] & _mask(int(widths[0]), planes.dtype)) << places[0]
    return runs
