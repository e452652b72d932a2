"""A large reply leaves the event loop to others, and a reader that takes long over it is not cut off."""

import asyncio
import dataclasses
import json
import socket
import time
from contextlib import closing, contextmanager

import msgspec
import pytest

from tests.guard.stack import WAIT
from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.limits import HttpLimits
from tokenport_gateway.openai import logprobs
from tokenport_server.backends.streams import Streams
from tokenport_server.backends.wire import Stepped
from tokenport_server.engine.messages import PromptRead, Score, TokenMade
from tokenport_server.errors import RequestError
from tokenport_server.rpc.stall import impatient_writer
from tokenport_server.text.tokenizer import Tokenizer

SCORE = Score(-1.0, [(token, -2.0) for token in range(1000, 1020)])
LENGTH = 1500
ECHO = {"prompt": [100] * LENGTH, "echo": True, "logprobs": 20, "max_tokens": 1}


@pytest.fixture(autouse=True)
def long_context(stack, monkeypatch):
    info = msgspec.structs.replace(stack.model.info, context_length=2 * LENGTH)
    monkeypatch.setattr(stack, "model", dataclasses.replace(stack.model, info=info))


def echoed(n):
    return [PromptRead(0, [SCORE] * (LENGTH - 1)), *(TokenMade(i, 101 + i, SCORE, "length") for i in range(n))]


@contextmanager
def calls_by_turn(stack, monkeypatch, owner, name):
    """Counts a function's calls on the event loop, in each of its turns."""
    counts, function = [0], getattr(owner, name)

    def counted(*arguments):
        counts[-1] += asyncio._get_running_loop() is not None
        return function(*arguments)

    async def turn():
        while True:
            await asyncio.sleep(0)
            if counts[-1]:
                counts.append(0)

    monkeypatch.setattr(owner, name, counted)
    turning = asyncio.run_coroutine_threadsafe(turn(), stack.loop)
    try:
        yield counts
    finally:
        turning.cancel()


def answer(stack, tiers, path, body, events):
    stack.backend.holds = True
    with closing(tiers.http.open("POST", path, body)) as connection:
        script = stack.next_stream().script
        for start in range(0, len(events), 100):
            stack.run(script.put(events[start : start + 100]))
        return connection.getresponse().read()


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_is_written_a_slice_at_a_time_and_once_for_all_choices(stack, monkeypatch, stream):
    with stack.tiers() as tiers, calls_by_turn(stack, monkeypatch, logprobs, "_finite") as counts:
        text = answer(stack, tiers, "/v1/completions", ECHO | {"n": 3, "stream": stream}, echoed(3))
    assert max(counts) < LENGTH * 22 / 4
    assert LENGTH * 21 < sum(counts) < LENGTH * 23
    events = [line[6:] for line in text.splitlines() if line.startswith(b"data: {")] if stream else [text]
    parts = [choice for event in events for choice in json.loads(event)["choices"]]
    for index in range(3):
        own = [part for part in parts if part["index"] == index]
        columns = {name: [each for part in own for each in part["logprobs"][name]] for name in own[0]["logprobs"]}
        assert "".join(columns["tokens"][:LENGTH]) == own[0]["text"][: columns["text_offset"][LENGTH]]
        assert columns["token_logprobs"] == [None] + [-1.0] * LENGTH
        assert columns["text_offset"] == sorted(columns["text_offset"])
        assert [len(each or ()) for each in columns["top_logprobs"]] == [0] + [21] * LENGTH


def test_a_whole_chat_with_logprobs_is_written_a_slice_at_a_time(stack, monkeypatch):
    events = [PromptRead(0), *[TokenMade(0, 100, SCORE)] * (LENGTH - 1), TokenMade(0, 100, SCORE, "length")]
    body = {"messages": "a", "logprobs": True, "top_logprobs": 20}
    with stack.tiers() as tiers, calls_by_turn(stack, monkeypatch, logprobs, "_finite") as counts:
        reply = json.loads(answer(stack, tiers, "/v1/chat/completions", body, events))
    assert [len(entry["top_logprobs"]) for entry in reply["choices"][0]["logprobs"]["content"]] == [20] * LENGTH
    assert max(counts) < sum(counts) / 4


def test_the_model_server_spells_a_long_echo_off_its_loop(stack, monkeypatch):
    with stack.tiers() as tiers, calls_by_turn(stack, monkeypatch, Tokenizer, "piece") as counts:
        reply = json.loads(answer(stack, tiers, "/v1/completions", ECHO, echoed(1)))
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == LENGTH + 1
    assert 0 < max(counts) < LENGTH * 21 / 4


@pytest.mark.skipif(not hasattr(socket, "TCP_NOTSENT_LOWAT"), reason="needs TCP_NOTSENT_LOWAT")
def test_an_http_reader_that_is_slow_but_steady_is_not_cut_off(stack):
    stack.backend.holds = True
    with (
        stack.tiers(limits=HttpLimits(stall_seconds=1)) as tiers,
        closing(tiers.http.open("POST", "/v1/completions", ECHO | {"n": 30})) as connection,
    ):
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        stack.run(stack.next_stream().script.put(echoed(30)))
        response, start = connection.getresponse(), b""
        for _ in range(50):
            start += response.read(2**15)
            time.sleep(0.05)
        assert len(json.loads(start + response.read())["choices"]) == 30


class SlowReader:
    """A gRPC context whose caller takes three timeouts over each message."""

    async def write(self, event):
        await asyncio.sleep(0.15)


def test_a_grpc_reader_is_given_time_for_a_large_message():
    async def send(size):
        async with asyncio.timeout(WAIT), impatient_writer(SlowReader(), 0.05) as write:
            await write(pb.GenerateStreamResponse(echo={"text": "x" * size}))
            await write(pb.GenerateStreamResponse(delta={"text": "x"}))

    asyncio.run(send(2**24))
    with pytest.raises(RequestError, match="not read"):
        asyncio.run(send(100))


def test_a_caller_gets_the_tokens_that_came_together_with_a_failure(stack, monkeypatch):
    streams = Streams(lambda _: None)
    events = [PromptRead(0), TokenMade(0, 260), TokenMade(0, 260), TokenMade(0, None, finish="error")]

    def generate(request):
        stream = streams.open(request)
        streams.deliver(Stepped([(0, event) for event in events]))
        return stream

    monkeypatch.setattr(stack.backend, "generate", generate)
    with stack.tiers() as tiers:
        chunk, failure = tiers.http.complete(stream=True).chunks
    assert (chunk["choices"][0]["text"], failure["error"]["code"]) == (" the the", "internal")
