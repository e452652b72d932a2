"""Which grammars get a trial, and in which order."""

import asyncio
import json
import subprocess
import threading

import pytest

from tests.text.matching import AS_TOKENS, PIECES
from tokenport_server.text.grammar import OutputFormat, build_grammar
from tokenport_server.text.trial import Trials

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def children(monkeypatch):
    """Each real trial's process. None is given its grammar until `Held.go` is set."""

    class Held(subprocess.Popen):
        go, started = threading.Event(), []

        def communicate(self, job=None, timeout=None):
            self.grammar = json.loads(job)["grammar"] if job else ""
            self.started.append(self)
            self.go.wait(30)
            return super().communicate(job, timeout)

    monkeypatch.setattr(subprocess, "Popen", Held)
    yield Held
    Held.go.set()


async def burst(children, count):
    trials = Trials(AS_TOKENS.tokens, len(PIECES))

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
    assert any("another" in child.grammar for child in children.started[: 4 + 8])
