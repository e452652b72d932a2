"""The arithmetic of limits, on a clock that the test sets."""

import asyncio

import pytest

from tokenport._access.limiter import Limiter, RateLimited
from tokenport._access.reloading import in_background
from tokenport._access.stores import FolderStore
from tokenport._keys import Key


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def test_tokens_count_for_a_minute_and_a_refusal_says_how_long_to_wait():
    clock, key = Clock(), Key(name="a", tokens_per_minute=100)
    limiter = Limiter(clock=clock)

    def spend(tokens):
        lease = asyncio.run(limiter.admit(key, lambda: tokens))
        limiter.release(lease)
        limiter.release(lease)
        return lease.headers["x-ratelimit-remaining-tokens"]

    for tokens, left in (10, "100"), (60, "90"), (45, "30"):
        assert spend(tokens) == left
        clock.now += 10
    with pytest.raises(RateLimited) as caught:
        spend(1)
    assert caught.value.headers == {
        "retry-after": "40",  # the first ten leave sooner, but are not enough
        "x-ratelimit-limit-tokens": "100",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "50s",
    }
    clock.now += 39
    with pytest.raises(RateLimited):
        spend(1)
    clock.now += 1
    assert spend(1) == "55"


def test_a_burst_at_two_processes_never_passes_the_limit_and_a_dead_ones_places_come_back(tmp_path):
    clock, key = Clock(), Key(name="a/b", max_requests=3)
    one, other = (Limiter(FolderStore(tmp_path), clock) for _ in range(2))

    async def admitted(*limiters):
        outcomes = await asyncio.gather(*(each.admit(key, int) for each in limiters), return_exceptions=True)
        return sum(not isinstance(each, RateLimited) for each in outcomes)

    async def scenario():
        async with in_background(other.run()):
            async with in_background(one.run()):
                assert await admitted(*[one, other] * 10) == 3
            assert await admitted(other) == 0
            clock.now += 11
            assert await admitted(*[other] * 5) == 3

    asyncio.run(scenario())
