"""From --draft-model to a small model that runs beside the large one."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from msgspec import structs

from tokenport_server.decoder.contract import CacheLayout, Capacity, PagedModel
from tokenport_server.decoder.description import Experts, find
from tokenport_server.engine.draft_model import MOST_SEQUENCES, DraftModel
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.errors import StartupError
from tokenport_server.files.locating import is_gguf, read_settings
from tokenport_server.options import EngineOptions
from tokenport_server.runners.paged import PagedRunner
from tokenport_server.runners.sampler import Draw, Sampler
from tokenport_server.runners.step_costs import draft_costs
from tokenport_server.startup.loaded import Facts, Loaded

_STATES = 1 + 3 * MOST_SEQUENCES  # of a hybrid. Several sequences at once have short drafts.
_SHARED_OPTIONS = ("threads", "trust_remote_code", "random_weights", "packed_cache_bytes")


def draft_options(options: EngineOptions, device: torch.device, served: Facts) -> EngineOptions:
    """On a CPU, plain weights are rounded to 8 bits: that halves a draft's time, and changes no answer."""
    assert options.draft_model
    _check_runner(served, "this model")
    path = Path(options.draft_model)
    quantized = is_gguf(path) or (path / "quantize_config.json").exists()
    quantized = quantized or "quantization_config" in read_settings(path / "config.json")
    shared = {name: getattr(options, name) for name in _SHARED_OPTIONS}
    return EngineOptions(path=str(path), quantize="q8" if device.type == "cpu" and not quantized else None, **shared)


class Drafting:
    """Its cache has as many blocks as the large model's, and all are of the full kind."""

    capacity: Capacity

    def __init__(self, loaded: Loaded, served: Facts) -> None:
        _check_runner(loaded.facts, "the draft model")
        self._model, self._facts, self._served = cast(PagedModel, loaded.model), loaded.facts, served
        self._layout = self._model.cache_layout()
        self.state_bytes = _STATES * self._layout.state_bytes

    def beside(self, layout: CacheLayout) -> CacheLayout:
        """The large model's layout, with what this one keeps for each of its blocks."""
        return replace(layout, full_bytes=layout.full_bytes + self._layout.token_bytes)

    def allocate(self, served: Capacity) -> None:
        context = min(served.context_length, self._facts.max_positions or served.context_length)
        sequences, states = min(MOST_SEQUENCES, served.sequences), _STATES if self.state_bytes else 0
        self.capacity = Capacity(served.blocks, context, sequences, served.rows, states=states)
        self._model.allocate(self.capacity)

    def draft_model(self, device: torch.device, vocabulary: Vocabulary, draw: Draw) -> DraftModel:
        facts, served, own = self._facts, self._served, self.capacity
        sampler = Sampler(structs.replace(vocabulary, size=min(vocabulary.size, served.vocab_size)), draw)
        runner = PagedRunner(self._model, sampler, defaultdict(int))  # it has none of the adapters
        share = _weights_read(facts) / _weights_read(served)
        costs = draft_costs(device, share, share * facts.weight_bits / served.weight_bits)
        return DraftModel(runner, own.blocks, own.states, own.rows, own.context_length, facts.vocab_size, *costs)


def _check_runner(facts: Facts, which: str) -> None:
    if facts.runner == "per-sequence":
        raise StartupError(f"--draft-model does not go with the per-sequence runner, on which {which} runs.")


def _weights_read(facts: Facts) -> int:
    """For one token, which leaves most experts idle."""
    idle = sum(
        (linear.experts - mixture.router.top_k) * linear.outputs * linear.inputs
        for mixture in find(Experts, facts.description)
        for linear in (mixture.routed.gate_up, mixture.routed.down)
    )
    return facts.parameters - idle
