"""A backend whose engine runs in a child process.

The pipes are served by two threads. asyncio's own subprocesses would need a certain loop on Windows, and under
uvloop they fork, which breaks gRPC.
"""

import asyncio
import contextlib
import logging
import subprocess
import threading
from queue import SimpleQueue
from typing import IO

import psutil
from msgspec import msgpack

from tokenport_server.backends import wire
from tokenport_server.backends.contract import EncodedStream
from tokenport_server.backends.own import OwnBackend
from tokenport_server.backends.spawning import Spawner
from tokenport_server.backends.vitals import Pulse
from tokenport_server.engine.encoding import EncodeRequest
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.options import EngineInfo, EngineOptions

log = logging.getLogger(__name__)

_KILLED = -9  # a child's status after SIGKILL


class ProcessBackend(OwnBackend):
    def __init__(self, options: EngineOptions, spawner: Spawner | None = None) -> None:
        super().__init__(self._send, options)
        self._spawner = spawner or Spawner()
        self._child: subprocess.Popen[bytes] | None = None
        self._on_cpu = False
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._pulse = Pulse(lambda: self._send(wire.Ping()), options.step_timeout)

    async def start(self) -> None:
        self._child = child = self._spawner.take()
        self._send(wire.Load(self.options))
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._write, args=(child.stdin,), name="engine-commands", daemon=True).start()
        threading.Thread(
            target=self._read, args=(child, child.stdout, loop), name="engine-replies", daemon=True
        ).start()

    async def ready(self, vocabulary: Vocabulary) -> EngineInfo:
        self._send(wire.UseVocabulary(vocabulary))
        info = await self._verdict()
        self._on_cpu = info.device == "cpu"
        return info

    def encode(self, request: EncodeRequest) -> EncodedStream:
        return self._streams.open(request)

    async def lost(self) -> None:
        """An engine that hangs is lost too."""
        if not await self._pulse.lasts_until(self._exited, self._cpu_seconds):
            log.error("The engine has made no progress for %g s (--step-timeout).", self.options.step_timeout)
            self._streams.lose()

    async def close(self) -> None:
        if self._child:
            self._outbox.put(None)
            self._child.kill()  # it has nothing to save
            await self._exited.wait()

    def _cpu_seconds(self) -> list[float]:
        """Each rank's processor time, where that is a sign of progress."""
        with contextlib.suppress(psutil.Error):  # a dead child is the reader's to report
            if self._child and self._on_cpu:
                first = psutil.Process(self._child.pid)
                ranks = [first, *first.children()] if self.options.tensor_parallel > 1 else [first]
                return [sum(rank.cpu_times()[:2]) for rank in ranks]
        return []

    def _send(self, command: wire.Command) -> None:
        self._outbox.put(wire.frame(command))

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # a dead child is the reader's to report
            while data := self._outbox.get():
                pipe.write(data)
                pipe.flush()

    def _read(self, child: subprocess.Popen[bytes], pipe: IO[bytes], loop: asyncio.AbstractEventLoop) -> None:
        decoder = msgpack.Decoder(wire.Reply)
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            try:
                for line in pipe:
                    if line.endswith(wire.GREETING):
                        break
                for body in wire.read_frames(pipe):
                    loop.call_soon_threadsafe(self._receive, decoder.decode(body))
            finally:
                self._outbox.put(None)  # closes the child's input, which ends it if nothing else has
                pipe.close()
                loop.call_soon_threadsafe(self._on_exit, _last_words(child.wait()))

    def _receive(self, reply: wire.Reply) -> None:
        self._pulse.beat()
        super()._receive(reply)


def _last_words(status: int) -> wire.Refused:
    if status == _KILLED:
        message = "The engine was killed while loading, most likely for lack of memory. Try a smaller model."
        return wire.Refused(message, for_memory=True)
    return wire.Refused(f"The engine exited with status {status} while loading the model.")
