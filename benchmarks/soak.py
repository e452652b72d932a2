"""A gateway over two replicas at twice their capacity, with disconnects, bad requests and a kill every minute.

    python benchmarks/soak.py --minutes 10

The same replica is killed each time, so that the gateway and the other one can show a leak. Exits with 1 unless every
accepted request completed, the rest got 429, and KV blocks, memory and open files returned to their levels.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import time
from collections import Counter
from typing import Any

import aiohttp
from fleet import SMALL_MODEL, Fleet, Service

_PLACES = 8  # sequences in each replica's step, and requests in its queue
_TOKENS = 32
_FLAGS = (f"--max-sequences={_PLACES}", f"--max-queue={_PLACES}", "--threads=1", "--context-length=512")
_BAD: tuple[dict[str, Any], ...] = (
    {"temperature": -1},
    {"messages": []},
    {"n": 10**6},
    {"messages": "sea " * 2000},
    {"regex": "("},
)
_EXPECTED = {"completed", "429", "disconnected", "refused as bad"}
_MEMORY_SLACK_MB, _FILE_SLACK = 32, 4


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, f"{url}/v1/chat/completions"
        self._draw = random.Random(0)
        self.outcomes: Counter[str] = Counter()
        self.longest = 0.0

    async def one(self) -> None:
        draw = self._draw
        (kind,) = draw.choices(("good", "disconnect", "bad"), (8, 1, 1))
        body: dict[str, Any] = {
            "messages": f"Tell me about harbour {draw.randrange(10**6)}.",
            "max_tokens": _TOKENS,
            "min_tokens": _TOKENS,
            "stream": kind == "disconnect" or draw.random() < 0.7,
            "stream_options": {"include_usage": True},
            **draw.choice(({}, {}, {"logprobs": True}, {"regex": "[a-z ]+"}, {"stop": ["zzz"]})),
            **(draw.choice(_BAD) if kind == "bad" else {}),
        }
        began = time.monotonic()
        try:
            outcome = await self._send(kind, body)
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome = repr(error)
        self.outcomes[outcome] += 1
        self.longest = max(self.longest, time.monotonic() - began)

    async def _send(self, kind: str, body: dict[str, Any]) -> str:
        async with self._session.post(self._url, json=body) as response:
            if response.status == 429 and "Retry-After" in response.headers:
                return "429"
            if response.status != 200 or kind == "bad":
                return "refused as bad" if (kind, response.status) == ("bad", 400) else f"{kind}: {response.status}"
            if kind == "disconnect":
                await response.content.readline()
                response.close()
                return "disconnected"
            text = await response.text()
        if body["stream"]:
            if not text.endswith("data: [DONE]\n\n"):
                return f"broken: {text[-200:]}"
            text = text.split("\n\ndata: ")[-2]
        return "completed" if json.loads(text)["usage"]["completion_tokens"] == _TOKENS else "wrong usage"

    async def capacity(self, seconds: float) -> float:
        """Requests a second, with every place taken."""
        began = time.monotonic()

        async def keep_busy() -> None:
            while time.monotonic() < began + seconds:
                await self.one()

        await asyncio.gather(*(keep_busy() for _ in range(2 * _PLACES)))
        return (self.outcomes.total() - self.outcomes["429"]) / (time.monotonic() - began)

    async def flood(self, rate: float, seconds: float) -> None:
        began = due = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while (due := due + self._draw.expovariate(rate)) < began + seconds:
                await asyncio.sleep(due - time.monotonic())
                requests.create_task(self.one())


async def kill_every_minute(victim: Service, seconds: float) -> None:
    for _ in range(max(1, round(seconds / 60))):
        await asyncio.sleep(min(20, seconds / 3))
        victim.process.kill()
        victim.process.wait()
        victim.start()
        await asyncio.sleep(min(40, seconds / 3))


def levels(gateway: Service, survivor: Service) -> dict[str, float]:
    time.sleep(2)
    found = {"KV blocks in use": survivor.metric("tokenport_kv_blocks_used")}
    for name, service in (("gateway", gateway), ("replica", survivor)):
        found[f"{name} MB"] = sum(each.memory_info().rss for each in service.family()) / 1e6
        files = (each.num_handles() if os.name == "nt" else each.num_fds() for each in service.family())
        found[f"{name} open files"] = sum(files)
    return found


async def soak(gateway: Service, survivor: Service, victim: Service, seconds: float) -> list[str]:
    """Returns the conditions that failed."""
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=120)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        traffic = Traffic(session, gateway.url)
        capacity = await traffic.capacity(10)
        print(f"Capacity: {capacity:.1f} requests a second", flush=True)
        await traffic.flood(2 * capacity, 5)  # so that the levels include what full queues and caches need
        before = levels(gateway, survivor)
        await asyncio.gather(traffic.flood(2 * capacity, seconds), kill_every_minute(victim, seconds))
    gateway.wait_for("tokenport_gateway_ready_replicas", 2)
    after, resumes = levels(gateway, survivor), gateway.metric("tokenport_gateway_resumes_total")

    print(*(f"{count:>8,} {outcome}" for outcome, count in traffic.outcomes.most_common()), sep="\n")
    print(f"{resumes:>8,.0f} resumes; the longest request took {traffic.longest:.1f} s")
    failures = [f"Some requests ended as {outcome!r}." for outcome in traffic.outcomes.keys() - _EXPECTED]
    failures += [f"No request ended as {outcome!r}." for outcome in _EXPECTED - traffic.outcomes.keys()]
    failures += [] if resumes else ["No call was resumed."]
    for name, level in before.items():
        print(f"{name}: {level:,.0f} before, {after[name]:,.0f} after")
        most = level + _MEMORY_SLACK_MB if "MB" in name else level + _FILE_SLACK if "files" in name else 0
        failures += [f"{name} did not come back."] if after[name] > most else []
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    with Fleet() as fleet:
        survivor, victim = fleet.replicas(2, options.model, *_FLAGS)
        gateway = fleet.gateway([survivor.address, victim.address])
        failures = asyncio.run(soak(gateway, survivor, victim, options.minutes * 60))
    if failures:
        sys.exit("\n".join(failures))
    print("Every condition held.")


if __name__ == "__main__":
    main()
