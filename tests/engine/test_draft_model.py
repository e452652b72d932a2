"""A draft model, on runners whose tokens depend on what is really in their caches."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.simulation import (
    VOCABULARY,
    Drafting,
    DraftingAndOverlapping,
    SimulatedRunner,
    drain,
    expected_events,
    fingerprint,
    made,
)
from tests.engine.test_any_schedule import any_limits, requests
from tokenport_server.engine.draft_model import DraftModel
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import Sampling, Score, TokenRequest
from tokenport_server.engine.scheduler import Limits

LIMITS = Limits(blocks=200, sequences=32, rows=64)


class Small(SimulatedRunner):
    """It draws the large model's token, but for one in `wrong_every`. Garbage in its cache would make it wrong."""

    wrong_every, saw_garbage = 5, False

    def sample(self, masks):
        outcomes = super().sample(masks)
        for chunk, outcome in zip(self.steps[-1], outcomes, strict=True):
            if outcome.token is not None:
                tokens, request = chunk.sequence.tokens, chunk.sequence.request
                right = expected_events(replace_prompt(request, tokens, chunk.sequence.choice), chunk.sequence.choice)
                self.saw_garbage |= outcome.token != right[0].token
                wrong = not fingerprint(tokens) % self.wrong_every
                outcome.token, outcome.scores = (outcome.token + wrong) % VOCABULARY, [Score(-0.5, [])]
        return outcomes


def replace_prompt(request, tokens, choice):
    return TokenRequest(prompt=list(tokens), max_tokens=1, sampling=request.sampling, choices={choice: []})


def drafting_engine(limits=LIMITS, kind=Drafting, states=0, **fields):
    small = Small(Limits(limits.blocks, 8, limits.rows, states=states))
    model = DraftModel(small, limits.blocks, states, limits.rows, 10_000, VOCABULARY, step_cost=0.1, row_cost=0.01)
    return Engine(kind(limits), limits, draft_model=replace(model, **fields)), small


def request(seed=0, prompt=(1,) * 40, max_tokens=200):
    return TokenRequest(prompt=list(prompt), max_tokens=max_tokens, sampling=Sampling(seed=seed), choices={0: []})


def answer(engine, *asked):
    for number, each in enumerate(asked):
        engine.add(number, each)
    events = drain(engine)
    for number, each in enumerate(asked):
        for choice in each.choices if max(each.prompt) < 100 else ():
            assert made(events[number], choice) == expected_events(each, choice)
    return engine.stats()


@pytest.mark.parametrize("kind", [Drafting, DraftingAndOverlapping])
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(any_limits(), st.lists(requests(), min_size=1, max_size=4), st.sampled_from([0, 3, 25]))
def test_no_token_changes_and_the_small_model_reads_its_own_cache_right(kind, limits, asked, states):
    engine, small = drafting_engine(limits, kind, states)
    answer(engine, *asked)
    assert not small.saw_garbage
    assert not any(pool.used for pool in engine._stepping._drafter._model._cache.pools.values())


@pytest.mark.parametrize("kind", [Drafting, DraftingAndOverlapping])
@pytest.mark.parametrize("states", [0, 25])
def test_free_text_takes_under_half_of_the_steps_and_right_rows_are_not_read_twice(kind, states):
    engine, small = drafting_engine(kind=kind, states=states)
    stats = answer(engine, request())
    assert stats.steps < 100
    assert small.rows <= 40 + stats.steps + len(small.steps)


def test_a_busy_engine_never_runs_the_small_model():
    engine, small = drafting_engine(replace(LIMITS, rows=2048))
    answer(engine, *(request(max_tokens=20) for _ in range(24)))
    assert not small.steps


def test_a_model_that_is_always_wrong_is_soon_asked_only_now_and_then():
    engine, small = drafting_engine()
    small.wrong_every = 1
    answer(engine, request(max_tokens=400))
    assert 0 < len(small.steps) < 200


def test_a_long_prompt_is_not_read_for_a_short_answer_and_is_read_once_for_two():
    engine, small = drafting_engine()
    answer(engine, request(prompt=[1] * 1000, max_tokens=10))
    assert not small.steps
    answer(engine, request(prompt=[1] * 1000, max_tokens=60))
    first = small.rows
    answer(engine, request(prompt=[1] * 1000, max_tokens=60))
    assert first > 1000 > small.rows - first > 0


@pytest.mark.parametrize("fields", [{"context_length": 60}, {"vocab_size": 10}])
def test_the_small_model_is_given_nothing_that_it_cannot_take(fields):
    engine, small = drafting_engine(**fields)
    answer(engine, request())
    for chunk in (chunk for step in small.steps for chunk in step):
        assert chunk.end <= fields.get("context_length", 1000)
        assert chunk.end - chunk.start == 1 or max(chunk.sequence.tokens[: chunk.end]) < fields.get("vocab_size", 99)


def test_a_fault_in_the_small_model_costs_only_drafts(caplog):
    engine, small = drafting_engine()
    small.sample = lambda masks: 1 / 0
    answer(engine, request())
    assert "The draft model failed" in caplog.text
