"""The pool against several model servers, on real sockets."""

import asyncio
import functools
import socket
from contextlib import suppress

import pytest

import tokenport
from tests.replicas.synthetic import Fleet
from tests.waiting import until
from tokenport._pool import Pool, PoolOptions, members
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import Reason, RequestError
from tokenport_server.limits import RequestLimits

LONG = {"max_tokens": 40, "ignore_eos": True, "seed": 3, "n": 2, "logprobs": 1}


def with_fleet(test):
    """Runs a coroutine test, whose `model` argument becomes a Fleet of that model."""

    @functools.wraps(test)
    def run(model, **fixtures):
        async def main():
            async with Fleet(model) as fleet, asyncio.timeout(30):
                await test(fleet, **fixtures)

        asyncio.run(main())

    return run


@pytest.fixture(autouse=True)
def _quick_lookups(monkeypatch):
    monkeypatch.setattr(members, "_LOOK_UP_SECONDS", 0.05)


def request(prompt="Hi", **fields):
    return pb.GenerateRequest(prompt=prompt, **{"max_tokens": 1, **fields})


def refuse(reason):
    raise RequestError("No.", reason=reason)


async def lose_the_busy_one(*replicas):
    await until(lambda: any(replica.backend.steps == 0 for replica in replicas))
    (busy,) = [replica for replica in replicas if replica.requests]
    for replica in replicas:
        replica.backend.steps = 0 if replica is busy else float("inf")
    await busy.stop()
    return busy


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("streamed", [False, True])
@with_fleet
async def test_both_clients_go_on_at_another_replica(model, kind, streamed):
    replicas = [await model.add(steps=9), await model.add(steps=9)]
    addresses = [replica.address for replica in replicas]

    def blocking():
        with tokenport.Client(addresses) as client:
            return list(client.generate_stream("Hi", **LONG)) if streamed else client.generate("Hi", **LONG).choices

    async def ask():
        if kind == "sync":
            pieces = await asyncio.to_thread(blocking)
        else:
            async with tokenport.AsyncClient(addresses) as client:
                if streamed:
                    pieces = [piece async for piece in await client.generate_stream("Hi", **LONG)]
                else:
                    pieces = (await client.generate("Hi", **LONG)).choices
        choices = [[piece for piece in pieces if piece.index == index] for index in range(2)]
        return [("".join(p.text for p in own), [entry for p in own for entry in p.logprobs]) for own in choices]

    disturbed, lost = await asyncio.gather(ask(), lose_the_busy_one(*replicas))
    (other,) = set(replicas) - {lost}
    assert other.requests[0].choices[0]
    assert disturbed == await ask()


@with_fleet
async def test_a_call_waits_for_a_replica_with_its_fingerprint(model):
    first, resumes = await model.add(steps=5), []
    with socket.create_server(("127.0.0.1", 0)) as spare:
        later = f"127.0.0.1:{spare.getsockname()[1]}"
    options = PoolOptions(on_resume=lambda: resumes.append(1))
    async with Pool([first.address, later], options) as pool:
        answer = asyncio.create_task(pool.generate(request(**LONG)))
        await lose_the_busy_one(first)
        retrained = await model.add(later, fingerprint="other")
        await until(lambda: pool.ready)
        await asyncio.sleep(0.3)
        assert (answer.done(), retrained.requests, resumes) == (False, [], [])
        await model.add(first.address)
        assert ((await answer).usage.completion_tokens, resumes) == (80, [1])


@pytest.mark.parametrize(("options", "words"), [({"resume_seconds": 0.2}, "in time"), ({"max_resumes": 0}, "resumes")])
@with_fleet
async def test_a_call_that_nobody_takes_over_raises(model, options, words):
    only = await model.add(steps=5)
    async with Pool([only.address], PoolOptions(**options)) as pool:
        answer = asyncio.create_task(pool.generate(request(**LONG)))
        await lose_the_busy_one(only)
        with pytest.raises(tokenport.UnavailableError, match=words):
            await answer


@with_fleet
async def test_a_request_that_kills_its_replica_does_not_kill_them_all(model):
    replicas = [await model.add(steps=0) for _ in range(5)]
    for replica in replicas:
        replica.backend.on_request = functools.partial(
            asyncio.get_running_loop().call_later, 0.05, replica.backend.streams.lose
        )
    async with Pool([replica.address for replica in replicas], PoolOptions(max_resumes=2)) as pool:
        with pytest.raises(tokenport.UnavailableError):
            await pool.generate(request())
    assert sum(replica.backend.streams._lost for replica in replicas) == 3


@with_fleet
async def test_requests_go_by_model_and_the_list_is_the_union(model):
    replicas = [await model.add(name=name) for name in ("x", "y", "y")]
    async with Pool([replica.address for replica in replicas]) as pool:
        assert [listed.name for listed in await pool.models()] == ["x", "y"]
        for name, answerer in (("x", "x"), ("y", "y"), ("", "x")):
            assert {(await pool.generate(request(str(i), model=name))).accepted.model for i in range(20)} == {answerer}
        assert all(replica.requests for replica in replicas)
        with pytest.raises(tokenport.ModelNotFoundError, match="are: x, y"):
            await pool.generate(request(model="z"))


@with_fleet
async def test_two_pools_send_a_conversation_to_the_replica_that_has_its_prefix(model):
    addresses = [(await model.add()).address for _ in range(3)]
    async with tokenport.AsyncClient(addresses) as one, tokenport.AsyncClient(addresses[::-1]) as other:
        for number in range(8):
            turns = [{"role": "user", "content": f"{number} " * 30}]
            turns += [(await one.chat(turns, max_tokens=1)).message, {"role": "user", "content": "Go on."}]
            assert (await other.chat(turns, max_tokens=1)).usage.cached_tokens >= 48


@with_fleet
async def test_overload_is_offered_elsewhere(model):
    replicas, offers = [await model.add(), await model.add()], []
    async with Pool([r.address for r in replicas], PoolOptions(metadata=lambda: offers.append(1) or ())) as pool:
        replicas[0].backend.on_request = lambda: refuse(Reason.OVERLOADED)
        for number in range(20):
            await pool.generate(request(str(number)))
        assert (bool(replicas[0].requests), len(replicas[1].requests)) == (True, 20)
        replicas[1].backend.on_request = lambda: refuse(Reason.OVERLOADED)
        offers.clear()
        with pytest.raises(tokenport.TokenportError) as raised:
            await pool.generate(request())
        assert (raised.value.reason, len(offers)) == ("OVERLOADED", 2)


@pytest.mark.parametrize("bad", [request(temperature=-1), request("a" * 2000)], ids=["invalid", "too large"])
@with_fleet
async def test_a_request_at_fault_is_offered_once(model, bad):
    addresses, offers = [(await model.add(limits=RequestLimits(max_rpc_size=1000))).address for _ in range(2)], []
    async with Pool(addresses, PoolOptions(metadata=lambda: offers.append(1) or ())) as pool:
        offers.clear()
        with pytest.raises(tokenport.InvalidRequestError):
            await pool.generate(bad)
    assert len(offers) == 1


@with_fleet
async def test_a_unary_call_is_retried_elsewhere(model):
    broken, sound, refusals = await model.add(), await model.add(), []
    broken.catalog.use = lambda name: refusals.append(name) or refuse(Reason.UNAVAILABLE)
    async with Pool([broken.address, sound.address]) as pool:
        for _ in range(30):
            assert (await pool.call("Tokenize", pb.TokenizeRequest(prompt="a"))).token_ids
    assert refusals


@with_fleet
async def test_dns_is_followed_as_replicas_come_and_go(model):
    try:
        socket.create_server(("127.0.0.2", 0)).close()
    except OSError:
        pytest.skip("needs a second loopback address")
    old = await model.add(steps=5)
    new, records = await model.add(f"127.0.0.2:{old.port}", name="new"), ["127.0.0.1"]

    def resolve(host):
        assert host == "models.test"
        if not records:
            raise socket.gaierror
        return records

    async def served(*names):
        while True:
            with suppress(tokenport.UnavailableError):
                if tuple(listed.name for listed in await pool.models()) == names:
                    return
            await asyncio.sleep(0.02)

    async with Pool([f"models.test:{old.port}"], PoolOptions(resolve=resolve)) as pool:
        answer = asyncio.create_task(pool.generate(request(**LONG)))
        records = ["127.0.0.2", "127.0.0.1"]
        await served("m", "new")
        records = ["127.0.0.2"]
        await served("new")
        records = []
        await asyncio.sleep(0.2)
        assert (await pool.generate(request())).accepted.model == "new"  # a failed lookup changes nothing
        old.backend.steps = float("inf")
        assert (await answer).usage.completion_tokens == 80  # an open call outlives its record
        assert (len(old.requests), len(new.requests)) == (1, 1)


@with_fleet
async def test_a_call_resumes_through_a_proxy(model):
    first, second = await model.add(steps=5), await model.add()
    target, resumes = first, []

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        back_reader, back_writer = await asyncio.open_connection("127.0.0.1", target.port)
        await asyncio.gather(pump(reader, back_writer), pump(back_reader, writer))

    options = PoolOptions(mesh=True, resolve=pytest.fail, on_resume=lambda: resumes.append(1))
    async with (
        await asyncio.start_server(forward, "127.0.0.1", 0) as proxy,
        Pool([f"localhost:{proxy.sockets[0].getsockname()[1]}"], options) as pool,
    ):
        answer = asyncio.create_task(pool.generate(request(**LONG)))
        await until(lambda: first.backend.steps == 0)
        target = second
        await first.catalog.close()  # its connection stays open, as when only the engine has died
        assert (await answer).choices == (await pool.generate(request(**LONG))).choices
        assert (resumes, len(second.requests)) == ([1], 2)


@with_fleet
async def test_a_stream_that_is_dropped_is_cancelled(model):
    replica = await model.add(steps=3)
    async with tokenport.AsyncClient(replica.address) as client:
        await anext(await client.generate_stream("Hi", **LONG))
        await until(lambda: not replica.backend.engine.busy)


@pytest.mark.parametrize("kind", ["sync", "async"])
@with_fleet
async def test_a_client_that_is_dropped_disconnects(model, monkeypatch, kind):
    monkeypatch.setattr(members, "_RELIST_SECONDS", 0.05)
    address = (await model.add()).address
    client = tokenport.Client(address) if kind == "sync" else tokenport.AsyncClient(address)
    await (asyncio.to_thread(client.models) if kind == "sync" else client.models())
    (replica,) = client._pool._members.replicas
    await asyncio.sleep(0.2)
    assert not replica.closed
    del client
    await until(lambda: replica.closed)
