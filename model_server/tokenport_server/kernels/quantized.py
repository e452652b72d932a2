"""Integer weights in one plain form. Every checkpoint format is read into it, and every kernel packs from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

GROUP = 32  # inputs that share a scale, in weights that are quantized here
SHORTEST_GROUP = 16  # the kernels take its multiples, which are whole vectors
STEPPED_BLOCK = 256  # inputs whose `Steps` share a unit


@dataclass(frozen=True)
class Steps:
    """Scales as GGUF's K-quants hold them: each is a small count of its block's unit.

    With offsets, each group has a second count and unit, for the value of its lowest code, and no count is negative.
    """

    bits: int  # of a count
    counts: Tensor  # [outputs, groups, 1 or 2] int8
    units: Tensor  # [outputs, blocks, 1 or 2] float16

    def map(self, change: Callable[[Tensor], Tensor]) -> "Steps":
        return Steps(self.bits, change(self.counts), change(self.units))


@dataclass(frozen=True)
class Quantized:
    """Column j of the codes stands for input `order[j]`, with the value `code * scale + offset` of its group.

    A 4-bit code still takes a byte here, so hold one layer at a time in this form.
    """

    codes: Tensor  # [outputs, inputs] int8, signed: -8 to 7 with 4 bits. Off the CPU decoder, also float8_e4m3fn
    bits: int  # 4 or 8
    scales: Tensor  # [outputs, groups]; a group is a run of columns, and a multiple of 16 long
    offsets: Tensor | None = None  # [outputs, groups]
    order: Tensor | None = None  # [inputs]; None if the columns are in the inputs' order
    table: tuple[int, ...] | None = None  # with 4 bits: a code stands for `table[code + 8]`, which fits 8 signed bits
    # What lets the CPU decoder hold it as narrow as its file does. Other kernels may ignore both.
    width: int = 0  # if not 0, the codes fit so many signed bits, fewer than `bits`
    steps: Steps | None = None  # the scales and offsets again, before they were multiplied out and rounded

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def __getitem__(self, outputs: Tensor | slice) -> "Quantized":
        offsets = None if self.offsets is None else self.offsets[outputs]
        steps = self.steps and self.steps.map(lambda each: each[outputs])
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], offsets=offsets, steps=steps)

    def columns(self, start: int, stop: int) -> "Quantized":
        """Where the cut goes through a group, all groups get shorter and their scales are repeated."""
        group = math.gcd(self.group, start, stop)
        if group % SHORTEST_GROUP:
            raise ValueError("its quantized layers are too narrow for so many ranks. Lower --tensor-parallel.")
        sources = torch.arange(start, stop, group) // self.group
        if sources[0] == sources[-1]:  # one scale for the whole row, as FP8 often has
            sources = sources[:1]
        offsets = None if self.offsets is None else self.offsets[:, sources]
        steps, inputs = None, self.shape[1]
        if self.steps and start % STEPPED_BLOCK == stop % STEPPED_BLOCK == 0:
            steps = self.steps.map(lambda t: t[:, start * t.shape[1] // inputs : stop * t.shape[1] // inputs])
        codes, scales = self.codes[:, start:stop], self.scales[:, sources]
        return replace(self, codes=codes, scales=scales, offsets=offsets, steps=steps)

    def to(self, device: torch.device) -> "Quantized":
        """A contiguous copy."""
        tensors = {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}
        copies = {n: t.to(device, copy=True, memory_format=torch.contiguous_format) for n, t in tensors.items()}
        steps = self.steps.map(lambda each: each.clone()) if self.steps and device.type == "cpu" else None
        return replace(self, steps=steps, **copies)  # type: ignore[arg-type]

    def without_table(self) -> "Quantized":
        """The same weights, with 8 bits where there was a table."""
        if self.table is None:
            return self
        return replace(self, codes=self.codes.new_tensor(self.table)[self.codes.int() + 8], bits=8, table=None)

    def float(self) -> Tensor:
        """The weights that the codes stand for: [outputs, inputs] in float32."""
        codes = self.without_table().codes
        values = codes.float().unflatten(1, (-1, self.group)).mul_(self.scales.float()[..., None])
        if self.offsets is not None:
            values += self.offsets.float()[..., None]
        return values.flatten(1) if self.order is None else values.flatten(1)[:, self.order.argsort()]


def join(parts: Sequence[Quantized]) -> Quantized:
    """One matrix with the outputs of each part in turn, in the narrowest form that holds them all."""
    if len({part.table for part in parts}) > 1:
        parts = [part.without_table() for part in parts]
    first = parts[0]
    if len({part.codes.dtype for part in parts}) > 1:
        raise ValueError("layers that read the same inputs mix integer and FP8 weights")
    if not all(_same(part.order, first.order) for part in parts):
        raise ValueError("layers that read the same inputs were quantized in different orders")
    group = math.gcd(*(part.group for part in parts))

    def regrouped(values: list[Tensor]) -> Tensor:
        return torch.cat([each.repeat_interleave(first.shape[1] // group // each.shape[1], dim=1) for each in values])

    offsets = None
    if any(part.offsets is not None for part in parts):
        offsets = regrouped([torch.zeros_like(part.scales) if part.offsets is None else part.offsets for part in parts])
    codes, scales = torch.cat([part.codes for part in parts]), regrouped([part.scales for part in parts])
    bits, width = max(part.bits for part in parts), max(part.width or part.bits for part in parts)
    return Quantized(codes, bits, scales, offsets, first.order, first.table, width % bits, _joined_steps(parts))


def _joined_steps(parts: Sequence[Quantized]) -> Steps | None:
    """Only those of one format can be joined."""
    steps = [part.steps for part in parts if part.steps]
    formats = {(part.width, part.steps.bits, part.steps.counts.shape[1:]) for part in parts if part.steps}
    if len(steps) < len(parts) or len(formats) > 1:
        return None
    return Steps(steps[0].bits, torch.cat([each.counts for each in steps]), torch.cat([each.units for each in steps]))


def _same(order: Tensor | None, other: Tensor | None) -> bool:
    return order is other if order is None or other is None else torch.equal(order, other)


def quantize(weight: Tensor, bits: int) -> Quantized:
    """Round weight[outputs, inputs], whose inputs are a multiple of GROUP, to the nearest codes."""
    parts = [_quantize_groups(part.float().unflatten(1, (-1, GROUP)), bits) for part in weight.split(512)]
    codes, scales = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
    return Quantized(codes.flatten(1), bits, scales.squeeze(2))


def _quantize_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    lowest = -(1 << bits - 1)
    # There is one more negative code than positive ones, so the sign of the scale gives it to the largest weight.
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = torch.where(-low > high, low, high) / lowest
    scales = (_best_fit(groups, scales) if bits == 4 else scales).half()
    codes = (groups / scales).nan_to_num_(0).round_().clamp_(lowest, -lowest - 1)
    return codes.to(torch.int8), scales


def _best_fit(groups: Tensor, scales: Tensor) -> Tensor:
    """With only 16 codes, it pays to try a coarser and a finer scale too, and to fit each by least squares."""
    levels = (groups / scales).nan_to_num_(0)
    best, most = torch.ones_like(scales), torch.zeros_like(scales)
    for stretch in (0.925, 1.0, 1.075):
        codes = (levels * stretch).round_().clamp_(-8, 7)
        overlap = (codes * levels).sum(2, keepdim=True)
        fit = overlap / codes.square_().sum(2, keepdim=True).clamp_(min=1)
        explained = fit * overlap  # the rest of the levels' squares is the error
        best, most = torch.where(explained > most, fit, best), torch.maximum(explained, most)
    return scales * best
