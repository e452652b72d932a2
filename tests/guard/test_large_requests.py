"""Requests that are large together: the bytes in flight, and the threads that read them."""

import asyncio
import gc
import json
import threading
from contextlib import ExitStack, closing

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.guard.stack import WAIT
from tests.rpc.calls import details
from tokenport._load import ByteBudget
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub
from tokenport_gateway.limits import HttpLimits
from tokenport_server.engine.messages import PromptRead, TokenMade
from tokenport_server.limits import RequestLimits
from tokenport_server.rpc import intake
from tokenport_server.rpc.offload import compute

MIB = 2**20
ANSWER = [PromptRead(0), TokenMade(0, 100, finish="length")]


def body(size):
    return json.dumps({"prompt": "a", "padding": "x" * (size - 100)}).encode()


def message(size):
    """A model server ignores fields that it does not know."""
    padding = pb.GenerateRequest(prompt="x" * (size - 100)).SerializeToString()
    return pb.GenerateRequest.FromString(pb.GenerateRequest(prompt="a").SerializeToString() + b"\xc2\x3e" + padding[1:])


def test_by_default_a_second_body_at_the_size_limit_is_refused_until_there_is_room(stack):
    stack.backend.holds, largest = True, body(HttpLimits().max_body_size)
    with stack.tiers() as tiers, ExitStack() as calls:
        first = calls.enter_context(closing(tiers.http.open("POST", "/v1/completions", largest)))
        held = stack.next_stream()
        stack.backend.holds = False
        refused = tiers.http.send("POST", "/v1/completions", largest)
        assert (refused.refusal, refused.headers["retry-after"]) == ((429, "overloaded", None), "1")
        assert tiers.http.send("POST", "/v1/completions", body(MIB)).status == 200
        stack.run(held.script.put(ANSWER))
        assert first.getresponse().status == 200
        assert tiers.http.send("POST", "/v1/completions", largest).status == 200


def test_bodies_count_as_they_come_and_not_as_they_are_declared(stack):
    with stack.tiers(limits=HttpLimits(max_total_body_size=MIB)) as tiers, ExitStack() as calls:
        for _ in range(3):
            calls.enter_context(closing(tiers.http.open("POST", "/v1/completions", b"{", {"Content-Length": MIB})))
        assert tiers.http.send("POST", "/v1/completions", body(MIB)).status == 200
        stack.next_stream()
        stack.backend.holds = True
        calls.enter_context(closing(tiers.http.open("POST", "/v1/completions", body(MIB))))
        stack.next_stream()
        assert tiers.http.send("POST", "/v1/completions", iter([body(MIB)])).status == 429  # chunked
        copied = {"prompt": ["a"] * 100, "stop": ["x" * 1000] * 10}
        assert tiers.http.send("POST", "/v1/completions", copied).status == 429


def test_large_grpc_requests_are_refused_until_there_is_room(stack):
    stack.backend.holds = True
    with (
        stack.tiers(rpc_limits=RequestLimits(max_total_rpc_size=MIB)) as tiers,
        grpc.insecure_channel(tiers.address) as channel,
    ):
        stub = InferenceServiceStub(channel)
        first, held = stub.Generate.future(message(MIB // 2)), stack.next_stream()
        stack.backend.holds = False
        for call in stub.Generate.future(message(MIB // 2)), stub.GenerateStream(message(MIB // 2)):
            assert (call.code(), details(call)[0]) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED")
        assert stub.Generate(message(MIB // 15)).choices
        stack.run(held.script.put(ANSWER))
        assert first.result().choices
        assert stub.Generate(message(MIB // 2)).choices
        assert b'status="OVERLOADED"} 2' in stack.run(tiers.rpc.scrape())


@pytest.mark.parametrize(("growth", "refused"), [(300 * MIB, 3), (100 * MIB, 0)])
def test_messages_that_are_still_arriving_are_given_up_once_they_take_too_much(stack, monkeypatch, growth, refused):
    samples, ticked, sent = [], threading.Event(), threading.Event()

    def memory_in_use():
        samples.append(growth if samples else 0)
        if len(samples) == 30:
            ticked.set()
        return MIB + samples[-1]

    def late():
        sent.wait(WAIT)
        yield pb.TokenizeRequest(prompt="a").SerializeToString()

    monkeypatch.setattr(intake, "_memory_in_use", memory_in_use)
    with stack.tiers() as tiers, grpc.insecure_channel(tiers.address) as channel:
        calls = [channel.stream_unary("/tokenport.v1.InferenceService/Tokenize").future(late()) for _ in range(6)]
        assert ticked.wait(WAIT)
        sent.set()
        reasons = [details(call)[0] for call in calls if call.exception()]
    assert reasons == ["OVERLOADED"] * refused


def test_large_requests_that_fail_do_not_pile_up_until_the_collector_runs_by_itself(stack):
    with stack.tiers() as tiers:
        gc.collect()
        gc.disable()
        try:
            before = intake._memory_in_use()
            assert {tiers.http.complete(prompt="x" * 4 * MIB).status for _ in range(20)} == {400}
            stack.run(asyncio.sleep(0.05))  # past a collection that is due
            assert intake._memory_in_use() - before < 20 * 4 * MIB
        finally:
            gc.enable()


def test_a_small_request_is_not_tokenized_behind_large_ones():
    async def scenario():
        go, started = threading.Event(), []
        large, small = pb.TokenizeRequest(prompt="x" * MIB), pb.TokenizeRequest(prompt="x" * 5000)
        waiting = [asyncio.create_task(compute(large, lambda: started.append(1) or go.wait(WAIT))) for _ in range(40)]
        try:
            assert await asyncio.create_task(compute(small, lambda: len(started))) <= 1
        finally:
            go.set()
            await asyncio.gather(*waiting)

    asyncio.run(scenario())


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(2**16 + 1, 2**22), min_size=1, max_size=40))
def test_a_budget_is_kept_and_given_back(sizes):
    budget = ByteBudget(2**23)
    for _ in range(2):
        with ExitStack() as shares:
            held = [size for size in sizes if shares.enter_context(budget.share()).hold(size)]
        assert held[0] == sizes[0]
        assert sum(held) <= 2**23
    with budget.share() as share:
        assert share.hold(2**30)
