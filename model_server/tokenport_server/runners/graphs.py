"""Decode steps replayed as CUDA graphs, which spares the host some hundreds of launches a step."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike

from tokenport_server.decoder.contract import CacheLayout, Capacity, PagedModel
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.decoder.reader import Adapter
from tokenport_server.engine.blocks import BLOCK_SIZE, Kind, blocks_for
from tokenport_server.kernels.batch import Ints, PackedBatch
from tokenport_server.kernels.device_batch import DeviceBatch, buffer_size, refill
from tokenport_server.runners.step_costs import DRAFTED_ROWS

Step = Callable[[], None]
Capture = Callable[[Step], Step]  # gives a call that repeats the step's work on the same memory

_MOST_ROWS = 512  # a larger step takes longer than its launches


def with_graphs(decoder: DeviceDecoder) -> PagedModel:
    if decoder.device.type != "cuda" or not decoder.kernels.CAPTURABLE:
        return decoder
    return GraphedDecoder(decoder, partial(_CudaCapture, decoder.device))


class GraphedDecoder:
    """Pads a decode step, drafts and all, to the next captured size. Any other step runs as it is.

    Steps with adapters have graphs of their own, so that the others pay nothing for them.
    """

    def __init__(self, decoder: DeviceDecoder, new_capture: Callable[[], Capture]) -> None:
        self._decoder = decoder
        self._new_capture = new_capture
        self._capture: Capture | None = None
        self._sizes: list[int] = []
        self._plain: list[Step] = []  # for each size
        self._adapted: list[Step] = []  # the same, or empty
        self._adapter_layout = 0  # that `_adapted` was captured with
        self._spare_blocks = np.zeros(1, np.int32)  # one of each kind
        self._has_states = False
        # Every graph reads its batch from the one buffer, and writes its logits to the other.
        self._inputs = self._logits = torch.empty(0)

    def cache_layout(self, eight_bit: bool = False) -> CacheLayout:
        return self._decoder.cache_layout(eight_bit)

    def cache_tensors(self, kind: Kind) -> list[torch.Tensor]:
        return self._decoder.cache_tensors(kind)

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        self._decoder.set_adapter(slot, adapter)
        if not adapter or not self._sizes:
            return
        try:
            self._capture_adapted()
        except Exception:
            self._decoder.set_adapter(slot, {})
            raise

    @torch.inference_mode(False)  # so that a caller in any mode may write to the buffers
    def allocate(self, capacity: Capacity) -> None:
        self._sizes, self._plain, self._adapted = [], [], []  # they point into the old cache
        # Padding rows read and write one more block, which the scheduler does not know of.
        blocks, windows = capacity.blocks, capacity.window_blocks
        self._spare_blocks = np.array([blocks, windows] if windows else [blocks], np.int32)
        self._has_states = bool(capacity.states)
        self._decoder.allocate(replace(capacity, blocks=blocks + 1, window_blocks=windows and windows + 1))

        sizes = _bucket_sizes(min(max(capacity.sequences, DRAFTED_ROWS), capacity.rows, _MOST_ROWS))
        most_blocks, device = sizes[-1] * blocks_for(capacity.context_length), self._decoder.device
        size = buffer_size(self._padding(sizes[-1])) + len(self._spare_blocks) * most_blocks
        self._inputs = torch.empty(size, dtype=torch.int32, device=device)
        self._logits = torch.empty(sizes[-1], self._decoder.vocab, dtype=torch.float32, device=device)
        self._capture = self._new_capture()  # a pool of memory does not outlive its graphs
        self._plain, self._sizes = self._capture_all(sizes, adapted=False), sizes
        self._capture_adapted()

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        rows, replays = len(batch.tokens), self._plain if batch.adapters is None else self._adapted
        bucket = bisect_left(self._sizes, rows)
        splits = rows <= DRAFTED_ROWS and not self._has_states  # a row's state is made from that of the row before
        decodes = rows == len(batch.logit_rows) and (rows == len(batch.lengths) or splits)
        if bucket >= len(replays) or not decodes or batch.images:
            return self._decoder.forward(batch)
        refill(self._inputs, _pad(_row_by_row(batch), self._sizes[bucket], self._spare_blocks))
        replays[bucket]()
        return self._logits[:rows]

    def _capture_adapted(self) -> None:
        layout = self._decoder.adapter_layout
        if layout and (layout != self._adapter_layout or not self._adapted):
            self._adapted = []  # if the capture fails, steps with adapters run without graphs
            self._adapted, self._adapter_layout = self._capture_all(self._sizes, adapted=True), layout

    def _capture_all(self, sizes: list[int], *, adapted: bool) -> list[Step]:
        assert self._capture
        replays = []
        for size in reversed(sizes):  # largest first, so that the others fit in the memory that it leaves
            padding = replace(self._padding(size), adapters=np.zeros(size, np.int32) if adapted else None)
            replays.append(self._capture(partial(self._step, DeviceBatch.in_buffer(padding, self._inputs))))
        return replays[::-1]

    def _padding(self, size: int) -> PackedBatch:
        none, by_kind = np.zeros(0, np.int32), np.zeros((len(self._spare_blocks), 0), np.int32)
        empty = PackedBatch(none, none, by_kind, np.zeros(1, np.int32), none, none, by_kind, none)
        if self._has_states:
            empty = replace(empty, state_reads=none, state_writes=none)
        return _pad(empty, size, self._spare_blocks)

    def _step(self, batch: DeviceBatch) -> None:
        self._logits[: len(batch.tokens)].copy_(self._decoder.run(batch))


def _bucket_sizes(most: int) -> list[int]:
    return [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]


def _row_by_row(batch: PackedBatch) -> PackedBatch:
    """Make each row a sequence of its own. A layer stores every row's key before any attends, so it sees no less."""
    rows = len(batch.tokens)
    if rows == len(batch.lengths):
        return batch
    counts = np.diff(batch.row_starts)
    tables = batch.table_starts.repeat(counts, axis=1)
    adapters = None if batch.adapters is None else batch.adapters.repeat(counts)
    starts = np.arange(rows + 1, dtype=np.int32)
    return replace(batch, row_starts=starts, lengths=batch.positions + 1, table_starts=tables, adapters=adapters)


def _pad(batch: PackedBatch, size: int, spare_blocks: Ints) -> PackedBatch:
    """Fill a decode step up with sequences of one token, all in the spare blocks, which keep no state."""
    if len(batch.tokens) == size:
        return batch

    def filled(array: Ints, value: ArrayLike) -> Ints:
        return np.hstack([array, np.full((*array.shape[:-1], size - array.shape[-1]), value, np.int32)])

    return PackedBatch(
        tokens=filled(batch.tokens, 0),
        positions=filled(batch.positions, 0),
        slots=filled(batch.slots, spare_blocks[:, None] * BLOCK_SIZE),
        row_starts=np.arange(size + 1, dtype=np.int32),
        lengths=filled(batch.lengths, 1),
        blocks=np.concatenate([batch.blocks, spare_blocks]),
        table_starts=filled(batch.table_starts, len(batch.blocks) + np.arange(len(spare_blocks))[:, None]),
        logit_rows=np.arange(size, dtype=np.int32),
        adapters=None if batch.adapters is None else filled(batch.adapters, 0),
        feed=batch.feed,
        rope_positions=None if batch.rope_positions is None else filled(batch.rope_positions, 0),
        state_reads=None if batch.state_reads is None else filled(batch.state_reads, 0),
        state_writes=None if batch.state_writes is None else filled(batch.state_writes, 0),
    )


class _CudaCapture:
    """Its graphs share one pool of memory: they never run at once, and leave no result there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        with torch.cuda.device(self._device), _no_garbage_collection():
            # A first run compiles the kernels and starts cuBLAS, neither of which can be captured. It stays off the
            # capture's stream, so that this stream's cuBLAS workspace comes from the pool, which lasts as long as any
            # of the graphs. torch may free that workspace when it destroys one graph, while the others still use it.
            step()
            graph = torch.cuda.CUDAGraph()
            # Other threads of a program that embeds the server may go on using the GPU meanwhile.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                step()
        return graph.replay


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph or kernel in the middle of a capture would make the capture fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
