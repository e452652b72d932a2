"""A description's weights as a torch device holds them, with the adapters' terms on each linear layer."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tokenport_server.decoder import description
from tokenport_server.decoder.description import Linear, Vector
from tokenport_server.decoder.reader import Adapter, Reader
from tokenport_server.kernels.device_batch import upload
from tokenport_server.kernels.operands import Convolution, Matrix, Norm, Stack, Terms, Weight
from tokenport_server.kernels.packed import Packed
from tokenport_server.kernels.quantized import Quantized, join

_LEAST_SLOTS, _LEAST_RANK = 8, 16
_STATE_ALIGNMENT = 32  # floats


class Product:
    """A linear layer. It has `terms` from the first time that an adapter has one on it."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.terms: Terms | None = None


class Weights:
    """Reads the leaves of a description, and notes the products that it has made. It lasts as long as the load."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.products: dict[Linear, Product] = {}
        self.slot_floats = 0

    def state(self, floats: int) -> slice:
        """Room for a layer's recurrent state in every slot."""
        start = self.slot_floats
        self.slot_floats += floats + -floats % _STATE_ALIGNMENT
        return slice(start, start + floats)

    def convolution(self, convolution: description.Convolution, gated: bool) -> Convolution:
        return Convolution(self._reader.taps(convolution), self.vector(convolution.bias), gated)

    def vector(self, vector: Vector | None) -> Tensor | None:
        return None if vector is None else self._reader.vector(vector)

    def norm(self, norm: description.Norm | None) -> Norm | None:
        """Weights that are used as they were saved take the model's dtype, as they do in transformers."""
        if norm is None:
            return None
        weight = self.vector(norm.weight)
        if norm.weight and weight is not None and (norm.weight.offset, norm.weight.scale) == (0, 1):
            weight = weight.to(self._reader.dtype)
        return Norm(weight, norm.epsilon, norm.width)

    def product(self, linear: Linear) -> Product:
        """An equal linear, as a tied embedding is, gives the same one."""
        if linear not in self.products:
            self.products[linear] = Product(self._matrix(linear))
        return self.products[linear]

    def stack(self, linear: Linear) -> Stack:
        matrices = [self._matrix(linear, expert) for expert in range(linear.experts)]
        biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
        bias, weights = torch.cat(biases) if biases else None, [matrix.weight for matrix in matrices]
        packed = [weight for weight in weights if isinstance(weight, Packed)]
        if len(packed) < len(weights):
            return Stack(torch.cat([as_floats(weight, self._reader.dtype) for weight in weights]), bias, len(weights))
        orders = None
        if any(weight.order is not None for weight in packed):
            natural = torch.arange(linear.inputs, device=self._reader.device)
            orders = torch.stack([natural if weight.order is None else weight.order for weight in packed]).int()
        return Stack(_joined([replace(weight, order=None) for weight in packed]), bias, len(weights), orders)

    def _matrix(self, linear: Linear, expert: int = 0) -> Matrix:
        matrix = self._reader.matrix(linear, expert)
        return Matrix(Packed.of(matrix.weight) if isinstance(matrix.weight, Quantized) else matrix.weight, matrix.bias)


def as_floats(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.float().to(dtype) if isinstance(weight, Packed) else weight


def _joined(parts: list[Packed]) -> Packed:
    """Parts of one form, as they nearly always are, are joined with no need to unpack them all."""
    if len({(part.codes.dtype, part.group, part.offsets is None, part.table) for part in parts}) > 1:
        return Packed.of(join([part.unpack() for part in parts]))
    offsets = [part.offsets for part in parts if part.offsets is not None]
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    return replace(parts[0], codes=codes, scales=scales, offsets=torch.cat(offsets) if offsets else None)


class AdapterSlots:
    """`layout` changes when a step with adapters needs other launches or other tables than before, which is rare.

    That takes a term on a new layer, a rank above any so far, or twice the slots.
    """

    def __init__(self, products: dict[Linear, Product], device: torch.device, dtype: torch.dtype) -> None:
        self._products, self._device, self._dtype = products, device, dtype
        self.count = _LEAST_SLOTS
        self.layout = 0

    def set(self, slot: int, adapter: Adapter) -> None:
        """All copies to the device come first, so that running out of memory changes nothing."""
        given = {
            self._products[linear]: (self._copied(term.a), self._copied(term.b.T)) for linear, term in adapter.items()
        }
        count = max(self.count, 1 << slot.bit_length())
        updated = {
            product: self._with_term(product.terms, slot, given.get(product), count)
            for product in self._products.values()
            if product.terms or product in given
        }
        moved = False
        for product, terms in updated.items():
            if (old := product.terms) and (len(old.places), old.most_rank) == (count, terms.most_rank):
                terms = replace(terms, places=old.places.copy_(terms.places))
            else:
                moved = True
            product.terms = terms
        self.layout += moved
        self.count = count

    def _copied(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype, copy=True, memory_format=torch.contiguous_format)

    def _with_term(self, old: Terms | None, slot: int, term: tuple[Tensor, Tensor] | None, count: int) -> Terms:
        by_slot = {other: held for other, held in old.by_slot.items() if other != slot} if old else {}
        most_rank = old.most_rank if old else _LEAST_RANK
        if term:
            by_slot[slot], most_rank = term, max(most_rank, 1 << (len(term[0]) - 1).bit_length())
        places = np.zeros((count, 3), np.int64)
        for other, (a, b) in by_slot.items():
            places[other] = a.data_ptr(), b.data_ptr(), len(a)
        return Terms(by_slot, upload(places, self._device), most_rank)
