"""The engine's process: its channel, and every way for either side to end."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.tiny_models import VOCAB, save_tiny_model
from tests.waiting import wait_until
from tokenport_server.backends import vitals
from tokenport_server.backends.process import ProcessBackend
from tokenport_server.engine.messages import Sampling, TokenMade, TokenRequest, Vocabulary
from tokenport_server.errors import MemoryShortage, Reason, RequestError, StartupError
from tokenport_server.options import EngineOptions

ENDLESS = 2**20
LOOPS = [asyncio.new_event_loop] + ([] if sys.platform == "win32" else [pytest.importorskip("uvloop").new_event_loop])
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Children get the stand-in model. The result waits until one is stuck, and returns its process."""
    pid_file = tmp_path / "pid"
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "stand_in"), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_PID", str(pid_file))

    def stuck_child():
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        return psutil.Process(int(pid_file.read_text()))

    return stuck_child


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run(path, scenario, loop_factory=None, neighbours=None, **options):
    async def main():
        backend = ProcessBackend(EngineOptions(path=str(path), **options), neighbours=neighbours)
        await backend.start()
        try:
            return await asyncio.wait_for(scenario(backend), 120)
        finally:
            await backend.close()

    with asyncio.Runner(loop_factory=loop_factory) as runner:
        return runner.run(main())


def request(prompt, max_tokens, n=1, **fields):
    return TokenRequest(prompt=prompt, max_tokens=max_tokens, choices={i: [] for i in range(n)}, **fields)


async def read_until(stream, done=lambda event: event.finish):
    events = []
    with contextlib.closing(stream):
        while not any(isinstance(event, TokenMade) and done(event) for event in events):
            events += await stream.read()
    return events


def test_a_real_model_answers_as_transformers_does(tmp_path):
    model = save_tiny_model(tmp_path, "gpt2")
    prompt = list(range(5, 75))
    greedy = request(prompt, 8, sampling=Sampling(temperature=0), logprobs=2, score_prompt=True)

    async def scenario(backend):
        info = await backend.ready(Vocabulary(VOCAB))
        first = await read_until(backend.generate(greedy))
        return info, first, await read_until(backend.generate(request(prompt, 0)))

    info, (read, *made), (read_again, ended) = run(tmp_path, scenario, device="cpu", dtype="float32")
    tokens = torch.tensor(prompt + [event.token for event in made])
    expected = model(tokens[None]).logits[0, :-1].log_softmax(-1)
    assert info.runner == "paged"
    assert tokens[70:].tolist() == expected[69:].argmax(-1).tolist()
    logprobs = [score.logprob for score in read.scores + [event.score for event in made]]
    assert logprobs == pytest.approx(expected.gather(1, tokens[1:, None]).flatten().tolist(), abs=1e-3)
    assert (read.cached_tokens, read_again.cached_tokens) == (0, 64)
    assert ended == TokenMade(0, None, finish="length")


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("loop_factory", LOOPS)
def test_requests_get_their_own_events_despite_stray_prints(loop_factory):
    async def scenario(backend):
        assert (await backend.ready(Vocabulary(77, pieces=(b"x" * 64,) * 2**14))).vocab_size == 77
        return await asyncio.gather(*(read_until(backend.generate(request([start], 3))) for start in (10, 20)))

    answers = run("counts", scenario, loop_factory)
    assert [[event.token for event in events[1:]] for events in answers] == [[11, 12, 13], [21, 22, 23]]


@pytest.mark.usefixtures("stand_in")
def test_stopping_and_closing_give_up_the_only_seat():
    async def scenario(backend):
        await backend.ready(Vocabulary(10))
        stream = backend.generate(request([0], ENDLESS, n=2))
        await stream.read()
        stream.stop(0)
        both = await read_until(stream, lambda event: event.choice == 1)
        stream.close()
        return both, await read_until(backend.generate(request([5], 1)))

    both, after = run("counts", scenario)
    assert not any(event.finish for event in both)
    assert after[-1].token == 6


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(("path", "message"), [("refuses", r"^No such model\.$"), ("exits", "status 3")])
def test_a_failed_load_is_a_startup_error(path, message):
    with pytest.raises(StartupError, match=message):
        run(path, lambda backend: backend.ready(Vocabulary(10)))


@pytest.mark.usefixtures("stand_in")
def test_a_cache_that_is_still_empty_keeps_its_memory_from_the_next_model_until_it_is_closed():
    neighbours = set()

    def ready(backend):
        return backend.ready(Vocabulary(10))

    async def load_another(backend):
        await ready(backend)
        await asyncio.to_thread(run, "second", ready, neighbours=neighbours)

    with pytest.raises(MemoryShortage):
        run("first", load_another, neighbours=neighbours, kv_cache_bytes=2**33)
    assert run("second", ready, neighbours=neighbours).device == "cpu"


@posix_only
def test_a_kill_while_loading_is_blamed_on_memory(stand_in):
    async def scenario(backend):
        stand_in().kill()
        await backend.ready(Vocabulary(10))

    with pytest.raises(StartupError, match=r"killed.*memory"):
        run("stuck loading", scenario)


def test_a_dead_engine_fails_open_and_new_requests(stand_in):
    async def scenario(backend):
        await backend.ready(Vocabulary(10))
        stream = backend.generate(request([1], 5))
        stand_in().kill()
        with pytest.raises(RequestError) as failure:
            await stream.read()
        assert failure.value.reason == Reason.UNAVAILABLE
        await backend.lost()
        stream.close()
        with pytest.raises(RequestError):
            backend.generate(request([1], 5))

    run("stuck in a step", scenario)


async def answer_or_loss(backend):
    await backend.ready(Vocabulary(10))
    watch = asyncio.create_task(backend.lost())
    try:
        return (await read_until(backend.generate(request([1], 1))))[-1].token
    except RequestError as error:
        return error.reason
    finally:
        watch.cancel()


@pytest.mark.usefixtures("stand_in")
def test_a_step_that_computes_for_longer_than_the_timeout_is_waited_for():
    assert run("slow", answer_or_loss, step_timeout=0.4) == 2


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("path", "device", "most_timeouts"),
    [("asleep in a step", "cpu", 10**6), ("stuck in a step", "cuda:0", 10**6), ("stuck in a step", "cpu", 3)],
)
def test_an_engine_that_is_frozen_or_spins_is_given_up(monkeypatch, path, device, most_timeouts):
    monkeypatch.setattr(vitals, "MOST_TIMEOUTS", most_timeouts)
    assert run(path, answer_or_loss, step_timeout=0.2, device=device) == Reason.UNAVAILABLE


def test_a_rank_that_spins_does_not_hide_one_that_is_frozen():
    seconds = itertools.count()
    assert not asyncio.run(vitals.Pulse(lambda: None, 0.02).lasts_until(asyncio.Event(), lambda: [next(seconds), 5]))
    assert next(seconds) == 4  # the pings of one timeout


def test_closing_ends_an_engine_that_is_still_loading(stand_in):
    async def scenario(backend):
        return stand_in()

    assert has_ended(run("stuck loading", scenario))


PARENT = """
import asyncio, signal, sys
from tokenport_server.backends.process import ProcessBackend
from tokenport_server.engine.messages import TokenRequest, Vocabulary
from tokenport_server.options import EngineOptions

async def main():
    assert "torch" not in sys.modules
    backend = ProcessBackend(EngineOptions(path=sys.argv[1]))
    await backend.start()
    await backend.ready(Vocabulary(10))
    await backend.generate(TokenRequest(prompt=[1], max_tokens=1, choices={0: []})).read()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits none
try:
    asyncio.run(main())
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("path", ["stuck loading", "stuck in a step"])
@pytest.mark.parametrize("ending", ["kill", pytest.param("ctrl-c", marks=posix_only)])
def test_a_busy_child_quietly_follows_its_parent(stand_in, path, ending):
    command = [sys.executable, "-c", PARENT, path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, process_group=0) as parent:
        try:
            child = stand_in()
            if ending == "ctrl-c":
                os.killpg(parent.pid, signal.SIGINT)
                parent.wait(30)
        finally:
            parent.kill()
        try:
            wait_until(lambda: has_ended(child))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        assert b"Traceback" not in parent.stderr.read()
