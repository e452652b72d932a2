"""A packed batch on the device, moved there in one copy."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from tokenport_server.kernels.batch import Ints, PackedBatch

TILE_ROWS = 128
SPARE_TILES = 64  # that a step has for splitting its longest contexts: with 8 KV heads, enough to fill a large GPU
_SHORTEST_SPLIT = 64  # keys
_ALIGNMENT = 4  # int32s: Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes


class Runs(NamedTuple):
    """What the layers with a recurrent state read. All are empty for a model that has none."""

    starts: torch.Tensor  # [sequences + 1] each one's first row
    sequences: torch.Tensor  # [rows]
    reads: torch.Tensor  # as in PackedBatch
    writes: torch.Tensor


@dataclass(frozen=True, slots=True)
class DeviceBatch:
    """Views of one int32 buffer. Apart from `blocks`, their shapes depend only on how many rows each sequence has.

    Attention works on tiles: up to TILE_ROWS adjacent rows of one sequence. A tile is four numbers: its first row,
    how many rows it has, its first row's position, and its sequence.

    A tile of one row may be split over its context. Each split is then a tile, with two more numbers: which split it
    is, and of how many. Split tiles come first, and spare tiles that were not needed come last, with no rows.
    """

    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows] the first of the rope's
    adapters: torch.Tensor  # [rows] each one's slot
    logit_rows: torch.Tensor
    prefill_tiles: torch.Tensor  # [tiles, 4] those of several rows
    decode_tiles: torch.Tensor  # [tiles, 6] the others
    merges: torch.Tensor  # [at most SPARE_TILES, 3] a split row, its first tile and its splits; then zeros
    runs: Runs
    slots: tuple[torch.Tensor, ...]  # for each kind of cache: [rows]
    table_starts: tuple[torch.Tensor, ...]  # for each kind of cache: [sequences] where its table starts in `blocks`
    blocks: torch.Tensor
    host: PackedBatch
    plans: dict[object, Any] = field(default_factory=dict)  # what a kernel works out once for all layers

    @classmethod
    def of(cls, packed: PackedBatch, device: torch.device | str) -> Self:
        parts = _parts(packed)
        buffer = upload(_join(parts), device)
        _feed(buffer, packed)
        return cls._over(buffer, parts, packed)

    @classmethod
    def in_buffer(cls, packed: PackedBatch, buffer: torch.Tensor) -> Self:
        """The batch as views of `buffer`, where `refill` can put another in its place."""
        refill(buffer, packed)
        return cls._over(buffer, _parts(packed), packed)

    @classmethod
    def _over(cls, buffer: torch.Tensor, parts: list[Ints], packed: PackedBatch) -> Self:
        views, start = [], 0
        for part in parts[:-1]:
            views.append(buffer[start : start + part.size].view(part.shape))
            start += _aligned(part.size)
        tokens, positions, adapters, logit_rows, prefill_tiles, decode_tiles, merges, *rest = views
        runs, by_kind = Runs(*rest[: len(Runs._fields)]), rest[len(Runs._fields) :]
        tables = tuple(by_kind[: len(by_kind) // 2]), tuple(by_kind[len(by_kind) // 2 :]), buffer[start:]
        return cls(tokens, positions, adapters, logit_rows, prefill_tiles, decode_tiles, merges, runs, *tables, packed)


def buffer_size(packed: PackedBatch) -> int:
    return sum(_aligned(part.size) for part in _parts(packed))


def refill(buffer: torch.Tensor, packed: PackedBatch) -> None:
    """Overwrite a buffer's batch with one of the same shape. The blocks come last, so their number may differ."""
    staged = _stage(_join(_parts(packed)), buffer.device)
    buffer[: len(staged)].copy_(staged, non_blocking=buffer.is_cuda)
    _feed(buffer, packed)


def upload(array: NDArray[Any], device: torch.device | str) -> torch.Tensor:
    """Copy to the device; on CUDA, without waiting for the work that is queued there."""
    device = torch.device(device)
    return _stage(array, device).to(device, non_blocking=device.type == "cuda")


def tiles_of(packed: PackedBatch) -> NDArray[np.int64]:
    """[tiles, 4], in the order of their rows."""
    starts, ends = packed.row_starts[:-1], packed.row_starts[1:]
    sequence, within = _spread(-((starts - ends) // TILE_ROWS))
    first = starts[sequence] + within * TILE_ROWS
    left = ends[sequence] - first
    return np.array([first, np.minimum(left, TILE_ROWS), packed.lengths[sequence] - left, sequence]).T


def _spread(counts: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For `counts[i]` items of each owner i: each item's owner, and its number among that owner's."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _split(tiles: NDArray[np.int64]) -> tuple[Ints, Ints]:
    """`decode_tiles` and `merges`. Splits are about equally long, so that no program runs long after the others."""
    if not len(tiles):
        return np.zeros((0, 6), np.int32), np.zeros((0, 3), np.int32)
    tiles = tiles[np.argsort(-tiles[:, 2])]
    keys = tiles[:, 2] + 1
    splits = -(-keys // max(-(-int(keys.sum()) // SPARE_TILES), _SHORTEST_SPLIT))
    owners, within = _spread(splits)
    split_tiles = np.zeros((len(tiles) + SPARE_TILES, 6), np.int32)
    used = split_tiles[: len(owners)]
    used[:, :4], used[:, 4], used[:, 5] = tiles[owners], within, splits[owners]
    merges = np.zeros((min(len(tiles), SPARE_TILES), 3), np.int32)
    splits = splits[splits > 1]
    merges[: len(splits)].T[:] = tiles[: len(splits), 0], splits.cumsum() - splits, splits
    return split_tiles, merges


def _feed(buffer: torch.Tensor, packed: PackedBatch) -> None:
    """The tokens come first in a buffer. A failed draw is negative; its row is computed, and never used."""
    if feed := packed.feed:
        rows, sources = upload(np.array([feed.rows, feed.sources], np.int64), buffer.device)
        buffer.index_copy_(0, rows, feed.drawn.index_select(0, sources).clamp(min=0).int())


def _stage(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    # Each copy gets pinned memory of its own, which torch's allocator reuses only once that copy has finished.
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def _parts(packed: PackedBatch) -> list[NDArray[Any]]:
    tiles = tiles_of(packed)
    single = tiles[:, 1] == 1
    adapters = packed.adapters
    by_row = np.zeros_like(packed.tokens) if adapters is None else adapters.repeat(np.diff(packed.row_starts))
    tables = [*packed.slots, *packed.table_starts, packed.blocks]
    per_row = [packed.tokens, packed.positions if packed.rope_positions is None else packed.rope_positions[0], by_row]
    return [*per_row, packed.logit_rows, tiles[~single], *_split(tiles[single]), *_runs(packed), *tables]


def _runs(packed: PackedBatch) -> list[NDArray[Any]]:
    if packed.state_reads is None or packed.state_writes is None:
        return len(Runs._fields) * [packed.tokens[:0]]
    return [packed.row_starts, _spread(np.diff(packed.row_starts))[0], packed.state_reads, packed.state_writes]


def _join(parts: list[NDArray[Any]]) -> Ints:
    joined, start = np.zeros(sum(_aligned(part.size) for part in parts), np.int32), 0
    for part in parts:
        joined[start : start + part.size] = part.ravel()
        start += _aligned(part.size)
    return joined


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
