"""What a gateway costs, over a backend that makes tokens out of nothing.

    python benchmarks/gateway.py --streams 2000 --rate 10

Each token is one delta and one chunk, unless the gateway falls behind. The gateway gets a core for each worker, and
the backend and the readers share the rest. If those cannot keep the rate up, go by the gateway's CPU time for a chunk.

Exits with 1 unless every stream flows, a core relays 20,000 chunks a second, the first token comes under 2 ms later,
and each worker stays under 200 MB.

With --keys, it compares a gateway that has named keys and limits with one that has no keys. Both run at once on one
core, with half of the streams each, so that a noisy host slows them alike. It exits with 1 if keys cost over 5%.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import operator
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, cast

import grpc
import psutil
from aiohttp.test_utils import unused_port
from fleet import Fleet, Service
from grpc_health.v1 import health, health_pb2_grpc

from tokenport._pool import CHANNEL_OPTIONS
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub
from tokenport_server.rpc.feeds import Feeds

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run

_LEAST_CHUNKS_A_SECOND, _MOST_ADDED_MS, _MOST_MB = 20_000, 2, 200
_LEAST_SHARE_WITH_KEYS, _KEYS = 0.95, 100
_STAMP = re.compile(rb'"content":"([\d.]+)"')


def _event(**fields: Any) -> pb.GenerateStreamResponse:
    return pb.GenerateStreamResponse(**fields)


async def _backend(port: int, rate: float, streams: int) -> None:
    """All streams get a token at each step, as from an engine, except the first, which comes at once.

    Steps begin once all are open, or the first would have a backlog before the last had connected.
    """
    step, all_open, endless, feeds = asyncio.Event(), asyncio.Event(), itertools.count(1), Feeds()
    accepted, usage = _event(accepted={"model": "synthetic", "fingerprint": "f"}), _event(usage={"prompt_tokens": 1})
    delta = _event(delta={"text": "0", "token_ids": [1]})

    async def generate(request: pb.GenerateRequest, context: Any) -> None:
        with feeds.writer(context) as stream:
            await stream.write(accepted)
            if request.max_tokens > 1 and next(endless) == streams:
                all_open.set()
            for made in range(request.max_tokens):
                if made:
                    await step.wait()
                await stream.write(delta)
            await stream.write(usage)

    async def feed(_: object, context: Any) -> None:
        await feeds.serve(context)

    server = grpc.aio.server(options=[("grpc.http2.max_ping_strikes", 0)])
    encode = operator.methodcaller("SerializeToString")
    handlers = {
        "GenerateStream": grpc.unary_stream_rpc_method_handler(generate, pb.GenerateRequest.FromString, encode),
        "Feed": grpc.stream_stream_rpc_method_handler(feed, pb.FeedRequest.FromString, encode),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("tokenport.v1.InferenceService", handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    due, parent = time.monotonic(), multiprocessing.parent_process()
    while parent and parent.is_alive():
        due = max(due + 1 / rate, time.monotonic())
        await asyncio.sleep(due - time.monotonic())
        delta = _event(delta={"text": f"{time.monotonic():.6f}", "token_ids": [1]})
        if all_open.is_set():
            step.set()
            step.clear()


def _serve_backend(port: int, rate: float, streams: int) -> None:
    run(_backend(port, rate, streams))


def _post(tokens: int) -> bytes:
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": tokens})
    headers = f"Host: localhost\r\nAuthorization: Bearer sk-{random.randrange(_KEYS)}\r\nContent-Length: {len(body)}"
    return f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


class _Reader(asyncio.Protocol):
    """Only counts, since a real client would cost more than the gateway."""

    def __init__(self) -> None:
        self.chunks = 0
        self.last = b""
        self.last_at = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(_post(10**9))

    def data_received(self, data: bytes) -> None:
        self.chunks += data.count(b'"content"')
        self.last, self.last_at = data, time.monotonic()


async def added_latency(gateway: Service, backend: str, rounds: int = 500) -> tuple[float, float]:
    """Median milliseconds to the first token on an open connection: straight to the backend, and by the gateway."""
    direct, relayed = [], []
    reader, writer = await asyncio.open_connection(*gateway.address.split(":"))
    async with grpc.aio.insecure_channel(backend, CHANNEL_OPTIONS) as channel:
        stub = InferenceServiceStub(channel)
        for _ in range(rounds):
            began = time.perf_counter()
            async for event in stub.GenerateStream(pb.GenerateRequest(max_tokens=1)):
                if event.HasField("delta"):
                    direct.append(time.perf_counter() - began)
            began = time.perf_counter()
            writer.write(_post(1))
            await reader.readuntil(b'"content"')
            relayed.append(time.perf_counter() - began)
            await reader.readuntil(b"\r\n0\r\n\r\n")
    writer.close()
    return statistics.median(direct) * 1000, statistics.median(relayed) * 1000


async def newcomer(gateway: Service) -> str:
    """The status that one more request gets, and how soon."""
    began = time.perf_counter()
    reader, writer = await asyncio.open_connection(*gateway.address.split(":"))
    writer.write(_post(1))
    status = (await reader.readline()).split()[1].decode()
    writer.close()
    return f"{status} after {(time.perf_counter() - began) * 1000:.0f} ms"


async def _flowing(gateway: Service, streams: int) -> list[tuple[asyncio.Transport, _Reader]]:
    loop, (host, port) = asyncio.get_running_loop(), gateway.address.split(":")
    connections = [await loop.create_connection(_Reader, host, int(port)) for _ in range(streams)]
    async with asyncio.timeout(120):
        while not all(reader.chunks for _, reader in connections):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    return connections


async def share_with_keys(plain: Service, keyed: Service, streams: int, seconds: float) -> float:
    """The second's chunks for a second of CPU time, over the first's."""
    gateways = plain, keyed
    opened = await asyncio.gather(_flowing(plain, streams // 2), _flowing(keyed, streams - streams // 2))

    def totals() -> list[tuple[int, float]]:
        times = [sum(sum(process.cpu_times()[:2]) for process in each.family()) for each in gateways]
        return [(sum(reader.chunks for _, reader in each), spent) for each, spent in zip(opened, times, strict=True)]

    await asyncio.sleep(1)
    before = totals()
    await asyncio.sleep(seconds)
    rates = [(end[0] - start[0]) / (end[1] - start[1]) for start, end in zip(before, totals(), strict=True)]
    print(f"A core relays:        {rates[0]:,.0f} chunks a second without keys, {rates[1]:,.0f} with them")
    for transport, _ in itertools.chain(*opened):
        transport.close()
    return rates[1] / rates[0]


async def under_load(gateway: Service, streams: int, seconds: float) -> dict[str, bool]:
    """Returns whether each target was met."""
    connections = await _flowing(gateway, streams)
    readers, family = [reader for _, reader in connections], gateway.family()

    def totals() -> tuple[float, float, float, list[int]]:
        times = [each.cpu_times() for each in family]
        user, system = sum(each.user for each in times), sum(each.system for each in times)
        return time.monotonic(), user, system, [reader.chunks for reader in readers]

    await asyncio.sleep(1)  # past the first steps, in which the streams move to the feed
    *before, counts_before = totals()
    await asyncio.sleep(seconds)
    *after, counts = totals()
    elapsed, user, system = (end - start for start, end in zip(before, after, strict=True))
    chunks = sum(counts) - sum(counts_before)
    delays = [reader.last_at - float(match[1]) for reader in readers if (match := _STAMP.search(reader.last))]
    flowed = sum(end > start for start, end in zip(counts_before, counts, strict=True))
    megabytes = [each.memory_info().rss / 1e6 for each in family]
    print(f"Streams that flowed:  {flowed:,}")
    print(f"Chunks a second:      {chunks / elapsed:,.0f}, on {(user + system) / elapsed:.2f} cores of the gateway")
    print(f"CPU for a chunk:      {(user + system) / chunks * 1e6:.0f} us, {system / chunks * 1e6:.0f} of them system")
    print(f"  so a core relays    {chunks / (user + system):,.0f} a second")
    print(f"From step to reader:  {statistics.median(delays) * 1000:.0f} ms at the median, with the backend's share")
    print(f"Gateway memory:       {sum(megabytes):.0f} MB resident")
    print(f"One more request:     {await newcomer(gateway)}")
    for transport, _ in connections:
        transport.close()
    return {
        "streams": flowed == streams,
        "chunks a second": chunks / (user + system) >= _LEAST_CHUNKS_A_SECOND,
        "memory": max(megabytes) < _MOST_MB,
    }


def _cores() -> list[int]:
    return (psutil.Process().cpu_affinity() or []) if hasattr(psutil.Process, "cpu_affinity") else []


def _pin(gateway: Service, backend: psutil.Process, workers: int, cores: list[int]) -> None:
    me = psutil.Process()
    if len(cores) > workers:
        for processes, share in ((gateway.family(), cores[:workers]), ([me, backend], cores[workers:])):
            for process in processes:
                for thread in process.threads() if psutil.LINUX else ():  # there, each thread has its own
                    psutil.Process(thread.id).cpu_affinity(share)
                process.cpu_affinity(share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=2000, help="`ulimit -n` must be above it")
    parser.add_argument("--rate", type=float, default=10, help="tokens a second for each stream")
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--mesh", action="store_true", help="as behind a proxy, where each delta is a gRPC message")
    parser.add_argument("--keys", action="store_true", help="measure what named keys and limits cost")
    options, port = parser.parse_args(), unused_port()
    backend = multiprocessing.get_context("spawn").Process(
        target=_serve_backend, args=(port, options.rate, options.streams)
    )
    backend.start()
    with Fleet() as fleet:
        fleet.callback(backend.kill)
        flags = [f"--workers={options.workers}", "--grace-period=0", *["--mesh"] * options.mesh]
        gateway = fleet.gateway([f"127.0.0.1:{port}"], *flags)
        cores = _cores()
        _pin(gateway, psutil.Process(backend.pid), options.workers, cores)
        if options.keys:
            keys = Path(fleet.enter_context(tempfile.TemporaryDirectory()), "keys")
            limits = f"models=synthetic max-requests={options.streams} tokens-per-minute={10**9}"
            keys.write_text("".join(f"sk-{n} name=team-{n} {limits}\n" for n in range(_KEYS)))
            keyed = fleet.gateway([f"127.0.0.1:{port}"], *flags, f"--api-key-file={keys}")
            _pin(keyed, psutil.Process(backend.pid), options.workers, cores)
            without, with_them = (run(added_latency(each, f"127.0.0.1:{port}"))[1] for each in (gateway, keyed))
            print(f"First token:          {without:.2f} ms without keys, {with_them:.2f} ms with them")
            share = run(share_with_keys(gateway, keyed, options.streams, options.seconds))
            sys.exit(0 if share >= _LEAST_SHARE_WITH_KEYS else f"Missed: keys leave {share:.0%} of the rate.")
        direct, relayed = run(added_latency(gateway, f"127.0.0.1:{port}"))
        print(
            f"First token:          {direct:.2f} ms direct, {relayed:.2f} ms relayed: {relayed - direct:.2f} ms added"
        )
        met = run(under_load(gateway, options.streams, options.seconds))
    met["added latency"] = relayed - direct < _MOST_ADDED_MS
    if missed := [name for name, is_met in met.items() if not is_met]:
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
