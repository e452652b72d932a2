"""Runs planned steps on a model whose KV cache is paged."""

from collections.abc import Collection, Mapping

import numpy as np
import torch

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import Chunk, Outcome
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.models.contract import PagedModel
from tokenport_server.runners.sampler import Sampler


def pack(chunks: list[Chunk], adapters: Collection[int] = ()) -> PackedBatch:
    """Lay a step's chunks end to end. `adapters` holds each one's slot."""
    tokens: list[int] = []
    row_starts = [0]
    logit_rows: list[int] = []
    for chunk in chunks:
        tokens += chunk.sequence.tokens[chunk.start : chunk.end]
        rows = len(tokens)
        row_starts.append(rows)
        logit_rows += range(rows - chunk.logit_rows, rows)
    starts = np.array(row_starts, np.int32)
    lengths = np.array([chunk.end for chunk in chunks], np.int32)

    blocks = [chunk.sequence.blocks for chunk in chunks]
    tables = np.zeros((len(chunks), max(map(len, blocks))), np.int32)
    for index, held in enumerate(blocks):
        tables[index, : len(held)] = held

    owners = np.arange(len(chunks)).repeat(starts[1:] - starts[:-1])  # [rows] each row's chunk
    positions = np.arange(len(tokens), dtype=np.int32) + (lengths - starts[1:])[owners]
    return PackedBatch(
        tokens=np.array(tokens, np.int32),
        positions=positions,
        slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        row_starts=starts,
        lengths=lengths,
        block_tables=tables,
        logit_rows=np.array(logit_rows, np.int32),
        adapters=np.array(adapters, np.int32) if any(adapters) else None,
    )


class PagedRunner:
    def __init__(self, model: PagedModel, sampler: Sampler, adapter_slots: Mapping[str, int]) -> None:
        self._model = model
        self._adapter_slots = adapter_slots
        self._sampler = sampler
        self._chunks: list[Chunk] = []
        self._logits = torch.empty(0, 0)

    def forward(self, chunks: list[Chunk]) -> None:
        self._chunks = chunks
        adapters = [self._adapter_slots[chunk.sequence.request.adapter] for chunk in chunks]
        with torch.inference_mode():
            self._logits = self._model.forward(pack(chunks, adapters))

    def sample(self, masks: Mapping[int, bytes]) -> list[Outcome]:
        return self._sampler.sample(self._chunks, self._logits, masks)

    def release(self, sequence: Sequence) -> None:
        """Nothing to do: a sequence's state is in its blocks, which the scheduler owns."""
