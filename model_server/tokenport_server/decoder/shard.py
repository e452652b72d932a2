"""One rank's part of a decoder: some of its attention heads, and some of its MLP's units.

Each half of a layer then gives a partial output, and the sum over all ranks is the whole.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tokenport_server.decoder.weights import (
    AdapterWeights,
    DecoderShape,
    DecoderWeights,
    LayerWeights,
    Linear,
    LowRank,
)
from tokenport_server.errors import StartupError
from tokenport_server.kernels.quantized import SHORTEST_GROUP, Quantized

_NO_HEAD = 32  # outputs of the empty head that lets the other ranks run the same steps as the first


@dataclass(frozen=True)
class Share:
    heads: range
    kv_heads: range
    units: range


def divide(config: Any, ranks: int) -> list[Share]:
    """As evenly as can be; the first rank has the most KV heads. With more ranks than those, several hold each."""
    heads, kv_heads, units = config.num_attention_heads, config.num_key_value_heads, config.intermediate_size
    # Cut between groups of quantized weights wherever there are enough.
    run = next((run for run in (128, 64, 32, 16) if units % run == 0 and units // run >= ranks), 1)
    if ranks > (most := min(heads, units)):
        raise StartupError(f"--tensor-parallel is {ranks}, but this model's heads allow at most {most}.")
    group = heads // kv_heads
    if ranks <= kv_heads:
        attention = [(_scaled(held, group), held) for held in _split(range(kv_heads), ranks)]
    else:
        attention = [
            (queries, range(head, head + 1))
            for head, holders in enumerate(_split(range(ranks), kv_heads))
            for queries in _split(range(head * group, (head + 1) * group), len(holders))
        ]
    return [
        Share(*pair, _scaled(runs, run))
        for pair, runs in zip(attention, _split(range(units // run), ranks), strict=True)
    ]


def _split(whole: range, parts: int) -> list[range]:
    return [whole[start:end] for start, end in pairwise(-(-len(whole) * part // parts) for part in range(parts + 1))]


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


class Shard:
    """Slices a layer at a time, and copies only the slices to the device."""

    def __init__(
        self, shape: DecoderShape, share: Share, first: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._shape, self._share, self._first, self._device, self._dtype = shape, share, first, device, dtype
        queries, keys = _scaled(share.heads, shape.head_dim), torch.tensor(_scaled(share.kv_heads, shape.head_dim))
        self._attended = torch.tensor(queries)
        first_key, first_value = shape.heads * shape.head_dim, (shape.heads + shape.kv_heads) * shape.head_dim
        self._qkv = torch.cat([self._attended, first_key + keys, first_value + keys])
        self._units: list[Tensor] = []  # by layer, as they are read

    def weights(self, whole: DecoderWeights) -> DecoderWeights:
        shape, share, self._units = whole.shape, self._share, []
        embedding = self._held(whole.embedding)
        head = whole.head if self._first else torch.zeros(_NO_HEAD, shape.hidden)
        return replace(
            whole,
            shape=replace(
                shape,
                heads=len(share.heads),
                kv_heads=len(share.kv_heads),
                intermediate=len(share.units),
                vocab=head.shape[0],
            ),
            embedding=embedding,
            layers=self._layers(whole.layers),
            final_norm=self._held(whole.final_norm),
            head=embedding if head is whole.embedding else self._held(head),
        )

    def adapter(self, whole: AdapterWeights) -> AdapterWeights:
        """This rank's part of an adapter, once all layers are read."""

        def part(name: str, term: LowRank, units: Tensor) -> LowRank:
            if name in ("out", "down"):
                return LowRank(term.a[:, self._attended if name == "out" else units], term.b)
            return LowRank(term.a, term.b[self._qkv if name == "qkv" else self._gate_up(units)])

        layers = zip(whole, self._units, strict=False)  # an empty adapter has no layers
        return [{name: part(name, term, units) for name, term in terms.items()} for terms, units in layers]

    def _layers(self, layers: Iterator[LayerWeights]) -> Iterator[LayerWeights]:
        for layer in layers:
            # With act-order, take the units that this rank's columns stand for: its groups then stay whole.
            order, units = getattr(layer.down.weight, "order", None), torch.tensor(self._share.units)
            self._units.append(units if order is None else order[units].long())
            out = layer.out.weight
            if isinstance(out, Quantized) and out.order is not None:  # but heads are fixed, and cut through all groups
                out = out.float()
            yield LayerWeights(
                attention_norm=self._held(layer.attention_norm),
                qkv=self._outputs(layer.qkv, self._qkv),
                query_norm=self._held(layer.query_norm),
                key_norm=self._held(layer.key_norm),
                out=self._inputs(out, layer.out.bias, _scaled(self._share.heads, self._shape.head_dim)),
                mlp_norm=self._held(layer.mlp_norm),
                gate_up=self._outputs(layer.gate_up, self._gate_up(self._units[-1])),
                down=self._inputs(layer.down.weight, layer.down.bias, self._share.units),
            )

    def _gate_up(self, units: Tensor) -> Tensor:
        return torch.cat([units, self._shape.intermediate + units])

    def _outputs(self, linear: Linear, rows: Tensor) -> Linear:
        return Linear(self._held(linear.weight[rows]), None if linear.bias is None else self._held(linear.bias[rows]))

    def _inputs(self, weight: Tensor | Quantized, bias: Tensor | None, columns: range) -> Linear:
        part = _columns(weight, columns) if isinstance(weight, Quantized) else weight[:, columns.start : columns.stop]
        return Linear(self._held(part), self._held(bias) if self._first else None)  # the sum needs the bias once

    def _held(self, weight: Any) -> Any:
        if isinstance(weight, Quantized):
            parts = {name: part.to(self._device) for name, part in vars(weight).items() if isinstance(part, Tensor)}
            return replace(weight, **parts)  # type: ignore[arg-type]
        return None if weight is None else weight.to(self._device, self._dtype).contiguous()


def _columns(weight: Quantized, columns: range) -> Quantized:
    """Where the cut goes through a group, all groups get shorter and their scales are repeated."""
    group = math.gcd(weight.group, columns.start, columns.stop)
    if group % SHORTEST_GROUP:
        raise StartupError("This model's quantized layers are too narrow for so many ranks. Lower --tensor-parallel.")
    sources = torch.tensor(columns[::group]) // weight.group
    if sources[0] == sources[-1]:  # one scale for the whole row, as FP8 often has
        sources = sources[:1]
    offsets = None if weight.offsets is None else weight.offsets[:, sources]
    codes = weight.codes[:, columns.start : columns.stop].contiguous()
    return Quantized(codes, weight.bits, weight.scales[:, sources], offsets)
