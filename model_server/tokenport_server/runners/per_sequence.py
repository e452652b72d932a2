"""The runner for models that cannot share a paged cache: a step's chunks run one after another."""

from collections.abc import Mapping

import torch

from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import Chunk, Outcome
from tokenport_server.fallback.own_cache import OwnCacheModel
from tokenport_server.runners.sampler import Sampler


class PerSequenceRunner:
    """Blocks only count memory here, so sequences cannot share a prefix."""

    def __init__(self, model: OwnCacheModel, sampler: Sampler, adapter_slots: Mapping[str, int]) -> None:
        self._model = model
        self._adapter_slots = adapter_slots
        self._sampler = sampler
        self._chunks: list[Chunk] = []
        self._logits = torch.empty(0)

    def forward(self, chunks: list[Chunk]) -> None:
        self._chunks = chunks
        self._logits = torch.cat([self._run(chunk) for chunk in chunks])

    def sample(self, masks: Mapping[int, bytes]) -> list[Outcome]:
        return self._sampler.sample(self._chunks, self._logits, masks)

    def release(self, sequence: Sequence) -> None:
        self._model.forget(sequence)

    def _run(self, chunk: Chunk) -> torch.Tensor:
        sequence = chunk.sequence
        slot = self._adapter_slots[sequence.request.adapter]
        with self._model.adapters.applied([(slice(None), slot)] if slot else []):
            prompt = len(sequence.request.prompt)
            return self._model.extend(sequence, sequence.tokens, chunk.start, chunk.end, chunk.logit_rows, prompt)
