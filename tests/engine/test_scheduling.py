"""What the scheduler saves, and in which order it works."""

import pytest

from tests.engine.simulation import GIVES_NAN, RAISES, SimulatedRunner, drain, expected_events, expected_scores, made
from tokenport_server.engine.budget import SCORED_ROWS
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import TokenRequest
from tokenport_server.engine.scheduler import Limits


def start(blocks=64, sequences=8, rows=512, prefix_caching=True):
    limits = Limits(blocks, sequences, rows, prefix_caching)
    runner = SimulatedRunner(limits)
    return Engine(runner, limits), runner


def request(prompt, max_tokens=1, n=1, **fields):
    return TokenRequest(prompt=prompt, max_tokens=max_tokens, choices={i: [] for i in range(n)}, **fields)


def cached_tokens(engine, prompt, **fields):
    engine.add(0, request(prompt, **fields))
    return drain(engine)[0][0].cached_tokens


def test_cached_tokens_are_exactly_those_not_computed():
    engine, runner = start()
    assert cached_tokens(engine, [1] * 100) == 0
    for prompt, cached in [([1] * 100, 96), ([1] * 96, 64), ([1] * 70 + [2] * 30, 64), ([2] + [1] * 99, 0)]:
        before = runner.rows
        assert cached_tokens(engine, prompt) == cached
        assert runner.rows - before == len(prompt) - cached


def test_an_answer_is_cached_for_the_next_turn():
    engine, _ = start()
    engine.add(0, request([1] * 20, max_tokens=50))
    answer = [event.token for event in made(drain(engine)[0])]
    assert cached_tokens(engine, [1] * 20 + answer + [2]) == 64


def test_no_prefix_is_shared_between_salts_or_with_caching_off():
    engine, _ = start()
    assert [cached_tokens(engine, [1] * 40, cache_salt=salt) for salt in (b"a", b"b", b"a")] == [0, 0, 32]
    engine, _ = start(prefix_caching=False)
    assert [cached_tokens(engine, [1] * 40) for _ in range(2)] == [0, 0]


def test_the_least_recently_used_prefix_is_evicted_first():
    engine, _ = start(blocks=4)
    for token in 1, 2, 3, 1, 4:
        cached_tokens(engine, [token] * 33)
    assert [cached_tokens(engine, [token] * 33) for token in (1, 3, 4, 2)] == [32, 32, 32, 0]


def test_new_blocks_are_handed_out_in_ascending_order():
    engine, runner = start()
    engine.add(0, request([1] * 70, max_tokens=2))
    engine.add(1, request([2] * 40, max_tokens=2))
    engine.step()
    assert [list(chunk.sequence.blocks) for chunk in runner.steps[0]] == [[0, 1, 2], [3, 4]]


def test_more_choices_than_fit_a_step_compute_their_prompt_once():
    engine, runner = start(sequences=4, rows=100)
    wide = request([1] * 321, max_tokens=3, n=20)
    engine.add(0, wide)
    events = drain(engine)[0]
    assert events[0].cached_tokens == 0
    assert runner.rows == 320 + 20 * 3
    assert all(made(events, choice) == expected_events(wide, choice) for choice in range(20))


def test_a_long_prompt_does_not_pause_a_running_stream():
    engine, _ = start(rows=16)
    engine.add(0, request([1], max_tokens=50))
    engine.step()
    engine.add(1, request([2] * 600))
    assert all([owner for owner, _ in engine.step()] == [0] for _ in range(30))


def test_a_long_prompt_is_not_starved_by_a_flood_of_short_ones():
    engine, _ = start(blocks=8)
    answered = set()
    for step in range(40):
        engine.add(step, request([2] * 250 if step == 5 else [1] * 30, max_tokens=5))
        answered |= {owner for owner, _ in engine.step()}
    assert 5 in answered


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preemption_changes_no_token(prefix_caching):
    engine, runner = start(blocks=6, prefix_caching=prefix_caching)
    requests = [request([token] * 10, max_tokens=120) for token in range(3)]
    for request_id, each in enumerate(requests):
        engine.add(request_id, each)
    events = drain(engine)
    assert runner.preemptions
    assert [made(events[i]) for i in range(3)] == [expected_events(each, 0) for each in requests]


def test_a_prompt_is_scored_in_slices_despite_a_prefix_hit():
    engine, runner = start(rows=2048)
    cached_tokens(engine, [1] * 600)
    scored = request([1] * 600, max_tokens=0, logprobs=0, score_prompt=True)
    engine.add(1, scored)
    engine.add(2, scored)
    events = drain(engine)
    assert events[1][0].scores == events[2][0].scores == expected_scores(scored)
    assert max(sum(chunk.logit_rows for chunk in step) for step in runner.steps) <= SCORED_ROWS + 1


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_prompt_that_is_preempted_halfway_keeps_its_scores(prefix_caching):
    engine, runner = start(blocks=6, rows=3, prefix_caching=prefix_caching)
    scored = request([2] * 120, logprobs=0, score_prompt=True)
    engine.add(0, request([1] * 30, max_tokens=80))
    engine.add(1, scored)
    assert drain(engine)[1][0].scores == expected_scores(scored)
    assert runner.preemptions


def test_a_sibling_reads_on_when_the_first_choice_is_cancelled():
    engine, _ = start(rows=40)
    scored = request([1] * 100, max_tokens=2, n=2, logprobs=0, score_prompt=True)
    engine.add(0, scored)
    engine.step()
    engine.cancel(0, 0)
    read, *rest = drain(engine)[0]
    assert (read.cached_tokens, read.scores) == (0, expected_scores(scored))
    assert rest == expected_events(scored, 1)


def test_cancelling_frees_blocks_before_the_next_step():
    engine, _ = start()
    engine.add(0, request([1] * 100, max_tokens=50, n=3))
    engine.step()
    engine.step()
    engine.cancel(0)
    assert engine.stats().blocks_used == 0
    assert not engine.busy


@pytest.mark.parametrize("prompt", [[1, RAISES], [1, GIVES_NAN], [1] * 3000])
def test_a_failing_request_ends_alone(prompt):
    engine, _ = start()
    innocent = request([1, 2], max_tokens=4)
    for request_id in range(5):
        engine.add(request_id, request(prompt, n=2) if request_id == 2 else innocent)
    events = drain(engine)
    failed = events.pop(2)
    assert [(event.choice, event.finish) for event in failed] == [(0, "error"), (1, "error")]
    assert "secret" not in failed[0].error
    assert [made(each) for each in events.values()] == [expected_events(innocent, 0)] * 4


def test_the_blocks_of_a_request_that_gave_nan_are_not_reused():
    engine, _ = start(rows=32)
    engine.add(0, request([1] * 64 + [GIVES_NAN]))
    drain(engine)
    assert cached_tokens(engine, [1] * 65) == 0
