"""Many calls whose deltas share one stream. Each must behave as it does on a stream of its own."""

import asyncio

import grpc
import pytest

import tokenport
from tests.replicas.test_pool import LONG, request, with_fleet
from tests.waiting import until
from tokenport._pool import Pool, PoolOptions, feed, generation
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub
from tokenport_server.limits import RequestLimits
from tokenport_server.rpc import feeds

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(autouse=True)
def batches(monkeypatch):
    """The numbers of the calls in each batch that a server has sent. Every call names a feed."""
    monkeypatch.setattr(generation, "_CALLS_WITHOUT_A_FEED", 0)
    sent, collect = [], feeds._Feed.collect

    async def noting(self):
        batch = await collect(self)
        sent.append(list(batch.calls))
        return batch

    monkeypatch.setattr(feeds._Feed, "collect", noting)
    return sent


def fed(*replicas):
    return Pool([replica.address for replica in replicas], PoolOptions(feeds=True))


async def answers(pool, count=12):
    asked = (request(f"Hi {index}", echo=True, **LONG) for index in range(count))
    return [(answer.echo, list(answer.choices)) for answer in await asyncio.gather(*map(pool.generate, asked))]


async def undisturbed(replica):
    async with Pool([replica.address]) as pool:
        return await answers(pool)


async def read_until_fed(call):
    while not call._feed_reader._on_feed:
        await call.read()


@with_fleet
async def test_a_step_travels_as_one_message_and_the_answers_are_the_same(model, batches):
    replica = await model.add()
    expected = await undisturbed(replica)
    assert not batches
    async with fed(replica) as pool:
        assert await answers(pool) == expected
        assert max(len(set(batch)) for batch in batches) > 1
        assert pool._members.replicas[0].feed.ended


@with_fleet
async def test_calls_resume_when_their_replica_is_lost(model, batches):
    lost, other = await model.add(), await model.add(steps=0)
    expected = await undisturbed(lost)
    async with fed(lost, other) as pool:
        asking = asyncio.create_task(answers(pool))
        await until(lambda: len(batches) > 3)
        await lost.stop()
        other.backend.steps = float("inf")
        assert await asking == expected


@with_fleet
async def test_calls_resume_when_only_their_feed_breaks(model, batches):
    replica = await model.add()
    expected, before = await undisturbed(replica), len(replica.requests)
    async with fed(replica) as pool:
        asking = asyncio.create_task(answers(pool))
        await until(lambda: len(batches) > 3)
        pool._members.replicas[0].feed._call.cancel()
        assert await asking == expected
    assert len(replica.requests) > before + len(expected)


@with_fleet
async def test_a_cancel_or_a_deadline_ends_its_own_call_and_no_other(model):
    replica = await model.add()
    async with fed(replica) as pool:
        cancelled, staying = [await pool.stream(request(**ENDLESS)) for _ in range(2)]
        await asyncio.gather(read_until_fed(cancelled), read_until_fed(staying))
        cancelled.cancel()
        assert await cancelled.read() is None
        with pytest.raises(tokenport.DeadlineExceededError):
            await pool.generate(request(**ENDLESS), seconds=0.2)
        await until(lambda: len(replica.backend.streams._open) == 1)
        assert (await staying.read()).HasField("delta")
        staying.cancel()
        await until(lambda: not replica.backend.engine.busy)


@with_fleet
async def test_a_slow_reader_goes_back_to_its_own_stream_and_loses_nothing(model, monkeypatch):
    monkeypatch.setattr(feed, "_MOST_UNREAD", 4)
    replica, asked = await model.add(), request(max_tokens=200, ignore_eos=True, seed=1)
    async with fed(replica) as pool:
        slow = await pool.stream(asked)
        (expected,) = (await pool.generate(asked)).choices
        await until(lambda: not replica.backend.engine.busy)
        assert 4 <= len(slow._feed_reader.unread) <= 8
        tokens = []
        while event := await slow.read():
            tokens += event.delta.token_ids
    assert tokens == expected.token_ids


@with_fleet
async def test_a_feed_that_is_not_read_holds_one_delta_and_cuts_its_call_off(model, monkeypatch):
    monkeypatch.setattr(feeds, "_MOST_UNCOLLECTED", 2)
    replica = await model.add(limits=RequestLimits(stall_seconds=1))
    async with grpc.aio.insecure_channel(replica.address) as channel:
        stub = InferenceServiceStub(channel)
        opened = stub.Feed()
        await opened.write(pb.FeedRequest(id="mine"))
        with pytest.raises(grpc.RpcError, match="not read"):
            async for _ in stub.GenerateStream(request(**ENDLESS), metadata=[("tokenport-feed", "mine/7")]):
                pass
        later = stub.GenerateStream(request(**LONG), metadata=[("tokenport-feed", "mine/8")])
        assert {event.WhichOneof("event") async for event in later} == {"accepted", "delta", "usage"}
        await opened.read()
        await opened.write(pb.FeedRequest())
        events = map(pb.GenerateStreamResponse.FromString, (await opened.read()).events)
        assert [event.WhichOneof("event") for event in events] == ["delta", "moved"]

        with pytest.raises(grpc.RpcError, match="an id of its own"):
            await stub.Feed(iter([pb.FeedRequest(id="mine")])).read()
        with pytest.raises(grpc.RpcError, match="a slash"):
            await stub.GenerateStream(request(), metadata=[("tokenport-feed", "mine")]).read()
        opened.cancel()


@with_fleet
async def test_a_server_that_refuses_the_feed_answers_on_each_calls_own_stream(model, monkeypatch):
    async def refuse(self, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED)

    monkeypatch.setattr(feeds.Feeds, "serve", refuse)
    replica = await model.add()
    async with fed(replica) as pool:
        assert await answers(pool) == await undisturbed(replica)
    assert len(replica.requests) == 24
