"""A port that answers GET /metrics. It runs on the server's loop, so a scrape sees no figure half changed."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from tokenport_telemetry.metrics import CONTENT_TYPE

_SECONDS = 10


async def open_metrics_port(host: str, port: int, scrape: Callable[[], Awaitable[bytes]]) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_SECONDS):
                head = await reader.readuntil(b"\r\n\r\n")
                found = head.startswith((b"GET /metrics ", b"GET /metrics?"))
                status, body = ("200 OK", await scrape()) if found else ("404 Not Found", b"Try GET /metrics.\n")
                fields = f"Content-Type: {CONTENT_TYPE}\r\nContent-Length: {len(body)}\r\nConnection: close"
                writer.write(f"HTTP/1.1 {status}\r\n{fields}\r\n\r\n".encode() + body)
                await writer.drain()

    return await asyncio.start_server(answer, host, port)
