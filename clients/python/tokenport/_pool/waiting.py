"""The two ways to wait. The pool is written once, as coroutines, and all that can wait goes through one of these."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from tokenport._errors import TokenportError, UnavailableError, from_rpc

T = TypeVar("T")
Options = Sequence[tuple[str, object]]


def typed(error: grpc.RpcError | TokenportError) -> TokenportError:
    return error if isinstance(error, TokenportError) else from_rpc(error)


def closed() -> UnavailableError:
    return UnavailableError("The connection has been closed.", reason="UNAVAILABLE")


def _raise_unless_cancelled() -> None:
    """gRPC also raises CancelledError when a channel is closed under a task that nobody has cancelled."""
    if not ((task := asyncio.current_task()) and task.cancelling()):
        raise closed() from None


class OnLoop:
    """For asyncio."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def dial(self, address: str, credentials: grpc.ChannelCredentials | None, options: Options) -> Any:
        if credentials:
            return grpc.aio.secure_channel(address, credentials, options)
        return grpc.aio.insecure_channel(address, options)

    async def hang_up(self, channel: Any) -> None:
        await channel.close()

    def begin(self, unary_method: Any, request: object, **settings: Any) -> Any:
        return unary_method(request, **settings)

    async def result(self, call: Any) -> Any:
        try:
            return await call
        except asyncio.CancelledError:
            _raise_unless_cancelled()
            raise

    async def read(self, call: Any) -> Any:
        """The next message, or None."""
        try:
            return await anext(aiter(call), None)
        except asyncio.CancelledError:
            _raise_unless_cancelled()
            raise

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def aside(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def stop(self) -> None:
        others = self._tasks - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


class Blocking:
    """For threads. Nothing here suspends, so `finish` runs a coroutine without a loop.

    A loop in a thread of its own would not do: gRPC allows a process only one loop at a time, and that is the caller's.
    """

    def __init__(self) -> None:
        self._stopped = threading.Event()

    def dial(self, address: str, credentials: grpc.ChannelCredentials | None, options: Options) -> Any:
        if credentials:
            return grpc.secure_channel(address, credentials, options)
        return grpc.insecure_channel(address, options)

    async def hang_up(self, channel: Any) -> None:
        channel.close()

    def begin(self, unary_method: Any, request: object, **settings: Any) -> Any:
        return unary_method.future(request, **settings)

    async def result(self, call: Any) -> Any:
        return call.result()

    async def read(self, call: Any) -> Any:
        return next(call, None)

    async def sleep(self, seconds: float) -> None:
        self._stopped.wait(seconds)

    async def aside(self, work: Callable[[], T]) -> T:
        return work()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def run() -> None:
            with suppress(ValueError):  # how gRPC refuses a call on a channel that another thread has just closed
                finish(work)

        threading.Thread(target=run, name="tokenport-pool", daemon=True).start()

    async def stop(self) -> None:
        self._stopped.set()


Waiting = OnLoop | Blocking


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through `Blocking`."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value
    raise RuntimeError("A blocking call tried to suspend.")
