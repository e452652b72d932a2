"""One rank of a tensor-parallel decoder. Every rank gets the same calls in the same order."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.extract import first_layer_only, take_weights
from tokenport_server.decoder.rounding import round_weights
from tokenport_server.decoder.shard import Shard, Share
from tokenport_server.decoder.weights import AdapterWeights
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.startup.choosing import make_decoder
from tokenport_server.startup.link import Link
from tokenport_server.weights.quantized.quantization import Quantization


@dataclass(frozen=True)
class Orders:
    """What the first rank has decided for one rank."""

    rank: int
    share: Share
    device: torch.device
    dtype: torch.dtype
    threads: int


def map_weights(checkpoint: Checkpoint, orders: Orders) -> PreTrainedModel:
    """The whole model, whose weights are still in their files."""
    checkpoint.sliced_onto = orders.device
    return checkpoint.load(torch.device("cpu"), orders.dtype)


class Rank:
    """It runs only the first layer, for the check at load, until `end_trial`."""

    def __init__(self, source: PreTrainedModel, quantization: Quantization | None, orders: Orders, link: Link) -> None:
        if orders.device.type == "cuda":
            torch.cuda.set_device(orders.device)
        with first_layer_only(source):
            trial = take_weights(source)
        self._shard = Shard(trial.shape, orders.share, orders.rank == 0, orders.device, orders.dtype)
        self._running: Any = make_decoder(self._shard.weights(trial), orders.device, orders.threads, link.reduce)
        weights = round_weights(self._shard.weights(take_weights(source)), quantization)
        self._whole = make_decoder(weights, orders.device, orders.threads, link.reduce)

    @property
    def kv_bytes_per_token(self) -> int:
        return self._whole.kv_bytes_per_token

    def end_trial(self) -> None:
        self._running = self._whole

    def allocate(self, capacity: Capacity) -> None:
        self._running.allocate(capacity)

    def set_adapter(self, slot: int, adapter: AdapterWeights) -> None:
        self._running.set_adapter(slot, self._shard.adapter(adapter))

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        return self._running.forward(batch)
