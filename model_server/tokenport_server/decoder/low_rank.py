"""Adding each row's own low-rank term to a product, with torch."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn

from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.kernels.reference import with_term
from tokenport_server.weights.lora import LowRank

Runs = list[tuple[slice, int]]  # neighbouring rows that share an adapter, and its slot


def runs_of(batch: PackedBatch) -> Runs:
    runs, first = [], 0
    for slot, sequences in groupby([] if batch.adapters is None else batch.adapters.tolist()):
        end = first + len(list(sequences))
        if slot:
            runs.append((slice(int(batch.row_starts[first]), int(batch.row_starts[end])), slot))
        first = end
    return runs


def add_terms(product: Tensor, x: Tensor, terms: Mapping[int, LowRank], runs: Runs) -> Tensor:
    """In place. `product` is [rows, outputs], `x` is [rows, inputs], and `terms` are by slot."""
    for rows, slot in runs:
        if term := terms.get(slot):
            product[rows] = with_term(product[rows], x[rows].to(term.a.dtype) @ term.a.T @ term.b.T)
    return product


class LayerHooks:
    """Adapters on any transformers model, whatever its linear layers are made of. Between steps it is untouched."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._terms: dict[nn.Module, dict[int, LowRank]] = {}

    def set_adapter(self, slot: int, terms: Mapping[str, LowRank]) -> None:
        """`terms` are by the name of their layer. Without any, the slot is freed."""
        for held in self._terms.values():
            held.pop(slot, None)
        for name, term in terms.items():
            layer = self._model.get_submodule(name)
            device = next((tensor.device for tensor in (*layer.parameters(), *layer.buffers())), term.a.device)
            device = term.a.device if device.type == "meta" else device  # an offloaded layer
            self._terms.setdefault(layer, {})[slot] = LowRank(term.a.to(device), term.b.to(device))

    @contextmanager
    def applied(self, runs: Runs) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, terms in self._terms.items() if runs else ():
                hooks.enter_context(layer.register_forward_hook(partial(_after_layer, terms, runs)))
            yield


def _after_layer(
    terms: Mapping[int, LowRank], runs: Runs, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    if not terms:
        return output
    device = next(iter(terms.values())).a.device  # with a device map, the tensors may be on others
    product, x = (torch.flatten(rows, 0, -2).to(device) for rows in (output, inputs[0]))
    return add_terms(product, x, terms, runs).view_as(output).to(output.device)
