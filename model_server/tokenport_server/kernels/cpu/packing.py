"""Pack a matrix into an arena, in the fastest layout that takes it, and read a table's rows back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.kernels.cpu import code_kernels, compiler, floats, words
from tokenport_server.kernels.cpu.codes import SPAN, Codes
from tokenport_server.kernels.cpu.floats import FORMATS, Floats
from tokenport_server.kernels.cpu.layout import Layout, in_strips
from tokenport_server.kernels.cpu.memory import Arena, Bytes
from tokenport_server.kernels.cpu.strips import STRIP
from tokenport_server.kernels.cpu.words import Words
from tokenport_server.kernels.quantized import Quantized

_COMPILERS: dict[type, Any] = {
    Floats: floats.compile_kernels,
    Words: words.compile_kernels,
    Codes: code_kernels.compile_kernels,
}


@dataclass
class Packed:
    """Outputs `first` up to `first + outputs` of a matrix. `strips`, `bias` and `order` are offsets in the arena."""

    layout: Layout
    first: int
    inputs: int
    strips: int
    strip_bytes: int
    outputs: int = 0
    count: int = 0  # of strips
    bias: int = 0
    order: int = 0
    order_size: int = 0


def kernels_of(layout: Layout) -> tuple[Any, Any]:
    """Compiled, with the parameters of ROUND_ROW and of MULTIPLY."""
    return _COMPILERS[type(layout)](layout)


def pack(
    arena: Arena,
    pieces: Iterable[tuple[Tensor | Quantized, Tensor | None]],
    *,
    gated: bool = False,
    exact: bool = False,
    head: bool = False,
) -> list[Packed]:
    """From the weights and the bias of some outputs at a time. Neighbours that are held alike become one.

    With `exact`, floats stay floats, and the activations that meet codes keep 16 bits and not 8. They also do for a
    `head` of 8-bit codes, where their rounding would otherwise be the largest error in a model's logits.
    """
    runs: list[tuple[Packed, NDArray[np.int32] | None, list[NDArray[np.float32]]]] = []
    first = 0
    for weight, bias in pieces:
        layout, order = _layout_of(weight, exact, head), _order_of(weight)
        strips = layout.pack(weight, gated)
        last, its_order, biases = runs[-1] if runs else (None, None, [])
        alike = last and (last.layout, last.outputs % STRIP, bool(biases)) == (layout, 0, bias is not None)
        joins = bool(alike and np.array_equal(order, its_order))  # type: ignore[arg-type]
        offset = arena.add(strips, aligned=not joins)
        if not joins:
            runs.append((Packed(layout, first, weight.shape[1], offset, strips.nbytes // len(strips)), order, []))
        packed, _, biases = runs[-1]
        packed.outputs, packed.count = packed.outputs + weight.shape[0], packed.count + len(strips)
        biases += [] if bias is None else [in_strips(bias.float().numpy(), gated)]
        first += weight.shape[0]
    for packed, order, biases in runs:
        packed.bias = arena.add(np.concatenate(biases)) if biases else 0
        packed.order, packed.order_size = (0, 0) if order is None else (arena.add(order), len(order))
    return [packed for packed, _, _ in runs]


def look_up(arena: Bytes, table: list[Packed], rows: NDArray[np.int32]) -> NDArray[np.float32]:
    """Rows as they were packed, so that a tied embedding is not held apart from the head."""
    values = np.empty((len(rows), table[0].inputs), np.float32)
    for packed in table:
        own = (rows >= packed.first) & (rows < packed.first + packed.outputs) if len(table) > 1 else slice(None)
        if len(outputs := rows[own] - packed.first):
            strips = arena[packed.strips :][: packed.count * packed.strip_bytes].reshape(packed.count, -1)
            found = packed.layout.unpack(strips, outputs)[:, : packed.inputs]
            order = arena[packed.order :][: 4 * packed.inputs].view(np.int32) if packed.order else None
            values[own] = found if order is None else found[:, order.argsort()]
    return values


def _layout_of(weight: Tensor | Quantized, exact: bool, head: bool) -> Layout:
    if isinstance(weight, Quantized):
        return Codes.of(weight, 2 if exact or (head and (weight.width or weight.bits) == 8) else 1)
    if compiler.PAIR_PRODUCT and not exact and weight.dtype.itemsize == 2 and weight.shape[1] % words.GROUP == 0:
        return Words()
    return Floats(FORMATS[weight.dtype])


def _order_of(weight: Tensor | Quantized) -> NDArray[np.int32] | None:
    """A last span that is short is filled with zeros."""
    if not isinstance(weight, Quantized) or (weight.order is None and weight.shape[1] % SPAN == 0):
        return None
    order = np.arange(weight.shape[1]) if weight.order is None else weight.order.numpy()
    return np.pad(order.astype(np.int32), (0, -len(order) % SPAN), constant_values=-1)
