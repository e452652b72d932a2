"""Drafts and overlapping steps give the answers of plain steps, whatever a request asks for."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
from msgspec import structs

from tests.adapters.making import lora, save_adapter
from tests.engine.simulation import drain
from tests.runners.driving import start
from tests.runners.graphed import graphed_form
from tests.text.matching import AS_TEXT, END, ENDS, GRAMMARS, PIECES
from tests.tiny_models import save_tiny_model
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import Sampling, ThoughtBudget, TokenMade, TokenRequest, Vocabulary
from tokenport_server.engine.scheduler import Limits
from tokenport_server.kernels.sampling import draw
from tokenport_server.runners.graphs import GraphedDecoder
from tokenport_server.runners.paged import FeedingRunner
from tokenport_server.runners.sampler import Sampler
from tokenport_server.startup import loaded
from tokenport_server.text.grammar import OutputFormat, build_grammar

CONTEXT = 256
TIGHT = Limits(blocks=CONTEXT // 32, sequences=4, rows=48)
FREE_ROWS = (1,) * 32
A, B = b"ab"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    base, adapter = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("adapter")
    save_adapter(adapter, save_tiny_model(base, "llama"), lora())
    return SimpleNamespace(base=base, adapter=str(adapter))


def requests(adapter):
    """Each is held to a few tokens, so that drafts are many, and both right and wrong."""
    regex = build_grammar(AS_TEXT, OutputFormat("regex", ("([ab]{9}c){4}",))).text
    thought = ThoughtBudget(tokens=25, open=b"", close=b"</t>", closing_tokens=[*b"</t>"])
    cases = [
        ({}, {"choices": {0: [], 1: [], 2: [A, B, A]}}),
        ({"temperature": 0, "frequency_penalty": 0.3, "repetition_penalty": 1.02}, {"logprobs": None}),
        ({"top_k": 2, "presence_penalty": 1}, {"score_prompt": True}),
        ({"logit_bias": {A: 13, END: 12}}, {"min_tokens": 20, "stop_tokens": ENDS}),
        ({}, {"grammar": regex, "stop_tokens": ENDS}),
        ({}, {"thought_budget": thought}),
        ({}, {"adapter": adapter}),
        ({}, {"prompt": [A] * (CONTEXT - 64)}),
    ]
    shared = {"prompt": [*b"aaab" * 9], "max_tokens": 64, "choices": {0: []}, "logprobs": 2}
    return [
        TokenRequest(sampling=Sampling(**{"seed": seed, "logit_bias": {A: 13, B: 11}} | sampling), **shared | fields)
        for seed, (sampling, fields) in enumerate(cases)
    ]


def answers(runner, asked):
    engine, events = Engine(runner, TIGHT, GRAMMARS), defaultdict(list)
    for number, request in enumerate(asked):
        engine.add(number, request)
    while engine.busy:
        for number, event in engine.step():
            if isinstance(event, TokenMade):
                assert not event.error
                events[number, event.choice].append(event)
    assert engine.stats().preemptions
    return events, engine.stats()


def assert_same_within_rounding(got, expected):
    def parts(events):
        ordered = [event for key in sorted(events) for event in events[key]]
        return [structs.replace(each, score=None) for each in ordered], [e.score.logprob for e in ordered if e.score]

    assert parts(got)[0] == parts(expected)[0]
    assert parts(got)[1] == pytest.approx(parts(expected)[1], abs=1e-3)


def test_on_the_fused_cpu_path_drafts_change_no_bit(files):
    started = start(files.base, vocab=len(PIECES), context_length=CONTEXT, speculation=False)
    asked = requests(started.adapters.load(files.adapter))
    plain, stats = answers(started.runner, asked)
    assert (started.info.runner, stats.drafted_tokens) == ("fused", 0)
    started.runner.step_costs = FREE_ROWS
    drafted, stats = answers(started.runner, asked)
    assert drafted == plain
    assert 100 < stats.accepted_tokens < stats.drafted_tokens - 100


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "q4"}], ids=["bfloat16", "q4"])
def test_nor_do_they_in_a_sliding_window_over_a_long_context(tmp_path, options):
    save_tiny_model(tmp_path, "mistral")
    started = start(tmp_path, vocab=len(PIECES), **options)
    # The window slides past position 256, where the kernels' first segment of attention ends.
    asked = structs.replace(requests("")[0], prompt=[*b"aaab" * 58], choices={0: []})

    def run(step_costs):
        started.runner.step_costs = step_costs
        engine = Engine(started.runner, started.limits)
        engine.add(0, asked)
        return drain(engine), engine.stats()

    (plain, _), (drafted, stats) = run(()), run(FREE_ROWS)
    assert drafted == plain
    assert 10 < stats.accepted_tokens < stats.drafted_tokens - 10


def test_as_on_a_gpu_with_graphs_and_tokens_that_stay_on_the_device(files, monkeypatch):
    decoders, fed = [], []

    class Watched(GraphedDecoder):
        def forward(self, batch):
            fed.append(batch.feed is not None)
            return super().forward(batch)

    def on_torch(description, reader, *_):
        decoders.append(graphed_form(description, reader, kind=Watched))
        return decoders[-1]

    monkeypatch.setattr(loaded, "make_form", on_torch)
    started = start(files.base, vocab=len(PIECES), context_length=CONTEXT, speculation=False)
    asked = requests(started.adapters.load(files.adapter))
    plain, _ = answers(started.runner, asked)
    assert not any(fed)

    runner = FeedingRunner(decoders[-1], Sampler(Vocabulary(len(PIECES)), draw), started.adapters.slots)
    assert_same_within_rounding(answers(runner, asked)[0], plain)
    assert sum(fed) > 100
    runner.step_costs = FREE_ROWS
    drafted, stats = answers(runner, asked)
    assert_same_within_rounding(drafted, plain)
    assert stats.accepted_tokens > 100


def test_the_per_sequence_way_never_drafts(files):
    started = start(files.base, runner="per-sequence", context_length=CONTEXT)
    engine = Engine(started.runner, started.limits)
    engine.add(0, structs.replace(requests("")[-1], max_tokens=8))
    drain(engine)
    assert (engine.stats().steps, engine.stats().drafted_tokens) == (8, 0)
