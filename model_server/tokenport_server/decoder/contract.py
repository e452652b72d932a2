"""What a runner needs of a model whose KV cache is paged."""

from dataclasses import dataclass
from typing import Protocol

import torch

from tokenport_server.kernels.batch import PackedBatch


@dataclass(frozen=True)
class CacheLayout:
    """What a model's layers keep, added up for each `Kind`."""

    full_bytes: int  # for each token
    window_bytes: int = 0  # for each token
    window: int = 0  # the largest
    state_bytes: int = 0  # for each slot


@dataclass(frozen=True)
class Capacity:
    """The most that a model is ever asked to hold."""

    blocks: int
    context_length: int
    sequences: int  # in one step
    rows: int  # in one step
    window_blocks: int = 0  # if 0, layers with a window have `blocks` too, and share the others' block tables
    states: int = 0  # slots, counting slot 0, which stays all zeros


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
