"""A gateway that cannot keep up takes no more work."""

import asyncio
import time

import pytest

from tests.waiting import wait_until
from tokenport._access.reloading import in_background
from tokenport_gateway.core import lag
from tokenport_gateway.core.lag import Lag


@pytest.mark.parametrize(
    ("ticks", "overloaded"),
    [([30], False), ([0.15] * 50, False), ([0.3] * 5, True), ([0.8, 0] * 2, True), ([2] * 50 + [0] * 5, False)],
    ids=["one pause", "busy", "late", "late by turns", "caught up"],
)
def test_overload_is_lateness_that_lasts(ticks, overloaded):
    watched = Lag(lambda: 1000)
    for seconds_late in ticks:
        watched.note(seconds_late)
    assert watched.overloaded == overloaded


def test_long_turns_of_the_loop_are_noticed(monkeypatch):
    monkeypatch.setattr(lag, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(lag, "_LATE_SECONDS", 0.005)

    async def main():
        watched = Lag(lambda: 1000)
        async with in_background(watched.run()), asyncio.timeout(20):
            while not watched.overloaded:
                time.sleep(0.01)  # noqa: ASYNC251
                await asyncio.sleep(0)

    asyncio.run(main())


def test_new_work_gets_429_while_the_loop_is_late_and_probes_do_not(api, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lag, "_LATE_SECONDS", -1)
        assert api.chat().status == 200  # a lone caller is no overload
        patch.setattr(lag, "_FEW_REQUESTS", 0)
        wait_until(lambda: api.chat().status != 200)
        reply = api.chat(stream=True)
        assert (reply.refusal, reply.headers["retry-after"]) == ((429, "overloaded", None), "1")
        assert api.get("/health").status == 200
    wait_until(lambda: api.chat().status == 200)
