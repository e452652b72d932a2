"""What one caller gets while another asks for too much, from `tokenport serve` with no flags.

    python benchmarks/neighbours.py [ROW...]

It exits with 1 if a row misses its aim.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any

import aiohttp
import grpc
from fleet import SMALL_MODEL
from servers import Entrant, Server, started

from tokenport.v1 import inference_pb2 as pb

_SHORT = {"messages": "Name three rivers.", "max_tokens": 16, "ignore_eos": True}
_MIB = 2**20


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str = "s"
    aim: float | None = None


class Callers:
    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.server, self.session, self._random = server, session, random.Random()

    def prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(1000, 40_000), k=tokens)

    async def ask(self, body: dict[str, Any]) -> float:
        """The seconds until the whole reply has come."""
        began = time.perf_counter()
        async with self.session.post(f"/v1/{'chat/' * ('messages' in body)}completions", json=body) as reply:
            reply.raise_for_status()
            while await reply.content.readany():
                pass
        return time.perf_counter() - began

    async def live(self) -> float:
        began = time.perf_counter()
        async with self.session.get("/live", raise_for_status=True):
            return time.perf_counter() - began

    @asynccontextmanager
    async def stream(self, prompt_tokens: int) -> AsyncIterator[list[float]]:
        """A stream that flows from entering to leaving. Gives the times of its chunks."""
        body = {"prompt": self.prompt(prompt_tokens), "max_tokens": 4000, "ignore_eos": True, "stream": True}
        times: list[float] = []
        async with self.session.post("/v1/completions", json=body, raise_for_status=True) as reply:

            async def read() -> None:
                async for line in reply.content:
                    if line.startswith(b"data:"):
                        times.append(time.perf_counter())

            async with _meanwhile(read()):
                while not times:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                yield times
                times.append(time.perf_counter())


@asynccontextmanager
async def _meanwhile(*work: Coroutine[Any, Any, Any]) -> AsyncIterator[list[asyncio.Task[Any]]]:
    """Callers that hang up at the end of the block."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _sample(work: Awaitable[Any], probe: Callable[[], Awaitable[float]], pause: float) -> tuple[Any, list[float]]:
    """The result of some work, and a probe's figures for as long as it lasts."""
    task, figures = asyncio.ensure_future(work), []
    while not task.done():
        figures.append(await probe())
        await asyncio.wait([task], timeout=pause)
    return task.result(), figures


async def waiting(callers: Callers) -> list[Figure]:
    """A prompt of 7,000 tokens waits for a stream of 1,300 to leave the cache."""
    async with _meanwhile() as tasks:
        async with callers.stream(1300):
            tasks.append(asyncio.create_task(callers.ask({"prompt": callers.prompt(7000), "max_tokens": 1})))
            await asyncio.sleep(0.3)
            answers = [await asyncio.wait_for(callers.ask(_SHORT), 30) for _ in range(3)]
        began = time.perf_counter()
        _, later = await _sample(tasks[0], lambda: callers.ask(_SHORT), 4)
    return [
        Figure("The slowest short answer", max(answers + later), aim=3),
        Figure("The large prompt, once the stream has left", time.perf_counter() - began),
    ]


async def long_prompt(callers: Callers) -> list[Figure]:
    """A prompt of 7,000 tokens is read."""
    work = callers.ask({"prompt": callers.prompt(7000), "max_tokens": 1})
    seconds, answers = await _sample(work, lambda: callers.ask(_SHORT), 1.5)
    return [Figure(f"The slowest of {len(answers)} short answers", max(answers), aim=3), Figure("The prompt", seconds)]


async def huge_reply(callers: Callers) -> list[Figure]:
    """The echo of 1,000 tokens with 20 logprobs and n = 128, whole and then streamed."""
    body = {"echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    probes = []
    async with callers.stream(8) as times:
        for stream in False, True:
            work = callers.ask(body | {"prompt": callers.prompt(1000), "stream": stream})
            probes += (await _sample(work, callers.live, 0.02))[1]
    gap = max(later - earlier for earlier, later in pairwise(times))
    return [Figure("The slowest /live", max(probes), aim=0.7), Figure("A stream's longest gap", gap)]


async def schemas(callers: Callers) -> list[Figure]:
    """120 requests with new schemas come, and hang up after half a second."""

    def body() -> dict[str, Any]:
        name = f"field_{callers.prompt(2)}"
        schema = {"type": "object", "properties": {name: {"type": "boolean"}}, "required": [name]}
        return _SHORT | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    async with _meanwhile(*(callers.ask(body()) for _ in range(120))):
        await asyncio.sleep(0.5)
    return [Figure("An answer under a new schema", await callers.ask(body()), aim=2.5)]


async def bodies(callers: Callers) -> list[Figure]:
    """48 bodies of 31 MiB come at once."""
    body = json.dumps({"messages": "lorem ipsum " * (31 * _MIB // 12)}).encode()

    async def pieces() -> AsyncIterator[memoryview]:
        for start in range(0, len(body), _MIB):
            yield memoryview(body)[start : start + _MIB]

    async def send() -> object:
        headers = {"Content-Length": str(len(body))}
        async with callers.session.post("/v1/chat/completions", data=pieces(), headers=headers) as reply:
            return reply.status

    return await _flood(callers, send, 48)


async def messages(callers: Callers) -> list[Figure]:
    """24 gRPC requests of 60 MiB come at once, half of them on one connection."""
    request = pb.GenerateRequest(prompt="lorem ipsum " * (60 * _MIB // 12)).SerializeToString()

    own_connection = cycle((0, 1))

    async def send() -> object:
        options = [("grpc.use_local_subchannel_pool", next(own_connection)), ("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(str(callers.server.grpc_address), options) as channel:
            return (await channel.unary_unary("/tokenport.v1.InferenceService/Generate")(request).code()).name

    return await _flood(callers, send, 24)


async def _flood(callers: Callers, send: Callable[[], Awaitable[object]], count: int) -> list[Figure]:
    family = callers.server.family()

    async def megabytes() -> float:
        return sum(process.memory_info().rss for process in family) / 1e6

    before = await megabytes()
    outcomes, memory = await _sample(asyncio.gather(*(send() for _ in range(count))), megabytes, 0.01)
    counts = [Figure(f"Ended with {outcome}", number, "") for outcome, number in Counter(outcomes).items()]
    return [Figure("The server's growth", max(memory) - before, "MB", aim=1000), *counts]


ROWS = {row.__name__: row for row in (bodies, messages, schemas, huge_reply, long_prompt, waiting)}


async def _measure(server: Server, names: list[str]) -> bool:
    met = True
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        callers = Callers(server, session)
        await callers.ask(_SHORT)
        print(f"A short answer alone: {await callers.ask(_SHORT):.2f} s")
        for name in names:
            print(f"{name}: {ROWS[name].__doc__}", flush=True)
            for figure in await ROWS[name](callers):
                missed = figure.aim is not None and figure.value > figure.aim
                aim = f" ({'MISSES' if missed else 'within'} {figure.aim:g})" if figure.aim else ""
                print(f"    {figure.what}: {round(figure.value, 2):g} {figure.unit}{aim}", flush=True)
                met &= not missed
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--serve", default=SMALL_MODEL, metavar="'MODEL FLAGS'", help="arguments of tokenport serve")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()}")
    with started(Entrant("tokenport", options.serve, ours=True)) as server:
        met = asyncio.run(_measure(server, options.rows or list(ROWS)))
    sys.exit(not met)


if __name__ == "__main__":
    main()
