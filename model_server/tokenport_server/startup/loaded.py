"""A model that has passed the check at load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct

from tokenport_server.decoder.contract import PagedModel
from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.reader import Orders, Reader, join_terms
from tokenport_server.fallback.own_cache import OwnCacheModel
from tokenport_server.options import RunnerName
from tokenport_server.runners.adapters import SetAdapter
from tokenport_server.weights.lora import LowRank
from tokenport_server.weights.source import renamed

if TYPE_CHECKING:
    from tokenport_server.decoder.cpu_program import Program


class Facts(Struct, frozen=True, kw_only=True):
    """What the rest of a start needs to know. A later start may take it from the cache folder."""

    runner: RunnerName
    dtype: str
    vocab_size: int
    parameters: int
    weight_bits: int
    max_positions: int | None
    linear_shapes: dict[str, tuple[int, int]]  # of the layers that a LoRA may change
    quantization: str  # empty if there is none
    adapter_applied: bool
    description: Decoder | None = None  # of a fused decoder in one process
    shaped_by_context: bool = False  # which chooses a longrope's table


@dataclass(frozen=True)
class Loaded:
    model: PagedModel | OwnCacheModel
    set_adapter: SetAdapter
    facts: Facts
    packed: "tuple[Program, Orders] | None" = None  # of a CPU's fused decoder that a later start would make again


def make_decoder(
    decoder: Decoder,
    reader: Reader,
    threads: int,
    reduce: Callable[[torch.Tensor], None] | None = None,
    repeatable: bool = False,
) -> tuple[PagedModel, SetAdapter]:
    form = make_form(decoder, reader, threads, reduce, repeatable)
    return form, adapter_setter(form, decoder, reader.orders)


def adapter_setter(form: Any, decoder: Decoder, orders: Orders) -> SetAdapter:
    def set_adapter(slot: int, terms: Mapping[str, LowRank]) -> None:
        form.set_adapter(slot, join_terms(decoder, renamed(terms), orders))

    return set_adapter


def make_form(
    decoder: Decoder, reader: Reader, threads: int, reduce: Callable[[torch.Tensor], None] | None, repeatable: bool
) -> Any:
    """The one for the reader's device. Each is imported late, since each brings a compiler of its own."""
    if reader.device.type == "cpu":
        from tokenport_server.decoder.cpu import CpuDecoder

        return CpuDecoder(decoder, reader, threads, reduce)
    from tokenport_server.decoder.device import DeviceDecoder
    from tokenport_server.kernels.select import select_kernels
    from tokenport_server.runners.graphs import with_graphs

    return with_graphs(DeviceDecoder(decoder, reader, select_kernels(reader.device, repeatable), reduce))
