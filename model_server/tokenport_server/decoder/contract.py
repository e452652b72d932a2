"""What a runner needs of a model whose KV cache is paged."""

from dataclasses import dataclass
from typing import Protocol

import torch

from tokenport_server.kernels.batch import PackedBatch


@dataclass(frozen=True)
class Capacity:
    """The most that a model is ever asked to hold."""

    blocks: int
    context_length: int
    sequences: int  # in one step
    rows: int  # in one step


class PagedModel(Protocol):
    @property
    def kv_bytes_per_token(self) -> int:
        """Over all layers."""

    def allocate(self, capacity: Capacity) -> None:
        """Make an empty KV cache and the buffers of a step, in place of any earlier ones."""

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """Store the batch's keys and values, and return float32 logits: [len(batch.logit_rows), vocab].

        The caller may overwrite the result, which lasts until the next call.
        """
