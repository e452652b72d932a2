"""One rank's part of a decoder: some of each layer's heads or channels, and some of each MLP's and expert's units.

Each half of a layer then gives a partial output, and the sum over all ranks is the whole.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import TypeVar

from msgspec.structs import replace

from tokenport_server.decoder.description import (
    Attention,
    Axis,
    Decoder,
    DeltaNet,
    Experts,
    Half,
    Linear,
    Mixer,
    Mlp,
    ShortConv,
    Span,
    rewrite,
)
from tokenport_server.errors import StartupError

_NO_HEAD = 32  # outputs of the head that lets the other ranks run the same steps as the first
T = TypeVar("T")


def shard(decoder: Decoder, rank: int, ranks: int) -> Decoder:
    """As evenly as can be. The first rank has the most KV heads, and the head."""
    decoder = rewrite(Attention, lambda attention: _attention(attention, rank, ranks), decoder)
    decoder = rewrite(DeltaNet, lambda delta_net: _delta_net(delta_net, rank, ranks), decoder)
    decoder = rewrite(ShortConv, lambda short_conv: _short_conv(short_conv, rank, ranks), decoder)
    decoder = rewrite(Mlp, lambda mlp: _mlp(mlp, rank, ranks), decoder)
    decoder = rewrite(Half, lambda h: replace(h, partial=isinstance(h.operation, Mixer | Mlp | Experts)), decoder)
    return replace(decoder, head=decoder.head.rows(0, _NO_HEAD)) if rank else decoder


def _attention(whole: Attention, rank: int, ranks: int) -> Attention:
    """With more ranks than KV heads, several hold each."""
    _check_count(ranks, whole.heads, "heads")
    group = whole.heads // whole.kv_heads
    if ranks <= whole.kv_heads:
        kv_heads, holders = _split(range(whole.kv_heads), ranks)[rank], 1
        heads = range(kv_heads.start * group, kv_heads.stop * group)
    else:
        head, team = next(each for each in enumerate(_split(range(ranks), whole.kv_heads)) if rank in each[1])
        kv_heads, holders = range(head, head + 1), len(team)
        heads = _split(range(head * group, (head + 1) * group), holders)[team.index(rank)]
    part = _narrowed(whole, {"heads": (heads, whole.heads), "kv_heads": (kv_heads, whole.kv_heads)})
    if part.norms_span_heads and part.key_norm:
        part = replace(part, key_norm=replace(part.key_norm, width=part.key_norm.width * holders))
    return replace(part, heads=len(heads), kv_heads=len(kv_heads), out=_summed(part.out, rank))


def _delta_net(whole: DeltaNet, rank: int, ranks: int) -> DeltaNet:
    _check_count(ranks, whole.key_heads, "delta-net heads")
    heads = _split(range(whole.key_heads), ranks)[rank]
    part = _narrowed(whole, {"heads": (heads, whole.key_heads)})
    return replace(part, key_heads=len(heads), value_heads=part.log_rates.span.size, out=_summed(part.out, rank))


def _short_conv(whole: ShortConv, rank: int, ranks: int) -> ShortConv:
    _check_count(ranks, whole.out.inputs, "convolutions")
    part = _narrowed(whole, {"units": _share_of_units(whole.out.inputs, rank, ranks)})
    return replace(part, out=_summed(part.out, rank))


def _mlp(whole: Mlp, rank: int, ranks: int) -> Mlp:
    _check_count(ranks, whole.down.inputs, "MLPs")
    part = _narrowed(whole, {"units": _share_of_units(whole.down.inputs, rank, ranks)}, whole.down.parts[0].module)
    return replace(part, down=_summed(part.down, rank))


def _share_of_units(units: int, rank: int, ranks: int) -> tuple[range, int]:
    """Cut between groups of quantized weights wherever there are enough."""
    runs = next((units // run for run in (128, 64, 32, 16) if units % run == 0 and units // run >= ranks), units)
    return _split(range(runs), ranks)[rank], runs


def _narrowed(operation: T, shares: Mapping[Axis, tuple[range, int]], order_of: str = "") -> T:
    """A share is some equal pieces of an axis, and how many there are."""

    def narrow(span: Span) -> Span:
        if span.axis is None:
            return span
        taken, count = shares[span.axis]
        piece = span.size // count
        return replace(span, start=taken.start * piece, stop=taken.stop * piece, order_of=order_of)

    return rewrite(Span, narrow, operation)


def _summed(linear: Linear, rank: int) -> Linear:
    """The sum over the ranks needs the bias once."""
    return replace(linear, parts=tuple(replace(part, bias=part.bias and not rank) for part in linear.parts))


def _split(whole: range, parts: int) -> list[range]:
    return [whole[start:end] for start, end in pairwise(-(-len(whole) * part // parts) for part in range(parts + 1))]


def _check_count(ranks: int, most: int, what: str) -> None:
    if ranks > most:
        raise StartupError(f"--tensor-parallel is {ranks}, but this model's {what} allow at most {most}.")
