"""A request's bytes: reading them within the limits, or refusing while they are still on their way."""

import asyncio
import gc
import time
from contextlib import suppress

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenport._load import Share
from tokenport_gateway.core.errors import ApiError, ErrorShape, no_room, too_large
from tokenport_gateway.core.watch import note_error
from tokenport_gateway.limits import HttpLimits

_DISCARD_SECONDS = 60
_DISCARD_PAUSE_SECONDS = 5
_LARGE_BYTES, _MOST_GARBAGE_BYTES = 2**20, 2**24
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1", "connection": "close"},  # or the retry comes back to a gateway that is draining
}


async def read_body(request: Request, limits: HttpLimits, share: Share) -> bytes:
    """Raises ApiError as soon as a limit is passed, and ClientDisconnect.

    Only the bytes that have come are held against others, so a slow upload keeps nobody out.
    """
    chunks: list[bytes] = []
    size, declared = 0, int(request.headers.get("content-length", 0))
    stream = request.stream()
    while max(size, declared) <= limits.max_body_size:
        if not (share.could_hold(declared) and share.hold(size)):
            raise no_room()
        try:
            async with asyncio.timeout(limits.stall_seconds):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise ApiError(408, "timeout", f"No more of the body came for {limits.stall_seconds} seconds.") from None
        if chunk is None:
            return b"".join(chunks)
        chunks.append(chunk)
        size += len(chunk)
    raise too_large(f"The body is larger than the limit of {limits.max_body_size:,} bytes.")


class Garbage:
    """gRPC's calls keep an ended request in cycles, and the collector counts objects. This counts bytes."""

    def __init__(self) -> None:
        self._size = 0

    def note(self, size: int) -> None:
        self._size += size if size >= _LARGE_BYTES else 0
        if self._size >= _MOST_GARBAGE_BYTES:
            self._size = 0
            asyncio.get_running_loop().call_later(0.02, gc.collect)  # by then the request's tasks have unwound


class ErrorResponse(Response):
    def __init__(self, error: ApiError, shape: ErrorShape) -> None:
        body = msgspec.json.encode(shape(error))
        super().__init__(body, error.status, error.headers or _HEADERS.get(error.status), "application/json")
        note_error(error.code)


class Refusal(ErrorResponse):
    """An error that is sent before the body has been read.

    Many clients read nothing until they have sent everything, and closing on them would destroy the reply. So the
    whole reply goes out at once, and the connection stays open while the rest of the body is thrown away.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [*self.raw_headers, (b"connection", b"close")]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        more, end = True, time.monotonic() + _DISCARD_SECONDS
        with suppress(TimeoutError):
            while more and time.monotonic() < end:
                async with asyncio.timeout(_DISCARD_PAUSE_SECONDS):
                    more = (await receive()).get("more_body", False)
        await send({"type": "http.response.body"})
