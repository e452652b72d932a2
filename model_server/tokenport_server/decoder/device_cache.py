"""The keys, values and states of the layers that run on a device's kernels."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tokenport_server.decoder.contract import CacheLayout, Capacity
from tokenport_server.engine.blocks import BLOCK_SIZE, Kind


class CachedLayer(NamedTuple):
    window: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype


class LayerCache(NamedTuple):
    keys: Tensor
    values: Tensor
    kind: Kind


class DeviceCache:
    """In 8 bits it holds FP8 with no scale: four bits of exponent span what keys and values need."""

    def __init__(self, layers: Mapping[int, CachedLayer], device: torch.device, slot_floats: int = 0) -> None:
        self._layers, self._device = layers, device
        self.states = torch.empty(0, slot_floats)  # a slot holds all recurrent layers' states
        self.layers: dict[int, LayerCache] = {}

    def layout(self, eight_bit: bool) -> CacheLayout:
        layers = (
            (window, 2 * kv_heads * head_dim * (1 if eight_bit else dtype.itemsize))
            for window, kv_heads, head_dim, dtype in self._layers.values()
        )
        return CacheLayout.of(layers, self.states.shape[1] * self.states.itemsize)

    @torch.inference_mode(False)  # so that a step may write to it in any mode
    def allocate(self, capacity: Capacity) -> None:
        slot_floats = self.states.shape[1]
        self.layers, self.states = {}, torch.empty(0, slot_floats)  # the old and the new may not fit together
        self.states = torch.zeros(capacity.states, slot_floats, device=self._device)
        for number, (window, kv_heads, head_dim, dtype) in self._layers.items():
            shape = capacity.blocks_of(window), BLOCK_SIZE, kv_heads, head_dim
            stored = torch.float8_e4m3fn if capacity.eight_bit else dtype
            keys, values = (torch.empty(shape, dtype=stored, device=self._device) for _ in range(2))
            self.layers[number] = LayerCache(keys, values, capacity.kind_of(window))

    def tensors(self, kind: Kind) -> list[Tensor]:
        if kind is Kind.STATE and self.states.numel():
            return [self.states]
        return [tensor for layer in self.layers.values() if layer.kind is kind for tensor in (layer.keys, layer.values)]
