"""The fused decoder on a torch device."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenport_server.decoder.contract import CacheLayout, Capacity
from tokenport_server.decoder.description import Attention, Decoder, LayerInputs, Rope, find
from tokenport_server.decoder.device_cache import CachedLayer, DeviceCache
from tokenport_server.decoder.device_operations import DeviceHalf, Reduce, Step
from tokenport_server.decoder.device_weights import AdapterSlots, Weights, as_floats
from tokenport_server.decoder.reader import Adapter, Reader
from tokenport_server.engine.blocks import Kind
from tokenport_server.kernels.batch import ImageRows, PackedBatch
from tokenport_server.kernels.device_batch import DeviceBatch, upload
from tokenport_server.kernels.operands import Stream, Weight
from tokenport_server.kernels.select import Kernels


class DeviceDecoder:
    """A `PagedModel` that runs on its reader's device. With `reduce`, the description is one rank's part."""

    def __init__(self, decoder: Decoder, reader: Reader, kernels: Kernels, reduce: Reduce | None = None) -> None:
        self.kernels, self.device, self.vocab = kernels, reader.device, decoder.vocab
        self._decoder, self._dtype, self._reduce = decoder, reader.dtype, reduce
        weights = Weights(reader)
        # The head comes first, while there is the most room to round it in.
        self._head, self._final_norm = weights.product(decoder.head), weights.norm(decoder.final_norm)
        self._embedding = weights.product(decoder.embedding).matrix.weight
        self._layer_inputs = _LayerInputs(decoder.layer_inputs, weights) if decoder.layer_inputs else None
        self._layers = [[DeviceHalf(half, weights) for half in layer] for layer in decoder.layers]
        self._adapters = AdapterSlots(weights.products, self.device, self._dtype)
        storing = (each for each in find(Attention, decoder) if not each.borrows)
        cached = {each.cache: CachedLayer(each.window, each.kv_heads, each.head_dim, self._dtype) for each in storing}
        self._cache = DeviceCache(cached, self.device, weights.slot_floats)
        self._rotations: dict[Rope, Tensor] = {}

    def cache_layout(self, eight_bit: bool = False) -> CacheLayout:
        return self._cache.layout(eight_bit)

    def cache_tensors(self, kind: Kind) -> list[Tensor]:
        return self._cache.tensors(kind)

    @property
    def adapter_layout(self) -> int:
        """0 until there is an adapter. When it changes, graphs of steps with adapters must be captured anew."""
        return self._adapters.layout

    @torch.inference_mode(False)
    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        """Put an adapter in a slot, from 1, in place of what it held. An empty one frees the slot."""
        self._adapters.set(slot, adapter)

    @torch.inference_mode(False)
    def allocate(self, capacity: Capacity) -> None:
        self._rotations = {}
        self._cache.allocate(capacity)
        positions = torch.arange(capacity.context_length, device=self.device)[:, None]
        for rope in set(find(Rope, self._decoder)):
            angles = positions * torch.tensor(rope.frequencies).to(self.device)
            self._rotations[rope] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale

    def forward(self, batch: PackedBatch) -> Tensor:
        return self.run(DeviceBatch.of(batch, self.device)).float()

    @torch.no_grad()
    def run(self, batch: DeviceBatch) -> Tensor:
        """A step's work on the device: its logits, which may be in the weights' dtype."""
        by_adapter = None if batch.host.adapters is None else self.kernels.group(batch.adapters, self._adapters.count)
        step = Step(self.kernels, self._reduce, batch, self._cache, self._rotations, by_adapter)
        stream = Stream(_look_up(self._embedding, batch.tokens, self._dtype), scale=self._decoder.embedding_scale)
        features: Sequence[Tensor] = ()
        if images := batch.host.images:
            rows = upload(images.rows.astype(np.int64), self.device)
            embeddings, *features = upload(images.embeddings, self.device).to(self._dtype)
            stream = Stream(self.kernels.add_norm(stream, None)[1].index_copy_(0, rows, embeddings))
            self._place_images(step, images)
        if self._layer_inputs:
            stream = Stream(self.kernels.add_norm(stream, None)[1])
            step.layer_inputs = self._layer_inputs(stream.delta, step)
        for index, halves in enumerate(self._layers):
            for half in halves:
                stream = half(stream, step)
            if index < len(features):
                stream = Stream(self.kernels.add_norm(stream, None)[1].index_add_(0, rows, features[index]))
        return self._logits(stream, batch.logit_rows)

    def _place_images(self, step: Step, images: ImageRows) -> None:
        if images.last_seen is not None:
            step.last_seen = upload(images.last_seen, self.device)
        if (positions := step.batch.host.rope_positions) is not None:  # each row gets rotations of its own
            step.rotations = {
                rope: table.gather(0, upload(positions[list(2 * rope.axes)].T.astype(np.int64, "C"), self.device))
                for rope, table in self._rotations.items()
            }
            own = torch.arange(positions.shape[1], dtype=torch.int32, device=self.device)
            step.batch = replace(step.batch, positions=own)

    def _logits(self, stream: Stream, rows: Tensor) -> Tensor:
        delta, residual = stream.delta, stream.residual
        if not len(rows):
            return delta.new_empty(0, self.vocab)
        if len(rows) < len(delta):
            stream = stream._replace(delta=delta[rows], residual=None if residual is None else residual[rows])
        logits, _ = self.kernels.add_norm_linear(stream, self._final_norm, self._head.matrix)
        scale, softcap = self._decoder.logit_scale, self._decoder.logit_softcap
        if softcap:
            return logits.float().mul_(scale / softcap).tanh_().mul_(softcap)
        return logits if scale == 1 else logits.float().mul_(scale)


class _LayerInputs:
    def __init__(self, inputs: LayerInputs, weights: Weights) -> None:
        self._inputs = inputs
        self._table, self._projection = weights.product(inputs.table).matrix.weight, weights.product(inputs.projection)
        self._norm = weights.norm(inputs.norm)

    def __call__(self, embedded: Tensor, step: Step) -> Tensor:
        inputs, width = self._inputs, self._inputs.norm.width
        projected = step.multiply(embedded, self._projection).view(-1, width)
        normed, _ = step.kernels.add_norm(Stream(projected, scale=inputs.projection_scale), self._norm)
        looked_up = _look_up(self._table, step.batch.tokens, embedded.dtype).view(-1, width)
        return normed.add_(looked_up, alpha=inputs.table_scale).mul_(inputs.scale).view(len(embedded), -1, width)


def _look_up(table: Weight, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    return functional.embedding(tokens, table) if isinstance(table, Tensor) else as_floats(table[tokens], dtype)
