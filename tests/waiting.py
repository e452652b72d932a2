"""Waiting for what another thread or process brings about. The limit only keeps a failing test from hanging."""

import asyncio
import time

_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + _SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


async def until(condition):
    """`wait_until` on an event loop."""
    async with asyncio.timeout(_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
