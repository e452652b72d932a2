"""Which grammars get a trial, and in which order."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from tests.text.matching import AS_TOKENS, PIECES
from tokenport_server.errors import RequestError
from tokenport_server.text import children as text_children
from tokenport_server.text.grammar import OutputFormat, build_grammar
from tokenport_server.text.trial import Trials, trial_processes

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def children(monkeypatch):
    """Each real trial's process. None is given its grammar until `Held.go` is set."""

    held, exchange = SimpleNamespace(go=threading.Event(), started=[], grammars=[]), text_children._exchange

    def late(child, question):
        held.started.append(child)
        held.grammars.append(question[0])
        held.go.wait(30)
        return exchange(child, question)

    monkeypatch.setattr(text_children, "_exchange", late)
    yield held
    held.go.set()


async def burst(children, count):
    trials = Trials(AS_TOKENS.tokens, len(PIECES), trial_processes())

    def check(word):
        grammar = build_grammar(AS_TOKENS, OutputFormat("choices", (word,)))
        return asyncio.create_task(trials.check(grammar, "output_format"))

    checks = [check(f"word{index}") for index in range(count)]
    while len(children.started) < 4:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return check, checks


async def leave(checks):
    for check in checks:
        check.cancel()
    await asyncio.wait(checks)


async def test_the_trials_of_a_caller_that_has_left_are_dropped_but_not_those_it_shared(children):
    check, checks = await burst(children, 120)
    sharer, other = check("word60"), check("another")
    await asyncio.sleep(0)
    running = list(children.started)
    await leave(checks)
    children.go.set()
    await asyncio.gather(sharer, other)
    assert len(children.started) == 4 + 2
    assert all(child.wait() for child in running)  # they were killed
    await check("word0")  # being dropped is no verdict


async def test_a_new_grammar_does_not_wait_for_a_whole_burst(children):
    check, checks = await burst(children, 120)
    other = check("another")
    await asyncio.sleep(0)
    children.go.set()
    await other
    await leave(checks)
    assert any("another" in grammar for grammar in children.grammars[: 4 + 8])


async def test_a_process_serves_until_it_dies_or_its_model_goes(children):
    children.go.set()
    trials = Trials(AS_TOKENS.tokens, len(PIECES), trial_processes())

    def check(kind, text):
        return trials.check(build_grammar(AS_TOKENS, OutputFormat(kind, (text,))), "output_format")

    def child_of(word):
        return next(child for child, text in zip(children.started, children.grammars, strict=True) if word in text)

    await check("choices", "first")
    with pytest.raises(RequestError, match="cannot be enforced"):
        await check("regex", "(")
    await check("choices", "third")
    child = child_of("first")
    assert child_of("third") is child
    child.kill()
    child.wait()
    await check("choices", "fourth")
    trials = None
    assert await asyncio.to_thread(child_of("fourth").wait, 30) is not None
