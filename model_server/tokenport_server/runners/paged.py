"""Runs planned steps on a model whose KV cache is paged."""

from array import array
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
import torch

from tokenport_server.decoder.contract import PagedModel
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import Chunk, Outcome
from tokenport_server.kernels.batch import Feed, Ints, PackedBatch
from tokenport_server.runners.image_rows import with_images
from tokenport_server.runners.sampler import Draws, Sampler, select_rows


def pack(chunks: list[Chunk], adapters: Collection[int] = ()) -> PackedBatch:
    """Lay a step's chunks end to end. `adapters` holds each one's slot. A token that is being drawn is left 0."""
    tokens: list[int] = []
    blocks = array("i")
    sizes: list[int] = []
    for chunk in chunks:
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        tokens += sequence.tokens[start:end] or (0,)
        tokens += chunk.draft
        sizes += len(tokens), start, end - chunk.logit_rows, len(blocks)
        blocks.extend(sequence.blocks)
    row_ends, firsts, first_scored, full_starts = np.frombuffer(array("i", sizes), np.int32).reshape(-1, 4).T
    starts = np.concatenate([[0], row_ends], dtype=np.int32)
    counts = row_ends - starts[:-1]

    window_starts = []
    for chunk in chunks if chunks[0].sequence.window_blocks else ():
        window_starts.append(len(blocks))
        blocks.extend(chunk.sequence.window_blocks)
    table_starts = np.array([full_starts, window_starts] if window_starts else [full_starts], np.int32)
    tables = np.frombuffer(blocks, np.int32)
    reads, writes = _state_slots(chunks, starts) if chunks[0].sequence.states else (None, None)

    owners = np.arange(len(chunks)).repeat(counts)  # [rows] each row's chunk
    positions = np.arange(len(tokens), dtype=np.int32) + (firsts - starts[:-1])[owners]
    return PackedBatch(
        tokens=np.array(tokens, np.int32),
        positions=positions,
        slots=tables[table_starts.take(owners, axis=1) + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        row_starts=starts,
        lengths=firsts + counts,
        blocks=tables,
        table_starts=table_starts,
        logit_rows=np.flatnonzero(positions >= first_scored[owners]).astype(np.int32),
        adapters=np.array(adapters, np.int32) if any(adapters) else None,
        state_reads=reads,
        state_writes=writes,
    )


def _state_slots(chunks: list[Chunk], row_starts: Ints) -> tuple[Ints, Ints]:
    writes = np.zeros(row_starts[-1], np.int32)
    for chunk, row in zip(chunks, row_starts.tolist(), strict=False):
        for length, slot in chunk.sequence.states.items():
            if chunk.start < length <= chunk.end + len(chunk.draft):
                writes[row + length - 1 - chunk.start] = slot
    return np.array([chunk.sequence.states[chunk.start] if chunk.start else 0 for chunk in chunks], np.int32), writes


class PagedRunner:
    """A `DraftingRunner`."""

    def __init__(
        self, model: PagedModel, sampler: Sampler, adapter_slots: Mapping[str, int], step_costs: tuple[float, ...] = ()
    ) -> None:
        self.step_costs = step_costs
        self._model = model
        self._adapter_slots = adapter_slots
        self._sampler = sampler
        self._chunks: list[Chunk] = []
        self._logits = self._drafted_logits = torch.empty(0, 0)
        self._drafted_rows: dict[tuple[Sequence, int], int] = {}  # by sequence and position

    def forward(self, chunks: list[Chunk]) -> None:
        self._chunks = chunks
        with torch.inference_mode():
            self._logits = self._model.forward(self._pack(chunks))
            if any(chunk.draft for chunk in chunks):
                self._set_drafts_aside()

    def sample(self, masks: Mapping[int, bytes]) -> list[Outcome]:
        return self._sampler.sample(self._chunks, self._logits, masks)

    def sample_drafted(self, chunks: list[Chunk], masks: Mapping[int, bytes]) -> list[Outcome]:
        rows = [self._drafted_rows[chunk.sequence, chunk.start] for chunk in chunks]
        return self._sampler.sample(chunks, select_rows(self._drafted_logits, rows), masks)

    def release(self, sequence: Sequence) -> None:
        """Nothing to do: a sequence's state is in its blocks and slots, which the scheduler owns."""

    def _pack(self, chunks: list[Chunk]) -> PackedBatch:
        requests = [chunk.sequence.request for chunk in chunks]
        batch = pack(chunks, [self._adapter_slots[request.adapter] for request in requests])
        return with_images(batch, chunks) if any(request.images for request in requests) else batch

    def _set_drafts_aside(self) -> None:
        others: list[int] = []
        self._drafted_rows = {}
        for chunk in self._chunks:
            first = len(others) + len(self._drafted_rows)
            others += range(first, first + chunk.logit_rows)
            for offset in range(len(chunk.draft)):
                self._drafted_rows[chunk.sequence, chunk.end + offset] = first + chunk.logit_rows + offset
        self._drafted_logits, self._logits = self._logits, select_rows(self._logits, others)


class FeedingRunner(PagedRunner):
    """An `OverlappingRunner`, for a model that takes a batch's `feed`: drawn tokens stay on the device."""

    _draws: Draws

    def start_sampling(self, masks: Mapping[int, bytes]) -> Callable[[], list[Outcome]]:
        self._draws = self._sampler.start(self._chunks, self._logits, masks)
        return self._draws.outcomes

    def _pack(self, chunks: list[Chunk]) -> PackedBatch:
        batch = super()._pack(chunks)
        waiting = [index for index, chunk in enumerate(chunks) if chunk.end > len(chunk.sequence.tokens)]
        if not waiting:
            return batch
        places = {sequence: place for place, sequence in enumerate(self._draws.sequences)}
        sources = np.array([places[chunks[index].sequence] for index in waiting], np.int32)
        return replace(batch, feed=Feed(batch.row_starts[waiting], sources, self._draws.tokens))
