"""Models with recurrent state, through the real engine. Whatever else it does, a seeded answer keeps its bits."""

from dataclasses import replace

import pytest
import torch
from msgspec import structs

from tests.decoder.cases import HYBRIDS, case_model
from tests.decoder.test_families import seeded
from tests.engine.simulation import drain, made
from tests.runners.driving import own_logprobs, random_tokens, start
from tests.runners.test_repeatability import answer
from tokenport_server.engine.drafts import Drafter
from tokenport_server.engine.loop import Engine

END = 2  # of a message
MADE = 40
PROMPT = random_tokens(70)


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request):
    return case_model(request.param)


@pytest.fixture(scope="module")
def started(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model.save_pretrained(folder)
    started = start(folder)
    assert started.info.runner == "fused"
    started.runner.step_costs = ()
    return started


def engine_of(started, **limits):
    return Engine(started.runner, replace(started.limits, **limits))


def alone(started, request):
    """This overwrites what another engine on the runner has cached."""
    return answer(engine_of(started, prefix_caching=False), ours=request).tokens


def tokens_of(outcome):
    return [token for token, _ in outcome]


def test_an_answer_has_the_logprobs_of_transformers_and_the_same_bits_after_preemption(started, model):
    ours = seeded(PROMPT, 7, MADE)
    outcome = answer(engine_of(started, blocks=6, rows=19), seeded(random_tokens(60, 1), 1, 45), ours=ours)
    assert outcome.preempted
    assert outcome.tokens == alone(started, ours)
    expected = own_logprobs(model, [PROMPT + tokens_of(outcome.tokens)])[-MADE:]
    torch.testing.assert_close(torch.tensor([logprob for _, logprob in outcome.tokens]), expected, atol=2e-3, rtol=0)


def test_each_choice_is_what_it_would_be_alone_and_the_prompt_is_read_once(started):
    engine = engine_of(started)
    engine.add(0, structs.replace(seeded(PROMPT, 7), choices={0: [], 1: [], 2: []}))
    events = drain(engine)[0]
    answers = [[(each.token, each.score.logprob) for each in made(events, index)] for index in range(3)]
    assert answers == [alone(started, structs.replace(seeded(PROMPT, 7), choices={index: []})) for index in range(3)]
    assert answers[0] != answers[1]
    assert engine.stats().step_tokens < 2 * len(PROMPT)


def test_a_rejected_draft_leaves_no_trace(started, monkeypatch):
    """Some drafts are right, and the others go wrong at every depth, across the end of a block too."""
    ours = seeded(PROMPT, 7, MADE)
    expected = alone(started, ours)
    text = PROMPT + tokens_of(expected)
    guesses = [token + (place % 7 == 5 or place % 11 == 0) for place, token in enumerate(text)]

    def propose(_, chunks):
        return [(chunk, guesses[chunk.end : min(chunk.end + 4, len(text) - 1)]) for chunk in chunks if chunk.logit_rows]

    monkeypatch.setattr(Drafter, "propose", propose)
    engine = engine_of(started)
    assert answer(engine, ours=ours).tokens == expected
    assert 10 < engine.stats().accepted_tokens < engine.stats().drafted_tokens - 10
    after = seeded([*text, 9], 3)
    hit = answer(engine, ours=after)
    assert (hit.cached_tokens, hit.tokens) == (96, alone(started, after))
    assert engine.stats().states_used == 0


def test_an_answer_is_resumed_on_an_engine_that_never_saw_it(started):
    ours = seeded(PROMPT, 7, MADE)
    expected = alone(started, ours)
    resumed = answer(engine_of(started), ours=structs.replace(ours, choices={0: tokens_of(expected[:15])}))
    assert resumed.tokens == expected[15:]


def test_a_next_turn_and_a_chat_with_the_same_system_prompt_hit_the_prefix_cache(started):
    def chat(*messages):
        prompt = [token for message in messages for token in (*message, END)] + [5, 6]
        return structs.replace(seeded(prompt, 7, MADE), stop_tokens=frozenset({END}))

    engine, system, question = engine_of(started), random_tokens(200, 1), random_tokens(70, 2)
    reply = tokens_of(answer(engine, ours=chat(system, question)).tokens)
    later = [
        (chat(system, question, [5, 6, *reply], random_tokens(20, 3)), (272 + 1 + len(reply)) // 32 * 32),
        (chat(system, question, [7, *reply], random_tokens(20, 3)), 256),  # the template rewrote the answer's opening
        (chat(system, random_tokens(50, 4)), 192),
    ]
    outcomes = [answer(engine, ours=request) for request, _ in later]
    assert [each.cached_tokens for each in outcomes] == [cached for _, cached in later]
    assert [each.tokens for each in outcomes] == [alone(started, request) for request, _ in later]
