"""Windows and recurrent states: what a sequence holds, and which prompts hit."""

from dataclasses import replace

import pytest

from tests.engine.simulation import COPIES, Drafting, Overlapping, SimulatedRunner, drain, expected_events, made
from tokenport_server.engine.blocks import Kind
from tokenport_server.engine.cache import window_blocks_needed
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import Sampling, TokenRequest
from tokenport_server.engine.scheduler import Limits

END = 50  # of a message; the simulated model draws it only as a copy
HYBRID = Limits(blocks=400, sequences=8, rows=256, states=12)
WINDOWED = Limits(blocks=400, sequences=8, rows=256, window=64, window_blocks=140)
both = pytest.mark.parametrize("limits", [HYBRID, WINDOWED], ids=["hybrid", "windowed"])


def request(prompt, max_tokens=1, choices=1, seed=0):
    return TokenRequest(
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=Sampling(seed=seed),
        choices={choice: [] for choice in range(choices)},
        stop_tokens=frozenset([END]),
    )


def ask(engine, asked):
    """The cached tokens, and the first choice's answer."""
    engine.add(0, asked)
    events = drain(engine)[0]
    for choice in asked.choices:
        assert made(events, choice) == expected_events(asked, choice)
    return events[0].cached_tokens, [event.token for event in made(events)]


def engine_of(limits, kind=SimulatedRunner):
    return Engine(kind(limits), limits)


@pytest.mark.parametrize("rows", [256, 8192])
def test_gemma_3_holds_under_a_third_of_a_long_prompt(rows):
    limits = Limits(blocks=1001, sequences=1, rows=rows, window=1024, window_blocks=window_blocks_needed(1024, rows))
    assert limits.blocks + 5 * limits.window_blocks < 6 * 1000 / 3  # five layers in six have the window
    assert ask(engine_of(limits), request([1] * 32_000, max_tokens=3))[0] == 0


def test_a_long_chunk_takes_the_window_blocks_that_are_free():
    limits = Limits(blocks=400, sequences=1, rows=8192, window=64, window_blocks=101)
    runner = SimulatedRunner(limits)
    ask(Engine(runner, limits), request([1] * 4000))
    assert [(chunk.end, chunk.logit_rows) for (chunk,) in runner.steps] == [(3200, 0), (4000, 1)]


@both
@pytest.mark.parametrize("kind", [SimulatedRunner, Drafting, Overlapping])
def test_the_next_turn_goes_on_from_the_answer(limits, kind):
    engine, prompt = engine_of(limits, kind), [1] * 200 + [END, 2, 3, 4]
    _, answer = ask(engine, request(prompt, max_tokens=100, seed=COPIES))
    assert ask(engine, request([*prompt, *answer, END] + [3] * 40))[0] == 288


@both
def test_a_turn_that_rewrites_the_answers_opening_goes_on_from_the_last_message(limits):
    engine, messages = engine_of(limits), [1] * 40 + [END] + [2] * 148 + [END]
    ask(engine, request(messages + [3] * 6, max_tokens=40))
    assert ask(engine, request(messages + [4] * 50))[0] == 160


@both
def test_a_second_chat_goes_on_from_the_system_prompt(limits):
    engine, system = engine_of(limits), [1] * 1000 + [END]
    ask(engine, request(system + [2] * 6000 + [END, 3]))
    assert ask(engine, request(system + [4] * 100 + [END, 3]))[0] == 992


def test_prompts_with_no_messages_hit_near_where_they_part_and_then_just_there():
    engine = engine_of(HYBRID)
    assert [ask(engine, request([1] * 1000 + [end] * 60))[0] for end in (2, 3, 4)] == [0, 928, 992]


@both
def test_choices_share_the_prompt(limits):
    runner = SimulatedRunner(limits)
    ask(Engine(runner, limits), request([1] * 200, choices=3))
    assert runner.rows == 200 + 2 * 8


def test_a_long_chat_leaves_few_snapshots():
    engine = engine_of(replace(HYBRID, states=100))
    ask(engine, request([1] * 500 + [END] + [2] * 1500 + [END] + [3] * 40, max_tokens=200))
    assert len(engine.scheduler.cache.pools[Kind.STATE].by_digest) == 4  # two messages, the prompt and the answer


def test_drafts_spare_a_hybrid_steps():
    runner = Drafting(HYBRID)
    engine = Engine(runner, HYBRID)
    ask(engine, request([1, 2, 3] * 10, max_tokens=100, seed=COPIES))
    assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens
    assert len(runner.steps) < 70


def test_a_request_that_the_window_blocks_cannot_hold_is_refused():
    engine = engine_of(replace(WINDOWED, window_blocks=3))
    engine.add(0, request([1] * 100))
    assert made(drain(engine)[0])[0].error == "The request needs 101 tokens; the KV cache holds 96."
