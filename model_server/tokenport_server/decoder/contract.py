"""What a runner needs of a model whose cache is paged."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, Self

import torch

from tokenport_server.engine.blocks import BLOCK_SIZE, Kind
from tokenport_server.kernels.batch import PackedBatch


@dataclass(frozen=True)
class CacheLayout:
    """What a model's layers keep, added up for each `Kind`."""

    full_bytes: int  # for each token
    window_bytes: int = 0  # for each token
    window: int = 0  # the largest
    state_bytes: int = 0  # for each slot

    @classmethod
    def of(cls, layers: Iterable[tuple[int, int]], state_bytes: int = 0) -> Self:
        """From the window, or 0, and a token's bytes, of each layer that stores keys and values."""
        layers = list(layers)
        full, windowed = (sum(size for window, size in layers if bool(window) is has) for has in (False, True))
        return cls(full, windowed, max((window for window, _ in layers), default=0), state_bytes)

    @property
    def token_bytes(self) -> int:
        return self.full_bytes + self.window_bytes

    def bytes_of(self, capacity: "Capacity") -> int:
        by_token = capacity.blocks * self.full_bytes + capacity.blocks_of(self.window) * self.window_bytes
        return by_token * BLOCK_SIZE + capacity.states * self.state_bytes


@dataclass(frozen=True)
class Capacity:
    """The most that a model is ever asked to hold."""

    blocks: int
    context_length: int
    sequences: int  # in one step
    rows: int  # in one step
    window_blocks: int = 0  # if 0, layers with a window are of the full kind
    states: int = 0  # slots, counting slot 0, which stays all zeros
    eight_bit: bool = False  # keys and values

    def kind_of(self, window: int) -> Kind:
        return Kind.WINDOW if window and self.window_blocks else Kind.FULL

    def blocks_of(self, window: int) -> int:
        return self.window_blocks if self.kind_of(window) is Kind.WINDOW else self.blocks


class PagedModel(Protocol):
    def cache_layout(self, eight_bit: bool = False) -> CacheLayout: ...

    def allocate(self, capacity: Capacity) -> None:
        """Make an empty cache and the buffers of a step, in place of any earlier ones."""

    def cache_tensors(self, kind: Kind) -> list[torch.Tensor]:
        """Views of all that a kind holds. The first dimension is the block or the slot, and the last is contiguous."""

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        """Store the batch's keys, values and states, and return float32 logits: [len(batch.logit_rows), vocab].

        The caller may overwrite the result, which lasts until the next call.
        """
