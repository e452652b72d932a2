"""Routes as data, and the plain ASGI endpoint that serves one."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.datastructures import Headers, QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from tokenport import ModelNotFoundError, UnavailableError
from tokenport._access.limiter import Limiter
from tokenport._keys import Key
from tokenport._load import ByteBudget, Share, in_thread
from tokenport._pool import Pool
from tokenport_gateway.core.body import Body, parse
from tokenport_gateway.core.errors import (
    ApiError,
    ErrorShape,
    explain,
    falling_behind,
    no_room,
    openai_error,
    shutting_down,
)
from tokenport_gateway.core.intake import ErrorResponse, Garbage, Refusal, read_body
from tokenport_gateway.core.keyed_pool import KeyedPool
from tokenport_gateway.core.lag import Lag
from tokenport_gateway.core.pacing import json_response
from tokenport_gateway.core.relay import Relay, Streamed
from tokenport_gateway.limits import HttpLimits

T = TypeVar("T")
_MOST_BYTES_ON_THE_LOOP = 2**16  # so much takes a few milliseconds at worst


@dataclass(frozen=True)
class Context:
    """What a handler has besides the body."""

    pool: KeyedPool
    request_id: str
    path_params: Mapping[str, str]
    headers: Headers
    tenant: str
    limits: HttpLimits
    share: Share  # of the memory for bodies

    def hold_more(self, size: int) -> None:
        """Count memory that the request takes besides its body. Raises ApiError if there is no room."""
        if not self.share.hold(self.share.size + size):
            raise no_room()

    async def compute(self, work: Callable[[], T]) -> T:
        """Do work that grows with the body's size, without holding up the open streams."""
        size = self.share.size
        return work() if size <= _MOST_BYTES_ON_THE_LOOP else await in_thread(size, work)

    async def prepare(self, build: Callable[[], T]) -> T:
        """Build a request for the model server, in the caller's name."""
        request: Any = await self.compute(build)
        request.tenant = self.tenant
        return request


@dataclass(frozen=True)
class Route:
    """A POST if it has a body or `acts`, else a GET. The handler returns a JSON value or `Streamed`.

    The handler's docstring describes the route in /docs. One that `acts` changes the server, so it must never miss
    the model that was meant: it takes `model` from the body or from the query.
    """

    path: str
    handler: Callable[[Any, Context], Awaitable[object]]
    body: type[Body] | None = None
    error_shape: ErrorShape = openai_error
    acts: bool = False

    @property
    def method(self) -> str:
        return "POST" if self.body or self.acts else "GET"


@dataclass(frozen=True)
class Endpoint:
    route: Route
    pool: Pool
    ping_seconds: float
    limits: HttpLimits
    budget: ByteBudget
    garbage: Garbage
    lag: Lag
    limiter: Limiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            with self.budget.share() as share, closing(KeyedPool(self.pool, self.limiter, scope["key"])) as pool:
                try:
                    if self.route.body and self.lag.overloaded:
                        raise falling_behind()
                    if self.route.body:  # before the body, so that a key past its limit takes no memory from others
                        scope["rate_limit_headers"] = await pool.admit()
                    raw = await read_body(Request(scope, receive), self.limits, share)
                except ApiError as error:
                    refusal = Refusal(error, self.route.error_shape)
                else:
                    await _until_disconnect(self._answer(raw, share, pool, scope, receive, send), receive)
                    return self.garbage.note(share.size)
            await refusal(scope, receive, send)  # it may take long, so what was read has been let go

    async def _answer(
        self, raw: bytes, share: Share, pool: KeyedPool, scope: Scope, receive: Receive, send: Send
    ) -> None:
        body = Body()
        request_id, headers, tenant = scope["request_id"], Headers(scope=scope), scope["key"].digest.hex()
        context = Context(pool, request_id, scope["path_params"], headers, tenant, self.limits, share)
        try:
            if self.route.body or (self.route.acts and raw):
                body = await context.compute(lambda: parse(raw, self.route.body or Body, self.limits))
            if self.route.acts or not self.route.body:
                body.model = body.model or QueryParams(scope["query_string"]).get("model")
            reply = await self.route.handler(body, context)
            if isinstance(reply, Streamed):
                relay = Relay(reply.encoder, send, lambda error: self._explain(error, body, scope["key"]))
                return await relay.run(pool, reply.requests, self.ping_seconds)
            response = await json_response(reply)
        except Exception as error:
            response = ErrorResponse(self._explain(error, body, scope["key"]), self.route.error_shape)
        finally:
            pool.close()  # now, or the caller's next request might find this one still counted
        await response(scope, receive, send)

    def _explain(self, error: Exception, body: Body, key: Key) -> ApiError:
        if isinstance(error, ModelNotFoundError):
            error = ModelNotFoundError(key.not_found(str(error)), reason=error.reason)
        is_own_doing = self.pool.draining and isinstance(error, UnavailableError)
        return shutting_down() if is_own_doing else explain(error, body.param)


async def _until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Once the body is read, the only message left is the disconnect. Cancelling the answer cancels its calls."""
    answer, disconnect = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((answer, disconnect), return_when=asyncio.FIRST_COMPLETED)
    finally:
        answer.cancel()
        disconnect.cancel()
