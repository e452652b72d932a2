"""A port that answers GET /metrics. It runs on the server's loop, so a scrape sees no figure half changed."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress

from tokenport._hosts import AllowedHosts
from tokenport_telemetry.metrics import CONTENT_TYPE

_SECONDS = 10
_HOST = re.compile(r"\r\nhost:([^\r]*)", re.IGNORECASE)


@asynccontextmanager
async def metrics_port(
    host: str, port: int, scrape: Callable[[], Awaitable[bytes]], hosts: AllowedHosts
) -> AsyncIterator[int]:
    """Gives the port, which the system picks if it is 0."""

    async def reply_to(head: str) -> tuple[str, bytes]:
        if (named := _HOST.search(head)) and (refusal := hosts.refusal(named[1].strip())):
            return "403 Forbidden", f"{refusal}\n".encode()
        if head.startswith(("GET /metrics ", "GET /metrics?")):
            return "200 OK", await scrape()
        return "404 Not Found", b"Try GET /metrics.\n"

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_SECONDS):
                head = await reader.readuntil(b"\r\n\r\n")
                status, body = await reply_to(head.decode("latin-1"))
                fields = f"Content-Type: {CONTENT_TYPE}\r\nContent-Length: {len(body)}\r\nConnection: close"
                writer.write(f"HTTP/1.1 {status}\r\n{fields}\r\n\r\n".encode() + body)
                await writer.drain()

    with closing(await asyncio.start_server(answer, host, port)) as server:
        yield server.sockets[0].getsockname()[1]
