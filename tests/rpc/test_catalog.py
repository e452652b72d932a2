"""The catalog on a real event loop. Each load ends when and how the test says."""

import asyncio
import functools
from types import SimpleNamespace

import pytest

from tokenport_server.catalog.catalog import Catalog
from tokenport_server.catalog.residency import Limits
from tokenport_server.errors import MemoryShortage, Reason, RequestError, StartupError


class Host:
    def __init__(self, names, preload=False, **limits):
        self._loads = asyncio.Queue()
        loaders = {name: functools.partial(self._load, name) for name in names}
        self.catalog = Catalog(loaders, Limits(**limits), preload)

    async def _load(self, name):
        self._loads.put_nowait((name, outcome := asyncio.Future()))
        return await outcome

    async def finish_load(self, name, error=None):
        loading, outcome = await self._loads.get()
        assert loading == name
        if error:
            return outcome.set_exception(error)
        ended = asyncio.Event()

        async def close():
            ended.set()

        outcome.set_result(SimpleNamespace(name=name, parent="", backend=SimpleNamespace(lost=ended.wait, close=close)))
        return ended

    def ask(self, name, until=None):
        async def request():
            async with self.catalog.use(name) as model:
                if until:
                    await until.wait()
                return model.name

        return asyncio.create_task(request())

    async def states(self):
        await asyncio.sleep(0.02)
        return [listing.state.name for listing in self.catalog.listings()]


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 20)))


@on_a_loop
async def test_one_load_serves_all_callers_although_the_first_has_left():
    host = Host("ab")
    first, *others = [host.ask(name) for name in ("a", "", "a")]
    assert await host.states() == ["LOADING", "UNLOADED"]
    first.cancel()
    await host.finish_load("a")
    assert await asyncio.gather(*others) == ["a", "a"]


@on_a_loop
async def test_a_swap_waits_for_the_open_request_and_later_ones_wait_their_turn():
    host, done = Host("ab", max_loaded=1), asyncio.Event()
    long = host.ask("a", until=done)
    ended = await host.finish_load("a")
    await host.states()
    other, late = host.ask("b"), host.ask("a")
    assert await host.states() == ["LOADED", "UNLOADED"]
    assert (ended.is_set(), late.done()) == (False, False)
    done.set()
    await host.finish_load("b")
    assert ended.is_set()
    await host.finish_load("a")
    assert await asyncio.gather(long, other, late) == ["a", "b", "a"]


@on_a_loop
async def test_a_failed_load_tells_its_callers_the_cause_but_no_path_and_harms_no_other_model(caplog):
    host = Host("ab")
    broken, sound = host.ask("a"), host.ask("b")
    await host.finish_load("a", StartupError("/secret/place is cut short."))
    await host.finish_load("b")
    for request in (broken, host.ask("a")):  # the second is refused without another try
        with pytest.raises(RequestError, match=r"'a' could not be loaded.*is cut short") as caught:
            await request
        assert (caught.value.reason, "secret" in str(caught.value)) == (Reason.MODEL_LOAD_FAILED, False)
    assert (await sound, await host.states(), host.catalog.serving) == ("b", ["FAILED", "LOADED"], True)
    assert caplog.text.count("/secret/place is cut short.") == 1


@on_a_loop
async def test_too_little_memory_unloads_another_model_and_fails_no_request():
    host = Host("ab")
    requests = [host.ask("a"), host.ask("b")]
    await host.finish_load("a")
    await host.finish_load("b", MemoryShortage("The weights take 9 GiB."))
    await host.finish_load("b")
    assert (await asyncio.gather(*requests), await host.states()) == (["a", "b"], ["UNLOADED", "LOADED"])


@on_a_loop
async def test_an_idle_model_is_unloaded():
    host = Host("a", idle_seconds=0.01)
    request = host.ask("a")
    await (await host.finish_load("a")).wait()
    assert (await request, await host.states(), host.catalog.serving) == ("a", ["UNLOADED"], True)


@on_a_loop
async def test_unloading_on_demand_waits_for_the_open_request():
    host, done = Host("a"), asyncio.Event()
    request = host.ask("a", until=done)
    await host.finish_load("a")
    await host.states()
    unloading = asyncio.create_task(host.catalog.unload("a"))
    assert await host.states() == ["LOADED"]
    done.set()
    assert ((await unloading).state.name, await request) == ("UNLOADED", "a")


@on_a_loop
async def test_the_only_model_does_not_serve_until_its_lost_engine_is_back():
    host = Host("a", preload=True)
    starting = asyncio.create_task(host.catalog.start())
    ended = await host.finish_load("a")
    await starting
    ended.set()
    await host.states()
    assert not host.catalog.serving
    with pytest.raises(RequestError) as caught:
        await host.ask("a")
    assert caught.value.reason == Reason.UNAVAILABLE
    await host.finish_load("a")
    assert (await host.states(), await host.ask("a")) == (["LOADED"], "a")


@on_a_loop
async def test_closing_ends_every_engine_and_every_wait():
    host = Host("ab")
    served, waiting = host.ask("a"), host.ask("b")
    ended = await host.finish_load("a")
    await served
    await host.catalog.close()
    assert ended.is_set()
    with pytest.raises(RequestError, match="shutting down"):
        await waiting
