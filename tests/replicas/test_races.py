"""Failures, deadlines and cancellations that come at the worst moments of a call."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

import tokenport
from tests.replicas.test_pool import LONG, lose_the_busy_one, request, with_fleet
from tests.waiting import until
from tokenport._pool import Pool, PoolOptions
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.backends.streams import Streams

EVENTS = [
    pb.GenerateStreamResponse(accepted={"fingerprint": "f", "prompt_token_ids": [1]}),
    pb.GenerateStreamResponse(delta={"text": "a", "token_ids": [2], "finish_reason": pb.FINISH_REASON_STOP}),
    pb.GenerateStreamResponse(usage={"completion_tokens": 1}),
]


@pytest.mark.parametrize("sent", [0, 1, 2], ids=["before accepted", "before a token", "before the usage"])
@pytest.mark.parametrize(
    "ending",
    [(grpc.StatusCode.UNKNOWN, "Stream removed"), (grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2")],
    ids=["removed", "reset"],
)
def test_a_stream_that_a_proxy_ends_without_a_status_goes_on(sent, ending):
    calls = []

    async def generate(asked, context):
        calls.append(asked)
        if len(calls) == 1:
            for event in EVENTS[:sent]:
                await context.write(event)
            await context.abort(*ending)
        finished = any(choice.finished for choice in asked.resume.choices)
        for event in EVENTS[::2] if finished else EVENTS:
            await context.write(event)

    async def main():
        handler = grpc.unary_stream_rpc_method_handler(
            generate, pb.GenerateRequest.FromString, pb.GenerateStreamResponse.SerializeToString
        )
        service = grpc.method_handlers_generic_handler("tokenport.v1.InferenceService", {"GenerateStream": handler})
        server = grpc.aio.server(handlers=[service])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with Pool([f"127.0.0.1:{port}"], PoolOptions(mesh=True)) as pool:
                return await pool.generate(request(), seconds=20)
        finally:
            await server.stop(None)

    answer = asyncio.run(main())
    assert (answer.choices[0].text, answer.usage.completion_tokens, len(calls)) == ("a", 1, 2)


@with_fleet
async def test_a_call_goes_elsewhere_although_its_replica_stays_ready(model):
    replicas = [await model.add(steps=5), await model.add(steps=5)]
    async with Pool([replica.address for replica in replicas]) as pool:
        answer = asyncio.create_task(pool.generate(request(**LONG)))
        await until(lambda: any(replica.backend.steps == 0 for replica in replicas))
        idle, busy = sorted(replicas, key=lambda replica: len(replica.requests))
        idle.backend.steps = float("inf")
        busy.backend.streams.lose()
        busy.backend.streams = Streams(lambda _: None)  # it takes calls, as while one of several engines restarts
        await until(lambda: answer.done() or len(busy.requests) > 1)
        assert len(busy.requests) == 1
        assert (await answer).usage.completion_tokens == 80


@with_fleet
async def test_a_second_replica_is_lost_before_it_adds_a_token(model):
    replicas = [await model.add(steps=5) for _ in range(3)]
    async with Pool([replica.address for replica in replicas]) as pool:
        answer = asyncio.create_task(pool.generate(request(**LONG)))
        await until(lambda: any(replica.backend.steps == 0 for replica in replicas))
        for _ in range(2):
            for replica in replicas:
                replica.backend.steps = 0
            await until(lambda: any(replica.requests for replica in replicas))
            replicas.sort(key=lambda replica: len(replica.requests))
            await replicas.pop().stop()
        replicas[0].backend.steps = float("inf")
        assert (await answer).choices == (await pool.generate(request(**LONG))).choices
        assert replicas[0].requests[0].choices[0]


@with_fleet
async def test_a_deadline_ends_the_wait_for_another_replica(model):
    only = await model.add(steps=5)
    async with Pool([only.address], PoolOptions(resume_seconds=300)) as pool:
        answer = asyncio.create_task(pool.generate(request(**LONG), seconds=2))
        await lose_the_busy_one(only)
        with pytest.raises(tokenport.DeadlineExceededError):
            await answer


@with_fleet
async def test_a_call_that_is_cancelled_while_it_waits_is_not_resumed(model):
    only = await model.add(steps=5)
    async with Pool([only.address]) as pool:
        answer = asyncio.create_task(pool.generate(request(**LONG)))
        await lose_the_busy_one(only)
        await until(lambda: not pool.ready)
        answer.cancel()
        successor = await model.add(only.address)
        await until(lambda: pool.ready)
        await asyncio.sleep(0.3)
        assert (answer.cancelled(), successor.requests) == (True, [])


@with_fleet
async def test_a_stream_may_be_closed_while_its_reader_leaves_too(model):
    async with Pool([(await model.add(steps=0)).address]) as pool:
        generation = await pool.stream(request(**LONG))
        call = generation._call
        # The reader's thread runs at the moment when cancelling wakes it.
        generation._call = SimpleNamespace(cancel=lambda: call.cancel() and generation._leave())
        generation.cancel()
        assert (await generation.read(), generation in pool._members.replicas[0].calls) == (None, False)
