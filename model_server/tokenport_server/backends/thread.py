"""A backend whose engine runs in a thread of this process, on a model that is already here."""

import asyncio
import logging
import threading
from collections.abc import Callable

from tokenport_server.backends import wire
from tokenport_server.backends.generator import Generator
from tokenport_server.backends.own import OwnBackend
from tokenport_server.backends.worker import Inbox
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.errors import StartupError
from tokenport_server.fallback.lent import LentCheckpoint
from tokenport_server.options import EngineInfo, EngineOptions
from tokenport_server.startup.start import start_runner

log = logging.getLogger(__name__)


class ThreadBackend(OwnBackend):
    def __init__(self, checkpoint: LentCheckpoint, options: EngineOptions) -> None:
        self._inbox = Inbox()
        super().__init__(self._inbox.put, options)
        self._checkpoint = checkpoint
        self._thread: threading.Thread | None = None

    async def start(self) -> None:
        """There is nothing to read, so the work waits for the vocabulary."""

    async def ready(self, vocabulary: Vocabulary) -> EngineInfo:
        loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, args=(vocabulary, loop), name="engine", daemon=True)
        self._thread.start()
        return await self._verdict()

    async def lost(self) -> None:
        await self._exited.wait()

    async def close(self) -> None:
        """A thread cannot be killed, so this waits for the end of its step, and for the model to be restored."""
        if self._thread:
            self._inbox.put(None)
            await self._exited.wait()

    def _run(self, vocabulary: Vocabulary, loop: asyncio.AbstractEventLoop) -> None:
        def send(reply: wire.Reply) -> None:
            loop.call_soon_threadsafe(self._receive, reply)

        last_words = "The engine stopped while it started. Its log says why."
        try:
            with self._checkpoint.loan():
                self._serve(vocabulary, send)
        except StartupError as error:
            last_words = str(error)
        except Exception:
            log.exception("The engine crashed")
        finally:
            loop.call_soon_threadsafe(self._on_exit, wire.Refused(last_words))

    def _serve(self, vocabulary: Vocabulary, send: Callable[[wire.Reply], None]) -> None:
        options, lent = self.options, self._checkpoint
        generator = Generator(start_runner(options, lambda: vocabulary, lent), options, vocabulary, lent)
        send(wire.Ready(generator.started.info))
        generator.run(self._inbox, send)
