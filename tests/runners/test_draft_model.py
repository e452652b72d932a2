"""A real draft model changes no answer."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs

from tests.adapters.making import lora, save_adapter
from tests.engine.simulation import drain, made
from tests.runners.driving import start
from tests.runners.graphed import graphed_form
from tests.runners.test_running_ahead import CONTEXT, FREE_ROWS, TIGHT, assert_same_within_rounding, requests
from tests.text.matching import GRAMMARS, PIECES
from tests.tiny_models import save_tiny_model
from tokenport_server.engine import drafts
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import Sampling, Vocabulary
from tokenport_server.errors import StartupError
from tokenport_server.kernels.sampling import draw
from tokenport_server.runners.paged import FeedingRunner
from tokenport_server.runners.sampler import Sampler
from tokenport_server.startup import loaded


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The draft model is the large one, with its weights moved a little."""
    large, small, adapter = map(tmp_path_factory.mktemp, ("large", "small", "adapter"))
    model = save_tiny_model(large, "mistral")
    save_adapter(adapter, model, lora())
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data *= 1 + 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(small)
    return SimpleNamespace(large=large, small=str(small), adapter=str(adapter))


@pytest.fixture(autouse=True)
def _no_matches(monkeypatch):
    monkeypatch.setattr(drafts, "_LEAST_CHANCE", 2)


def answers(started, runner, asked, draft_model):
    """The two models are of one size, so drafts must be made free."""
    runner.step_costs = FREE_ROWS
    free = draft_model and replace(draft_model, step_cost=0.01, row_cost=0.0)
    engine = Engine(runner, replace(started.limits, sequences=TIGHT.sequences), GRAMMARS, draft_model=free)
    for number, request in enumerate(asked):
        engine.add(number, request)
    events = drain(engine)
    made_by = {(number, choice): made(events[number], choice) for number in events for choice in asked[number].choices}
    assert not any(event.error for each in made_by.values() for event in each)
    return made_by, engine.stats()


def start_both(files):
    started = start(files.large, vocab=len(PIECES), context_length=CONTEXT, draft_model=files.small)
    asked = requests(started.adapters.load(files.adapter))
    return started, [structs.replace(asked[0], sampling=Sampling(seed=7, top_p=0.9)), *asked]


def test_on_the_fused_cpu_path_no_bit_changes(files):
    started, asked = start_both(files)
    plain, stats = answers(started, started.runner, asked, None)
    assert (started.info.runner, stats.drafted_tokens) == ("fused", 0)
    drafted, stats = answers(started, started.runner, asked, started.draft_model)
    assert drafted == plain
    assert 200 < stats.accepted_tokens < stats.drafted_tokens - 20


def test_as_on_a_gpu_with_graphs_and_overlapping_steps(files, monkeypatch):
    monkeypatch.setattr(loaded, "make_form", graphed_form)
    started, asked = start_both(files)
    runner = FeedingRunner(started.runner._model, Sampler(Vocabulary(len(PIECES)), draw), started.adapters.slots)
    plain, _ = answers(started, runner, asked[:2], None)
    drafted, stats = answers(started, runner, asked[:2], started.draft_model)
    assert_same_within_rounding(drafted, plain)
    assert stats.accepted_tokens > 100


def test_the_draft_models_cache_comes_out_of_the_budget(files):
    alone, both = (start(files.large, kv_cache_bytes=10**7, draft_model=small).info for small in (None, files.small))
    assert both.kv_cache_bytes <= 10**7
    assert both.kv_cache_tokens < alone.kv_cache_tokens


def test_the_per_sequence_runner_takes_no_draft_model(files):
    with pytest.raises(StartupError, match="--draft-model does not go with the per-sequence runner"):
        start(files.large, runner="per-sequence", draft_model=files.small)
