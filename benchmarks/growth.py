"""Checks that a request ten times the usual size costs about ten times as much, and no more.

Each request passes the real gateway, gRPC service, text layer and scheduler, in this one process. Only the model is
left out, so it needs no torch. Time is the processor's, less that of the smallest request. Memory is the peak of what
Python allocates. Neither covers a grammar's trial, which has a process and a time limit of its own.
"""

import asyncio
import gc
import itertools
import json
import threading
import time
import tracemalloc
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import click

from tokenport._pool import Pool
from tokenport_gateway.server import create_server, listen
from tokenport_server.backends.streams import Streams
from tokenport_server.backends.worker import Inbox, run_engine
from tokenport_server.catalog.catalog import Catalog
from tokenport_server.catalog.load_model import load_model
from tokenport_server.catalog.residency import Limits
from tokenport_server.engine import scheduler
from tokenport_server.engine.constraint import Grammars
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import Chunk, Outcome
from tokenport_server.files.locating import locate
from tokenport_server.options import EngineInfo, EngineOptions, ModelOptions
from tokenport_server.rpc.server import RpcServer

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer and template
_CONTEXT = 2**17
_WORD = 260  # the token that is always drawn: " the"
_MOST_GROWTH = 20  # linear is 10, and quadratic 100
_FLOORS = (0.005, 100_000)  # seconds and bytes: less than these is noise
_LINE = "The harbour opens at dawn, and the boats go out. "


def _object(size: int) -> dict[str, Any]:
    fields = {f"field_{i}": {"type": "string", "description": _LINE} for i in range(size)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def _tool(index: int) -> dict[str, Any]:
    return {"type": "function", "function": {"name": f"tool_{index}", "parameters": _object(3)}}


# A usual size, and what a body of any size has besides the simplest chat.
CASES: dict[str, tuple[int, Callable[[int], dict[str, Any]]]] = {
    "prompt lines": (600, lambda size: {"messages": _LINE * size}),
    "messages": (300, lambda size: {"messages": [{"role": "user", "content": _LINE}] * size}),
    "tools": (30, lambda size: {"tools": list(map(_tool, range(size)))}),
    "stop strings": (25, lambda size: {"stop": [f" the the end {i}" for i in range(size)], "max_tokens": 500}),
    "n": (12, lambda size: {"messages": _LINE * 100, "n": size, "max_tokens": 100}),
    "answer tokens": (2000, lambda size: {"max_tokens": size}),
    "streamed tokens": (2000, lambda size: {"max_tokens": size, "stream": True}),
    "schema fields": (100, lambda size: {"json_schema": _object(size)}),
    "prompts in a batch": (100, lambda size: {"prompt": [f"{i}. {_LINE}" for i in range(size)], "max_tokens": 16}),
}


class _NoModel:
    """A runner that draws one word, or else the first token that a grammar allows."""

    def forward(self, chunks: list[Chunk]) -> None:
        self._chunks = chunks

    def sample(self, masks: Mapping[int, bytes]) -> list[Outcome]:
        bits = {index: int.from_bytes(mask, "little") for index, mask in masks.items()}
        tokens = {index: (mask & -mask).bit_length() - 1 for index, mask in bits.items()}
        return [Outcome(tokens.get(i, _WORD) if chunk.logit_rows else None, []) for i, chunk in enumerate(self._chunks)]

    def release(self, sequence: Sequence) -> None:
        pass


class _Backend:
    """The real engine, in a thread."""

    def __init__(self, options: EngineOptions) -> None:
        self._inbox = Inbox()
        self._streams = Streams(self._inbox.put)
        self.generate = self._streams.open

    async def start(self) -> None:
        pass

    async def ready(self, vocabulary: Vocabulary) -> EngineInfo:
        loop, limits = asyncio.get_running_loop(), scheduler.Limits(_CONTEXT // 32, 64, 512, prefix_caching=True)
        engine = Engine(_NoModel(), limits, Grammars(vocabulary.pieces, vocabulary.end_tokens))
        arguments = engine, self._inbox, lambda step: loop.call_soon_threadsafe(self._streams.deliver, step)
        threading.Thread(target=run_engine, args=arguments, daemon=True).start()
        return EngineInfo(
            device="cpu",
            dtype="float32",
            runner="paged",
            context_length=_CONTEXT,
            vocab_size=vocabulary.size,
            kv_cache_tokens=_CONTEXT,
            kv_cache_bytes=0,
        )

    def stats(self) -> None:
        pass

    async def lost(self) -> None:
        await asyncio.Future()

    async def close(self) -> None:
        self._inbox.put(None)


@asynccontextmanager
async def _serving() -> AsyncIterator[aiohttp.ClientSession]:
    options = ModelOptions(name="none", engine=EngineOptions(path=str(locate(_MODEL, need="tokenizer"))))
    backend: Any = _Backend
    catalog = Catalog({options.name: lambda: load_model(options, backend)}, Limits(), preload=True)
    rpc, listener = RpcServer(catalog), listen("127.0.0.1", 0)
    port = await rpc.start("127.0.0.1:0")
    await catalog.start()
    gateway = create_server(Pool([f"127.0.0.1:{port}"]), [])
    serving = asyncio.create_task(gateway.serve([listener]))
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as session:
            yield session
    finally:
        gateway.should_exit = True
        await serving
        await catalog.close()
        await rpc.stop()


async def _cost(session: aiohttp.ClientSession, fields: dict[str, Any], serial: "itertools.count[int]") -> list[float]:
    """The least seconds of three tries, and the peak bytes of a fourth."""

    async def ask() -> float:
        text = json.dumps({"messages": _LINE, "max_tokens": 1} | fields)
        fresh = f"{next(serial):03}"  # so that no prefix or grammar is found in a cache
        body = text.replace("harbour", fresh).replace("field_0", f"field_a{fresh}").encode()
        gc.collect()
        began = time.process_time()
        async with session.post(
            "/v1/completions" if "prompt" in fields else "/v1/chat/completions", data=body
        ) as reply:
            if reply.status != 200:
                raise click.ClickException(await reply.text())
            await reply.read()
        return time.process_time() - began

    seconds = min([await ask() for _ in range(3)])
    tracemalloc.start()
    await ask()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [seconds, peak]


async def _run() -> list[str]:
    """The cases that grow too fast."""
    failed, serial = [], itertools.count()
    click.echo(f"{'':<20}{'size':>14}{'milliseconds':>16}{'growth':>8}{'megabytes':>16}{'growth':>8}")
    async with _serving() as session:
        least = (await _cost(session, {}, serial))[0], 0  # times add up, but peaks do not
        for name, (size, fields) in CASES.items():
            usual, large = [await _cost(session, fields(each), serial) for each in (size, 10 * size)]
            row = f"{name:<20}{size:>7}{10 * size:>7}"
            for base, small, big, floor, unit in zip(least, usual, large, _FLOORS, (1e3, 1e-6), strict=True):
                growth = max(big - base, floor) / max(small - base, floor)
                row += f"{small * unit:>8.1f}{big * unit:>8.1f}{growth:>8.1f}"
                failed += [name] if growth > _MOST_GROWTH else []
            click.echo(row)
    return failed


@click.command(help=__doc__)
def main() -> None:
    if failed := asyncio.run(_run()):
        raise click.ClickException(f"These grow more than {_MOST_GROWTH} times: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
