"""How an engine's events reach their requests, when steps come faster than messages should."""

import asyncio
import random
from unittest.mock import Mock

import pytest

from tokenport_server.backends import streams as streams_module
from tokenport_server.backends.streams import Streams
from tokenport_server.backends.wire import Stepped
from tokenport_server.engine.messages import EngineStats, PromptRead, TokenMade, TokenRequest
from tokenport_server.errors import RequestError

pytestmark = pytest.mark.anyio
REQUEST = TokenRequest(prompt=[1], max_tokens=100, choices={0: []})


@pytest.fixture
def anyio_backend():
    return "asyncio"


def step(streams, *events):
    streams.deliver(Stepped(list(events), EngineStats()))


async def is_waiting(read):
    for _ in range(5):
        await asyncio.sleep(0)
    return not read.done()


def overload(monkeypatch, paced_rate):
    monkeypatch.setattr(streams_module, "_PROMPT_MESSAGES_A_SECOND", 1e-6)
    monkeypatch.setattr(streams_module, "_PACED_MESSAGES_A_SECOND", paced_rate)


@pytest.mark.parametrize(("tokens_a_second", "shares"), [(19_900, False), (30_000, True)])
async def test_tokens_share_messages_past_the_load_that_a_gateway_relays(monkeypatch, tokens_a_second, shares):
    monkeypatch.setattr(streams_module, "monotonic", lambda: now)
    streams, now, held = Streams(lambda _: None), 0, False
    first, *_ = (streams.open(REQUEST) for _ in range(256))
    for token in range(200):
        now += 256 / tokens_a_second
        step(streams, *((index, TokenMade(0, token)) for index in range(256)))
        read = asyncio.create_task(first.read())
        held |= await is_waiting(read)
        read.cancel()
    assert held == shares


class Crowd:
    """Ten streams on a clock that stands still. Each reader passes a message on at once, unless it is `stuck`."""

    def __init__(self):
        self.streams, self.stuck = Streams(lambda _: None), range(0)
        self.messages = [[] for _ in range(10)]
        self.readers = [asyncio.create_task(self._read(index, self.streams.open(REQUEST))) for index in range(10)]

    async def _read(self, index, stream):
        while True:
            self.messages[index].append([event.token for event in await stream.read()])
            if index in self.stuck:
                await asyncio.Future()

    async def settle(self):
        await is_waiting(self.readers[0])

    def step(self, token):
        step(self.streams, *((index, TokenMade(0, token)) for index in range(10)))

    async def steps(self, *tokens):
        for token in tokens:
            await self.settle()
            self.step(token)
        await self.settle()


@pytest.fixture
async def crowd(monkeypatch):
    monkeypatch.setattr(streams_module, "monotonic", lambda: 0)
    monkeypatch.setattr(streams_module, "_PACED_MESSAGES_A_SECOND", 1e-3)  # so tokens that are held stay so
    crowd = Crowd()
    yield crowd
    for reader in crowd.readers:
        reader.cancel()


@pytest.mark.parametrize(("stuck", "messages"), [(0, [[1], [2], [3]]), (5, [[1], [2], [3]]), (6, [[1]])])
async def test_below_that_load_tokens_wait_only_if_most_readers_are_behind(crowd, stuck, messages):
    crowd.stuck = range(stuck)
    await crowd.steps(1, 2, 3)
    assert crowd.messages[-1] == messages


async def test_tokens_wait_if_steps_come_faster_than_the_event_loop_sends_them(crowd):
    await crowd.settle()
    crowd.step(1)
    crowd.step(2)
    await crowd.steps(3)
    assert crowd.messages == [[[1, 2]]] * 10


async def test_readers_that_stay_stalled_hold_the_others_back_once(crowd, monkeypatch):
    monkeypatch.setattr(streams_module, "_PACED_MESSAGES_A_SECOND", 5000)
    crowd.stuck = range(9)
    await crowd.steps(1)
    monkeypatch.setattr(streams_module, "_PACED_MESSAGES_A_SECOND", 1e-3)
    await crowd.steps(2)
    while len(crowd.messages[-1]) < 2:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    await crowd.steps(3, 4)
    assert crowd.messages[-1] == [[1], [2], [3], [4]]


@pytest.mark.parametrize(("requests", "waits"), [(0, []), (3, [0.014]), (500, [0.258])])
async def test_new_requests_put_held_tokens_off_up_to_a_limit(crowd, monkeypatch, requests, waits):
    monkeypatch.setattr(streams_module, "_PACED_MESSAGES_A_SECOND", 5000)
    await crowd.settle()
    crowd.streams.open(REQUEST)  # nothing is held yet
    crowd.step(1)
    crowd.step(2)
    timers = []
    monkeypatch.setattr(asyncio.get_running_loop(), "call_later", lambda wait, _: timers.append(wait) or Mock())
    for _ in range(requests):
        crowd.streams.open(REQUEST)
    assert timers[-1:] == pytest.approx(waits)


@pytest.fixture
async def resting(monkeypatch):
    """Stream 0 has had a message, and no other is due for hours."""
    overload(monkeypatch, 1e-4)
    streams = Streams(lambda _: None)
    stream = streams.open(REQUEST)
    step(streams, (0, TokenMade(0, 1)))
    assert await stream.read() == [TokenMade(0, 1)]
    return streams, stream


async def test_tokens_that_come_too_soon_share_the_message_of_the_last(resting):
    streams, stream = resting
    step(streams, (0, TokenMade(0, 2)))
    read = asyncio.create_task(stream.read())
    step(streams, (0, TokenMade(0, 3)))
    assert await is_waiting(read)
    step(streams, (0, TokenMade(0, 4, finish="length")))
    assert not await is_waiting(read)
    assert [event.token for event in read.result()] == [2, 3, 4]


async def test_each_choice_counts_as_a_message(monkeypatch):
    overload(monkeypatch, 1e-3)
    monkeypatch.setattr(streams_module, "monotonic", lambda: now)
    streams, now = Streams(lambda _: None), 0
    stream = streams.open(REQUEST)
    step(streams, *((0, TokenMade(choice, 1)) for choice in (0, 0, 1, 1, 2)))
    await stream.read()
    now = 3000  # the time of three messages
    step(streams, *((0, TokenMade(choice, 2)) for choice in (0, 1, 2)))
    assert not await is_waiting(asyncio.create_task(stream.read()))
    now += 2000
    step(streams, (0, TokenMade(0, 3)))
    read = asyncio.create_task(stream.read())
    assert await is_waiting(read)
    read.cancel()


async def test_a_first_token_does_not_wait(resting):
    streams, stream = resting
    old, new = asyncio.create_task(stream.read()), asyncio.create_task(streams.open(REQUEST).read())
    step(streams, (0, TokenMade(0, 2)), (1, PromptRead(0)), (1, TokenMade(0, 9)))
    assert not await is_waiting(new)
    assert new.result() == [PromptRead(0), TokenMade(0, 9)]
    assert await is_waiting(old)
    old.cancel()


async def test_held_tokens_are_read_before_a_lost_engine_is_reported(resting):
    streams, stream = resting
    read = asyncio.create_task(stream.read())
    step(streams, (0, TokenMade(0, 2)))
    assert await is_waiting(read)
    streams.lose()
    assert await read == [TokenMade(0, 2)]
    with pytest.raises(RequestError, match="engine has stopped"):
        await stream.read()


@pytest.mark.parametrize("finish", ["error", "grammar_error"])
async def test_held_tokens_are_read_before_a_failure_and_not_with_it(resting, finish):
    streams, stream = resting
    held, failures = [TokenMade(0, 2), TokenMade(1, 3)], [TokenMade(choice, None, finish=finish) for choice in (0, 1)]
    step(streams, *((0, event) for event in held + failures))
    assert await stream.read() == held
    assert await asyncio.wait_for(stream.read(), 5) == failures


async def test_a_backlog_is_read_in_parts_to_its_end(resting):
    streams, stream = resting
    backlog = [TokenMade(0, token, finish="length" if token == 1999 else None) for token in range(2000)]
    step(streams, *((0, event) for event in backlog))
    parts = [await asyncio.wait_for(stream.read(), 5) for _ in range(4)]
    assert [event for part in parts for event in part] == backlog


@pytest.mark.parametrize("seed", range(5))
async def test_every_token_comes_in_order_though_no_later_step_does(seed, monkeypatch):
    overload(monkeypatch, 5000)
    rng, streams, tokens = random.Random(seed), Streams(lambda _: None), 30

    async def collect(stream):
        got = []
        while len(got) < tokens:
            got += [event.token for event in await stream.read()]
            await asyncio.sleep(rng.choice([0, 0.002]))
        return got

    readers = asyncio.gather(*(collect(streams.open(REQUEST)) for _ in range(20)))
    for token in range(tokens):
        finishes = rng.choices([None, "stop"], [9, 1], k=20)  # of one choice among several
        step(streams, *((index, TokenMade(0, token, finish=finish)) for index, finish in enumerate(finishes)))
        await asyncio.sleep(rng.choice([0, 0, 0.003]))
    assert await asyncio.wait_for(readers, 60) == [list(range(tokens))] * 20
