"""Routes as data, and the plain ASGI endpoint that serves one."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenport._pool import Pool
from tokenport_gateway.core.body import Body, parse
from tokenport_gateway.core.errors import ApiError, ErrorShape, explain, openai_error
from tokenport_gateway.core.relay import Relay, Streamed

_MAX_BODY_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Context:
    """What a handler has besides the body."""

    pool: Pool
    request_id: str
    path_params: Mapping[str, str]


@dataclass(frozen=True)
class Route:
    """A POST if it has a body, else a GET. The handler returns a JSON value or `Streamed`.

    The handler's docstring describes the route in /docs.
    """

    path: str
    handler: Callable[[Any, Context], Awaitable[object]]
    body: type[Body] | None = None
    error_shape: ErrorShape = openai_error

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


def error_response(error: ApiError, shape: ErrorShape) -> Response:
    headers = {"retry-after": "1"} if error.status == 503 else None
    return Response(msgspec.json.encode(shape(error)), error.status, headers, "application/json")


@dataclass(frozen=True)
class Endpoint:
    route: Route
    pool: Pool
    ping_seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            raw = await _read(Request(scope, receive))
            # Once the body is read, the only message left is the disconnect. Cancelling the answer cancels its calls.
            answer = asyncio.create_task(self._answer(raw, scope, receive, send))
            disconnect = asyncio.ensure_future(receive())
            try:
                await asyncio.wait((answer, disconnect), return_when=asyncio.FIRST_COMPLETED)
            finally:
                answer.cancel()
                disconnect.cancel()

    async def _answer(self, raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        body = Body()
        try:
            if len(raw) > _MAX_BODY_BYTES:
                raise ApiError(413, "request_too_large", f"The body is larger than {_MAX_BODY_BYTES >> 20} MiB.")
            if self.route.body:
                body = parse(raw, self.route.body)
            reply = await self.route.handler(body, Context(self.pool, scope["request_id"], scope["path_params"]))
            if isinstance(reply, Streamed):
                relay = Relay(reply.encoder, send, lambda error: explain(error, body.param))
                return await relay.run(self.pool, reply.requests, self.ping_seconds)
            response = Response(msgspec.json.encode(reply), media_type="application/json")
        except Exception as error:
            response = error_response(explain(error, body.param), self.route.error_shape)
        await response(scope, receive, send)


async def _read(request: Request) -> bytes:
    """Keep little more than the limit, but read to the end: a client that is still sending cannot hear a refusal."""
    raw = bytearray()
    async for chunk in request.stream():
        if len(raw) <= _MAX_BODY_BYTES:
            raw += chunk
    return bytes(raw)
