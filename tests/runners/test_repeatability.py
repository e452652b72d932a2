"""On the CPU's fused decoder, what else the engine does changes no bit of a seeded answer."""

from dataclasses import dataclass, field

import pytest
from msgspec import structs

from tests.engine.simulation import drain, made
from tests.runners.driving import start
from tests.runners.test_real_models import SMOLLM, TEXT, folder_of
from tests.text.samples import byte_level
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import PromptRead, Sampling, TokenRequest
from tokenport_server.engine.scheduler import Limits

ROOMY = Limits(blocks=16, sequences=8, rows=256)
MADE = 32


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)  # each with its logprob
    cached_tokens: int = 0
    most_running: int = 0
    preempted: bool = False


def request(first, end, seed, max_tokens=MADE):
    sampling = Sampling(seed=seed, temperature=1.2, top_p=0.95, repetition_penalty=1.1)
    prompt = byte_level().encode(TEXT)[first:end]
    return TokenRequest(prompt=prompt, max_tokens=max_tokens, sampling=sampling, choices={0: []}, logprobs=0)


def answer(engine, *earlier, ours=None):
    """Runs the request under test to its end. It comes last, so it is the one to give way."""
    ours, outcome = ours or request(0, 70, seed=7), Outcome()
    for number, each in enumerate([*earlier, ours]):
        engine.add(number, each)
    while engine.busy:
        for event in (event for number, event in engine.step() if number == len(earlier)):
            if isinstance(event, PromptRead):
                outcome.cached_tokens = event.cached_tokens
            else:
                outcome.tokens.append((event.token, event.score.logprob))
        outcome.most_running = max(outcome.most_running, len(engine.scheduler.running))
        outcome.preempted |= any(each.request is ours and each.made for each in engine.scheduler.waiting)
    return outcome


@pytest.fixture(scope="module")
def runner():
    started = start(folder_of(SMOLLM), vocab=byte_level().size, context_length=512)
    assert started.info.runner == "fused"
    assert started.capacity.blocks >= ROOMY.blocks
    return started.runner


@pytest.fixture(scope="module")
def alone(runner):
    tokens = answer(Engine(runner, ROOMY)).tokens
    assert len(tokens) == MADE
    return tokens


def test_in_a_busy_batch(runner, alone):
    others = [request(seed, 9 * seed, seed, max_tokens=10 + 5 * seed) for seed in range(1, 5)]
    outcome = answer(Engine(runner, Limits(blocks=16, sequences=8, rows=23)), *others)
    assert (outcome.most_running, outcome.cached_tokens) == (5, 0)
    assert outcome.tokens == alone


def test_after_a_prefix_hit(runner, alone):
    engine = Engine(runner, ROOMY)
    engine.add(0, request(0, 66, seed=1, max_tokens=1))
    engine.step()
    outcome = answer(engine)
    assert outcome.cached_tokens == 64
    assert outcome.tokens == alone


def test_after_preemption(runner, alone):
    outcome = answer(Engine(runner, Limits(blocks=6, sequences=8, rows=256)), request(1, 61, seed=1, max_tokens=45))
    assert outcome.preempted
    assert outcome.tokens == alone


def test_with_drafts_of_a_text_that_it_quotes(runner, monkeypatch):
    def quoted():
        engine, tokens = Engine(runner, ROOMY), byte_level().encode(TEXT)
        asked = request(0, 0, seed=7, max_tokens=20)
        sampling = Sampling(seed=7, temperature=0.6, frequency_penalty=0.1)
        engine.add(0, structs.replace(asked, prompt=tokens[:36] + tokens[:10], sampling=sampling, logprobs=3))
        return made(drain(engine)[0]), engine.stats().accepted_tokens

    drafted, accepted = quoted()
    assert accepted >= 10
    monkeypatch.setattr(runner, "step_costs", ())
    assert quoted() == (drafted, 0)
