"""The fused decoder on a torch device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.description import Attention, Decoder, Half, Linear, Mlp, Norm, Rope
from tokenport_server.decoder.low_rank import Runs, add_terms, runs_of
from tokenport_server.decoder.reader import Adapter, Reader
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.packed import Packed
from tokenport_server.kernels.quantized import Quantized
from tokenport_server.kernels.select import Kernels
from tokenport_server.weights.lora import LowRank


def _held(weight: Tensor | Quantized) -> Tensor | Packed:
    return Packed.of(weight) if isinstance(weight, Quantized) else weight.contiguous()


class _Product:
    """A linear layer, with its adapters' terms."""

    def __init__(self, linear: Linear, reader: Reader, kernels: Kernels) -> None:
        self.linear, matrix = linear, reader.matrix(linear)
        self.weight = _held(matrix.weight)
        self.bias = matrix.bias
        self._kernels = kernels
        self.terms: dict[int, LowRank] = {}  # by their adapter's slot

    def __call__(self, x: Tensor, runs: Runs) -> Tensor:
        return add_terms(self._kernels.linear(x, self.weight, self.bias), x, self.terms, runs)

    def after_norm(
        self, delta: Tensor, residual: Tensor, norm: Tensor, epsilon: float, runs: Runs
    ) -> tuple[Tensor, Tensor]:
        """The product of the norm of `residual + delta`, and that sum."""
        if not runs:  # an adapter needs the norm itself, which the joined kernels never write
            return self._kernels.add_norm_linear(delta, residual, norm, epsilon, self.weight, self.bias)
        normed, residual = self._kernels.add_norm(delta, residual, norm, epsilon)
        return self(normed, runs), residual


@dataclass(frozen=True)
class _Cache:
    keys: Tensor  # [blocks, BLOCK_SIZE, kv_heads, head_dim]
    values: Tensor


class _Layer:
    """Each half takes the last half's output, not yet added to the residual, and returns its own in the same way."""

    def __init__(self, halves: tuple[Half, ...], reader: Reader, kernels: Kernels) -> None:
        match halves:
            case Half(Norm(), Attention(rope=Rope()) as attention) as first, Half(Norm(), Mlp() as mlp) as second:
                norms = first.norm, second.norm, attention.query_norm, attention.key_norm
            case _:
                raise NotImplementedError("its layers are not shaped like Llama's")
        weights = (norm and reader.vector(norm.weight).to(reader.dtype) for norm in norms)
        self._attention_norm, self._mlp_norm, self._query_norm, self._key_norm = weights
        self._products = [
            _Product(each, reader, kernels) for each in (attention.qkv, attention.out, mlp.gate_up, mlp.down)
        ]
        self._qkv, self._out, self._gate_up, self._down = self._products
        self._window = attention.window
        self._epsilon = first.norm.epsilon
        self._kernels = kernels

    def set_adapter(self, slot: int, terms: Adapter, device: torch.device) -> None:
        for product in self._products:
            product.terms.pop(slot, None)
            if term := terms.get(product.linear):
                product.terms[slot] = LowRank(term.a.to(device), term.b.to(device))

    def attention(
        self, delta: Tensor, residual: Tensor, rotations: Tensor, cache: _Cache, batch: DeviceBatch, runs: Runs
    ) -> tuple[Tensor, Tensor]:
        qkv, residual = self._qkv.after_norm(delta, residual, self._attention_norm, self._epsilon, runs)
        queries = self._kernels.rope_store(
            qkv, rotations, self._query_norm, self._key_norm, self._epsilon, cache.keys, cache.values, batch
        )
        mixed = self._kernels.attend(queries, cache.keys, cache.values, batch, queries.shape[2] ** -0.5, self._window)
        return self._out(mixed.flatten(1), runs), residual

    def mlp(self, delta: Tensor, residual: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
        if not runs:
            weights = (self._gate_up.weight, self._gate_up.bias, self._down.weight, self._down.bias)
            return self._kernels.add_norm_mlp(delta, residual, self._mlp_norm, self._epsilon, *weights)
        product, residual = self._gate_up.after_norm(delta, residual, self._mlp_norm, self._epsilon, runs)
        return self._down(self._kernels.activate(product), runs), residual


class DeviceDecoder:
    """A `PagedModel` that runs where its weights are.

    With `reduce`, the weights are one shard: it sums each half-layer's output over the shards, in place.
    """

    def __init__(
        self, decoder: Decoder, reader: Reader, kernels: Kernels, reduce: Callable[[Tensor], None] | None = None
    ) -> None:
        self._reduce = reduce or (lambda _: None)
        self.kernels = kernels
        self.vocab, self.device, self._dtype = decoder.vocab, reader.device, reader.dtype
        self._layers = [_Layer(halves, reader, kernels) for halves in decoder.layers if halves]
        self._attention = next(filter(None, decoder.layers))[0].operation
        self._final_norm = reader.vector(decoder.final_norm.weight).to(reader.dtype)
        self._epsilon = decoder.final_norm.epsilon
        self._head = _Product(decoder.head, reader, kernels)
        tied = decoder.embedding == decoder.head
        self._embedding = self._head.weight if tied else _held(reader.matrix(decoder.embedding).weight)
        self._rope_frequencies = torch.tensor(self._attention.rope.frequencies, device=self.device)
        self._rope_scale = self._attention.rope.scale
        self._rotations = torch.empty(0)
        self._caches: list[_Cache] = []

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * len(self._layers) * self._attention.kv_heads * self._attention.head_dim * self._dtype.itemsize

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        """Put an adapter in a slot, from 1, in place of what it held. An empty one frees the slot."""
        for layer in self._layers:
            layer.set_adapter(slot, adapter, self.device)

    @torch.inference_mode(False)  # so that a step may write to the cache in any mode
    def allocate(self, capacity: Capacity) -> None:
        self._caches = []  # the old and the new may not fit together
        angles = torch.arange(capacity.context_length, device=self.device)[:, None] * self._rope_frequencies
        self._rotations = torch.cat([angles.cos(), angles.sin()], dim=1) * self._rope_scale
        size = (capacity.blocks, BLOCK_SIZE, self._attention.kv_heads, self._attention.head_dim)
        empty = partial(torch.empty, size, dtype=self._dtype, device=self.device)
        self._caches = [_Cache(empty(), empty()) for _ in self._layers]

    def forward(self, batch: PackedBatch) -> Tensor:
        return self.run(DeviceBatch.of(batch, self.device)).float()

    @torch.no_grad()
    def run(self, batch: DeviceBatch) -> Tensor:
        """A step's work on the device: its logits, in the weights' dtype."""
        delta = self._embed(batch.tokens)
        residual = torch.zeros_like(delta)
        runs = runs_of(batch.host)
        for layer, cache in zip(self._layers, self._caches, strict=True):
            delta, residual = layer.attention(delta, residual, self._rotations, cache, batch, runs)
            self._reduce(delta)
            delta, residual = layer.mlp(delta, residual, runs)
            self._reduce(delta)
        if not len(batch.logit_rows):
            return delta.new_empty(0, self.vocab)
        if len(batch.logit_rows) < len(delta):
            delta, residual = delta[batch.logit_rows], residual[batch.logit_rows]
        return self._head.after_norm(delta, residual, self._final_norm, self._epsilon, [])[0]

    def _embed(self, tokens: Tensor) -> Tensor:
        if isinstance(self._embedding, Packed):
            return self._embedding[tokens].unpack().float().to(self._dtype)
        return functional.embedding(tokens, self._embedding)
