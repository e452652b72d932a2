"""Bounds the memory that requests take, from their first byte to the end of their call."""

import asyncio
import itertools
import math
import traceback
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import grpc
import psutil

from tokenport._load import NO_ROOM, ByteBudget
from tokenport_server.errors import Reason, RequestError
from tokenport_server.heap import release_memory
from tokenport_server.rpc.status import Context, abort

_TICK_SECONDS = 0.01
_SLOW_TICKS = 3  # a small message is read in fewer turns of the loop, however long those take
_SLOW_READS_KEPT = 3
# How often growth is counted anew: when no message is arriving, and at the latest. The allocator is slow to count.
_IDLE_SECONDS, _BUSY_SECONDS = 1, 30


def _memory_in_use() -> int:
    """The allocator's own count, where it has one: resident memory also holds what earlier messages have freed."""
    if hasattr(psutil, "heap_info"):
        heap = psutil.heap_info()
        return heap.heap_used + heap.mmap_used
    return psutil.Process().memory_info().rss


class _Reads:
    """gRPC tells nothing of a message until it has buffered all of it, so the process's own growth stands in.

    Once that passes the limit, all but the oldest few of the messages that are slow to arrive are given up.
    """

    def __init__(self, most_growth: int) -> None:
        self._most_growth = most_growth
        self._open: dict[asyncio.Timeout, int] = {}  # with the tick at which each began
        self._ticks = 0
        self._ticking = False
        self._least_memory, self._counted_from = 0, -math.inf
        self._gave_up = False

    async def read(self, context: Context) -> Any:
        """Raises TimeoutError if the message is given up."""
        if (now := monotonic()) >= self._counted_from + (_BUSY_SECONDS if self._open else _IDLE_SECONDS):
            self._least_memory, self._counted_from = _memory_in_use(), now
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
        if self._ticking:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        elif self._gave_up:
            self._gave_up = False
            release_memory()  # or the pieces of those messages stay with the process
        slow = list(itertools.takewhile(lambda read: self._ticks - self._open[read] >= _SLOW_TICKS, self._open))
        if not slow:
            return
        memory = _memory_in_use()
        self._least_memory = min(self._least_memory, memory)
        if memory > self._least_memory + self._most_growth:
            for read in slow[_SLOW_READS_KEPT:]:
                del self._open[read]
                read.reschedule(0)
                self._gave_up = True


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
            try:
                return await self._serve(handler, context)
            except BaseException as error:
                _release_frames(error)
                raise

        streams = handler.response_streaming
        kind = grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler
        return kind(serve, response_serializer=handler.response_serializer)

    async def _serve(self, handler: Any, context: Context) -> Any:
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

    async def _refuse(self, context: Context) -> None:
        self._on_refusal()
        await abort(context, RequestError(NO_ROOM, reason=Reason.OVERLOADED))


def _release_frames(error: BaseException | None) -> None:
    """Free a failed request now. Its traceback is in a cycle, and the collector counts objects, not bytes."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
