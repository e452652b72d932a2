"""The weights that a description names, read from a source one matrix at a time: sliced, joined and rounded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenport_server.decoder.description import Convolution, Decoder, Linear, Part, Span, Vector, find
from tokenport_server.errors import StartupError
from tokenport_server.kernels.quantized import Quantized, join
from tokenport_server.weights.lora import LowRank
from tokenport_server.weights.quantized.quantization import Quantization
from tokenport_server.weights.quantized.table import round_head
from tokenport_server.weights.source import ALL, Source, split_experts

Adapter = Mapping[Linear, LowRank]  # a LoRA's terms, for the linears of one description
Orders = dict[str, Tensor | None]  # by module: the order of the inputs that it was quantized in, where that matters


@dataclass(frozen=True)
class Matrix:
    weight: Tensor | Quantized  # [outputs, inputs]
    bias: Tensor | None


class Reader:
    """What it returns is on `device`, contiguous, and the caller's own. A form keeps no reader."""

    def __init__(
        self, source: Source, device: torch.device, dtype: torch.dtype, quantization: Quantization | None = None
    ) -> None:
        self.device, self.dtype = device, dtype
        self.orders: Orders = {}
        self._source, self._quantization = split_experts(source), quantization

    def vector(self, vector: Vector) -> Tensor:
        """In float32."""
        saved = _finite(vector.name, self._source[vector.name].widen(ALL)).flatten()
        _check_shape(vector.name, saved.shape, (vector.saved_size,))
        return (saved[_index(vector.span, {})].to(self.device, torch.float32) + vector.offset) * vector.scale

    def taps(self, convolution: Convolution) -> Tensor:
        """Its weights in float32, as [width, channels]."""
        return torch.cat([self.vector(each) for each in convolution.weights]).view(-1, convolution.width).T.contiguous()

    def matrix(self, linear: Linear, expert: int = 0) -> Matrix:
        """Floats are in `dtype`, except a router's, which are as precise as they were saved."""
        parts = self.parts(linear, expert)
        codes = [part.weight for part in parts if isinstance(part.weight, Quantized)]
        if len(parts) == 1:
            return parts[0]
        floats = (part.weight.float() if isinstance(part.weight, Quantized) else part.weight for part in parts)
        weight = join(codes) if len(codes) == len(parts) else torch.cat([each.to(self.dtype) for each in floats])
        biases = [part.bias for part in parts if part.bias is not None]
        return Matrix(weight, torch.cat(biases) if biases else None)

    def parts(self, linear: Linear, expert: int = 0) -> list[Matrix]:
        """One for each of the linear's parts, which may be quantized in different ways."""
        return [self._part(linear, part, expert) for part in linear.parts]

    def _part(self, linear: Linear, part: Part, expert: int) -> Matrix:
        module = part.module.format(expert)
        _check_shape(f"{module}.weight", self._source[f"{module}.weight"].shape, part.saved_shape)
        weight = self._columns(self._rows(f"{module}.weight", part.rows, expert), linear.columns)
        if isinstance(weight, Quantized) and linear.role == "router":
            weight = weight.float()
        if isinstance(weight, Quantized):
            _finite(module, weight.scales)
            weight = weight.to(self.device)
        else:
            dtype = torch.float32 if linear.role == "router" and weight.dtype != self.dtype else self.dtype
            weight = weight.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)
            weight = self._rounded(_finite(module, weight), linear) or weight
        bias = self._rows(f"{module}.bias", part.rows, expert) if part.bias else None
        assert not isinstance(bias, Quantized)
        return Matrix(weight, None if bias is None else _finite(module, bias.to(self.device, self.dtype, copy=True)))

    def _rounded(self, weight: Tensor, linear: Linear) -> Quantized | None:
        if not (self._quantization and self._quantization.round) or linear.role in ("router", "table"):
            return None
        return round_head(weight, self._quantization) if linear.role == "head" else self._quantization.round(weight)

    def _rows(self, name: str, span: Span, expert: int) -> Tensor | Quantized:
        span = span.of_expert(expert)
        if span.order_of and span.order_of not in self.orders:
            self.orders[span.order_of] = getattr(self._source[f"{span.order_of}.weight"].read(slice(1)), "order", None)
        rows = _index(span, self.orders)
        if isinstance(rows, slice):
            return self._source[name].read(rows)
        whole = self._source[name].read(ALL)
        return whole[rows.to((whole if isinstance(whole, Tensor) else whole.codes).device)]

    def _columns(self, weight: Tensor | Quantized, span: Span) -> Tensor | Quantized:
        if span.size == weight.shape[1]:
            return weight
        if isinstance(weight, Tensor):
            return weight[:, span.start : span.stop]
        if weight.order is None or span.order_of:  # the units before it are then taken in that order
            return replace(weight, order=None).columns(span.start, span.stop)
        return weight.float()[:, span.start : span.stop]  # heads are fixed, and cut through all of its groups


def _index(span: Span, orders: Orders) -> slice | Tensor:
    order = orders.get(span.order_of)
    if order is None and span.run == span.stride:
        return slice(span.offset + span.start, span.offset + span.stop)
    picked = torch.arange(span.start, span.stop) if order is None else order[span.start : span.stop].long()
    return span.offset + picked // span.run * span.stride + picked % span.run


def _check_shape(name: str, saved: tuple[int, ...], described: tuple[int, ...]) -> None:
    if tuple(saved) != described:
        raise StartupError(
            f"The checkpoint lacks weights that its config describes: {name} has the shape {list(saved)}, and should "
            f"have {list(described)}. Check that the config.json is this model's."
        )


def _finite(name: str, values: Tensor) -> Tensor:
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise StartupError(
            f"{name} holds weights that are NaN or infinite as {str(values.dtype).removeprefix('torch.')}. "
            "The checkpoint is damaged, or its training diverged."
        )
    return values


def tensor_names(decoder: Decoder) -> set[str]:
    """Of all that the description reads."""
    names = {vector.name for vector in find(Vector, decoder)}
    for linear in find(Linear, decoder):
        for part in linear.parts:
            ends = ("weight", "bias") if part.bias else ("weight",)
            names |= {f"{part.module.format(expert)}.{end}" for expert in range(linear.experts or 1) for end in ends}
    return names


def join_terms(decoder: Decoder, terms: Mapping[str, LowRank], orders: Orders) -> Adapter:
    """Slice and join a LoRA's terms, which are by module, as the weights are. Raises ValueError if one has no place."""
    linears = [linear for linear in find(Linear, decoder) if linear.role in ("layer", "router") and not linear.experts]
    if unused := terms.keys() - {part.module for linear in linears for part in linear.parts}:
        raise ValueError(f"the fused decoder has no place for its term on {min(unused)}")
    return {linear: _joined(linear, terms, orders) for linear in linears if any(_modules(linear, terms))}


def _modules(linear: Linear, terms: Mapping[str, LowRank]) -> Iterable[str]:
    return dict.fromkeys(part.module for part in linear.parts if part.module in terms)


def _joined(linear: Linear, terms: Mapping[str, LowRank], orders: Orders) -> LowRank:
    """The modules' ranks add up, and each one's `b` reaches only its own outputs."""
    a, b = [], []
    for module in _modules(linear, terms):
        term = terms[module]
        a.append(term.a[:, _index(linear.columns, orders)])
        rows = [
            term.b[_index(part.rows, orders)]
            if part.module == module
            else term.b.new_zeros(part.rows.size, len(term.a))
            for part in linear.parts
        ]
        b.append(torch.cat(rows))
    return LowRank(torch.cat(a), torch.cat(b, dim=1))
