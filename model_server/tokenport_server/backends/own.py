"""The server's end of tokenport's own engine, whether that runs in a process or in a thread."""

import asyncio
from collections import deque
from collections.abc import Callable

from tokenport_server.backends import wire
from tokenport_server.backends.contract import TokenStream
from tokenport_server.backends.streams import Streams, lost_engine
from tokenport_server.engine.messages import EngineStats, TokenRequest
from tokenport_server.errors import MemoryShortage, StartupError
from tokenport_server.options import EngineInfo, EngineOptions


class OwnBackend:
    """A subclass carries the messages: it gives `send`, and calls `_receive` and `_on_exit` on the event loop."""

    def __init__(self, send: Callable[[wire.Order], None], options: EngineOptions) -> None:
        self.options = options
        self._order = send
        self._streams = Streams(send)
        self._verdicts: asyncio.Queue[wire.Ready | wire.Refused] = asyncio.Queue()  # the first one counts
        self._adapter_loads: deque[asyncio.Future[str]] = deque()
        self._swaps: asyncio.Queue[wire.WeightsSwapped | None] = asyncio.Queue()  # None if the engine is lost
        self._exited = asyncio.Event()

    def generate(self, request: TokenRequest) -> TokenStream:
        return self._streams.open(request)

    async def load_adapter(self, path: str) -> str:
        if self._exited.is_set():
            raise lost_engine()
        self._adapter_loads.append(digest := asyncio.get_running_loop().create_future())
        self._order(wire.LoadAdapter(path))
        return await digest

    def unload_adapter(self, digest: str) -> None:
        self._order(wire.UnloadAdapter(digest))

    async def swap_weights(self, weights: wire.SwapWeights) -> EngineInfo:
        """Raises StartupError. Make no request meanwhile, and do not cancel it."""
        if self._exited.is_set():
            raise lost_engine()
        self._order(weights)
        if (reply := await self._swaps.get()) is None:
            raise lost_engine()
        if reply.error:
            raise StartupError(reply.error)
        return reply.info

    def stats(self) -> EngineStats | None:
        return self._streams.stats

    async def _verdict(self) -> EngineInfo:
        verdict = await self._verdicts.get()
        if isinstance(verdict, wire.Refused):
            raise (MemoryShortage if verdict.for_memory else StartupError)(verdict.message)
        return verdict.info

    def _receive(self, reply: wire.Reply) -> None:
        if isinstance(reply, wire.Stepped):
            self._streams.deliver(reply)
        elif isinstance(reply, wire.AdapterLoaded):
            self._on_adapter(reply)
        elif isinstance(reply, wire.WeightsSwapped):
            self._swaps.put_nowait(reply)
        else:
            self._verdicts.put_nowait(reply)

    def _on_adapter(self, reply: wire.AdapterLoaded) -> None:
        waiter = self._adapter_loads.popleft()
        if waiter.cancelled():
            if reply.digest:
                self.unload_adapter(reply.digest)
        elif reply.error:
            waiter.set_exception(StartupError(reply.error))
        else:
            waiter.set_result(reply.digest)

    def _on_exit(self, last_words: wire.Refused) -> None:
        """`last_words` count only if the engine had not yet said whether it is ready."""
        self._verdicts.put_nowait(last_words)
        self._streams.lose()
        self._swaps.put_nowait(None)
        for waiter in self._adapter_loads:
            if not waiter.done():  # no fault of the adapter's, so the next engine may take it
                waiter.set_exception(lost_engine())
        self._exited.set()
