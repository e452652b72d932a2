"""A gateway that cannot keep up takes no more work."""

import asyncio
import time

from tests.replicas.cluster import wait_until
from tokenport_gateway.core import lag
from tokenport_gateway.core.lag import Lag


def test_one_long_pause_is_no_overload():
    watched = Lag()
    for seconds_late in (30, 0, 1, 1, 1):
        watched.note(seconds_late)
        assert not watched.overloaded
    watched.note(1)
    assert watched.overloaded
    watched.note(0)
    assert not watched.overloaded


def test_long_turns_of_the_loop_are_noticed(monkeypatch):
    monkeypatch.setattr(lag, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(lag, "_LATE_SECONDS", 0.005)

    async def main():
        async with (watched := Lag()).watching(), asyncio.timeout(20):
            while not watched.overloaded:
                time.sleep(0.01)  # noqa: ASYNC251
                await asyncio.sleep(0)

    asyncio.run(main())


def test_new_work_gets_429_while_the_loop_is_late_and_probes_do_not(api, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lag, "_LATE_SECONDS", -1)
        wait_until(lambda: api.chat().status != 200)
        reply = api.chat(stream=True)
        assert (reply.refusal, reply.headers["retry-after"]) == ((429, "overloaded", None), "1")
        assert api.get("/health").status == 200
    wait_until(lambda: api.chat().status == 200)
