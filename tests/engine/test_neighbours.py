"""A large request holds up no small one, and small ones starve no large one."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.simulation import Overlapping, SimulatedRunner, drain, expected_events, made, rows_of
from tokenport_server.decoder.contract import CacheLayout
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import TokenRequest
from tokenport_server.engine.scheduler import Limits
from tokenport_server.options import EngineOptions
from tokenport_server.startup.capacity import plan_capacity

ON_A_CPU = Limits(blocks=256, sequences=64, rows=256)  # the defaults for 8,192 tokens, without the spare blocks
runners = pytest.mark.parametrize("kind", [SimulatedRunner, Overlapping])


class Run:
    def __init__(self, kind=SimulatedRunner, limits=ON_A_CPU):
        self.runner = kind(limits)
        self.engine, self.requests, self.events = Engine(self.runner, limits), [], []

    def add(self, length, max_tokens=1, n=1, token=None, **fields):
        """Prompts differ, unless they are given the same `token`."""
        prompt = [token or 1000 + len(self.requests)] * length
        request = TokenRequest(prompt=prompt, max_tokens=max_tokens, choices={i: [] for i in range(n)}, **fields)
        self.engine.add(len(self.requests), request)
        self.requests.append(request)
        self.events.append([])
        return len(self.requests) - 1

    def step(self, count=1):
        for _ in range(count):
            for owner, event in self.engine.step():
                self.events[owner].append(event)

    def is_answered(self, owner):
        request = self.requests[owner]
        return all(made(self.events[owner], choice) == expected_events(request, choice) for choice in request.choices)


@runners
@pytest.mark.parametrize("steps_before", [0, 1, 25])
def test_a_short_answer_is_made_in_small_steps_while_a_long_prompt_is_read(kind, steps_before):
    run = Run(kind)
    long = run.add(7000)
    run.step(steps_before)
    short = run.add(40, max_tokens=16)
    run.step(17)
    assert run.is_answered(short)
    assert not run.events[long]
    first, *later = map(rows_of, run.runner.steps[steps_before : steps_before + 16])
    assert first <= 40 + 32
    assert all(1 + 8 <= rows <= 1 + (32 if steps_before < 25 else 8) for rows in later)


def test_a_cpus_default_cache_has_room_for_a_short_answer_beside_the_longest_prompt():
    capacity = plan_capacity(EngineOptions(path=""), 8192, CacheLayout(1024), 2**33, gpu=False)
    run = Run(limits=Limits(capacity.blocks, capacity.sequences, capacity.rows))
    long = run.add(8190)
    run.step()
    short = run.add(40, max_tokens=16)
    run.step(17)
    assert run.is_answered(short)
    assert not run.events[long]


def test_a_long_prompt_fills_its_steps_when_alone_and_beside_old_streams():
    run = Run()
    run.add(2560)
    run.step(10)
    run.add(1, max_tokens=200)
    run.step(130)
    run.add(2550)
    run.step(10)
    assert {rows_of(step) for step in run.runner.steps[:10] + run.runner.steps[-10:]} == {256}


def test_shorter_prompts_are_read_first_even_from_behind_other_long_ones():
    run = Run()
    reading, *_ = [run.add(6000) for _ in range(30)]
    run.step(2)
    middling, short = run.add(600), run.add(40)
    run.step()
    assert run.is_answered(short)
    run.step(4)
    assert run.is_answered(middling)
    assert not run.events[reading]


def test_requests_that_come_together_read_a_long_shared_prompt_once():
    run = Run()
    for length in 2000, 1990, 2010:
        run.add(length, token=1)
    drain(run.engine)
    assert run.runner.rows < 2000 + 2 * 256


@runners
def test_a_short_request_passes_a_prompt_that_the_cache_cannot_hold_yet(kind):
    run = Run(kind)
    run.add(2000, max_tokens=1000)
    run.step(9)
    large, short = run.add(7000), run.add(40, max_tokens=8)
    run.step(9)
    assert run.is_answered(short)
    assert not run.events[large]


@runners
@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(st.sampled_from([2, 4, 16]), st.sampled_from([1, 3, 60]), st.booleans(), st.sampled_from([[b""], [b"", b"b"]]))
def test_a_prompt_that_needs_the_whole_cache_is_not_starved_by_those_that_pass_it(kind, places, tokens, same, tenants):
    run, tenant = Run(kind, Limits(blocks=12, sequences=places, rows=64)), itertools.cycle(tenants)
    run.add(10, max_tokens=20)
    run.step()
    large = run.add(380, max_tokens=2)
    for _ in range(150):
        run.add(40, tokens, token=1 if same else None, tenant=(name := next(tenant)), cache_salt=name)
        run.step()
    assert run.is_answered(large)
    assert any(run.events[large + 1 :])


@pytest.mark.parametrize("scored", [False, True])
def test_a_long_prompt_is_read_to_its_end_under_a_flood_that_fills_every_step(scored):
    run, fields = Run(), {"logprobs": 0, "score_prompt": True} if scored else {}
    long = run.add(700, **fields)
    run.step()
    for _ in range(60):
        for _ in range(4):
            run.add(70, **fields)
        run.step()
    assert run.is_answered(long)


@runners
@pytest.mark.parametrize("blocks", [256, 40], ids=["every place", "every block"])
def test_a_request_with_many_choices_gives_way_to_one_with_none_running(kind, blocks):
    run = Run(kind, Limits(blocks, sequences=32, rows=256))
    wide = run.add(5, max_tokens=50, n=48)
    run.step(30)
    short = run.add(60, max_tokens=8)
    run.step(12)
    assert run.is_answered(short)
    for owner, events in drain(run.engine).items():
        run.events[owner] += events
    assert run.is_answered(wide)
