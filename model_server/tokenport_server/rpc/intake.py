"""Bounds the memory that requests take, from their first byte to the end of their call."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import grpc
import psutil

from tokenport._load import NO_ROOM, ByteBudget
from tokenport_server.errors import Reason, RequestError
from tokenport_server.rpc.status import Context, abort

_TICK_SECONDS = 0.01
_SLOW_TICKS = 5  # a small message is read in fewer turns of the loop, however long those take
_SLOW_READS_KEPT = 3
_CALM_SECONDS = 60  # memory that a flood took may stay with the allocator, and is no new normal


class _Reads:
    """gRPC tells nothing of a message until it has buffered all of it, so the process's own growth stands in.

    Once that passes the limit, all but the oldest few of the messages that are slow to arrive are given up.
    """

    def __init__(self, most_growth: int) -> None:
        self._most_growth = most_growth
        self._process = psutil.Process()
        self._open: dict[asyncio.Timeout, int] = {}  # with the tick at which each began
        self._ticks = 0
        self._ticking = False
        self._usual_memory = 0
        self._calm_at = 0.0

    async def read(self, context: Context) -> Any:
        """Raises TimeoutError if the message is given up."""
        if not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        async with asyncio.timeout(None) as cutoff:
            self._open[cutoff] = self._ticks
            try:
                return await context.read()
            finally:
                self._open.pop(cutoff, None)

    def _tick(self) -> None:
        self._ticks += 1
        self._ticking = bool(self._open)
        if not self._open:
            return
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        slow = list(itertools.takewhile(lambda read: self._ticks - self._open[read] >= _SLOW_TICKS, self._open))
        memory = self._process.memory_info().rss
        if memory < self._usual_memory or (self._is_first_tick() and monotonic() >= self._calm_at):
            self._usual_memory = memory
        elif memory > self._usual_memory + self._most_growth:
            for read in slow[_SLOW_READS_KEPT:]:
                self._calm_at = monotonic() + _CALM_SECONDS
                del self._open[read]
                read.reschedule(0)

    def _is_first_tick(self) -> bool:
        return next(iter(self._open.values())) == self._ticks - 1


class Intake(grpc.aio.ServerInterceptor):
    """Reads each call's one message itself. Left to gRPC, that is done before any code of ours may refuse it."""

    def __init__(self, most_bytes: int, on_refusal: Callable[[], None]) -> None:
        self._budget, self._reads = ByteBudget(most_bytes), _Reads(most_bytes // 2)
        self._on_refusal = on_refusal

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler.request_streaming:
            return handler

        async def serve(_: object, context: Context) -> Any:
            with self._budget.share() as share:
                try:
                    message = await self._reads.read(context)
                except TimeoutError:
                    return await self._refuse(context)
                if message is grpc.aio.EOF:  # or it was too large, which gRPC has told the caller
                    return await abort(context, RequestError("The call has no request."))
                if not share.hold(len(message)):
                    del message
                    return await self._refuse(context)
                message = handler.request_deserializer(message)
                return await (handler.unary_unary or handler.unary_stream)(message, context)

        streams = handler.response_streaming
        kind = grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler
        return kind(serve, response_serializer=handler.response_serializer)

    async def _refuse(self, context: Context) -> None:
        self._on_refusal()
        await abort(context, RequestError(NO_ROOM, reason=Reason.OVERLOADED))
