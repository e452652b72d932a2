"""A backend whose engine runs in a child process.

The pipes are served by two threads. asyncio's own subprocesses would need a certain loop on Windows, and under
uvloop they fork, which breaks gRPC.
"""

import asyncio
import contextlib
import logging
import subprocess
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import IO, TypeVar

import psutil
from msgspec import msgpack
from msgspec.structs import replace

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
T = TypeVar("T")


class ProcessBackend(OwnBackend):
    def __init__(
        self, options: EngineOptions, spawner: Spawner | None = None, neighbours: set["ProcessBackend"] | None = None
    ) -> None:
        """A server's backends share `neighbours`, since on a CPU a KV cache takes its memory only as it fills."""
        super().__init__(self._send, options)
        self._spawner = spawner or Spawner()
        self._child: subprocess.Popen[bytes] | None = None
        self._on_cpu = False
        self._neighbours = set() if neighbours is None else neighbours
        self._full_bytes = 0  # what the engine will hold once its KV cache is full
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._pulse = Pulse(lambda: self._send(wire.Ping()), options.step_timeout)

    async def start(self) -> None:
        self._child = child = self._spawner.take()
        promised = sum(max(each._full_bytes - each._held_bytes(), 0) for each in self._neighbours)
        self._send(wire.Load(replace(self.options, promised_bytes=promised)))
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._write, args=(child.stdin,), name="engine-commands", daemon=True).start()
        threading.Thread(
            target=self._read, args=(child, child.stdout, loop), name="engine-replies", daemon=True
        ).start()

    async def ready(self, vocabulary: Vocabulary) -> EngineInfo:
        self._send(wire.UseVocabulary(vocabulary))
        info = await self._verdict()
        self._on_cpu = info.device == "cpu"
        if self._on_cpu:
            self._full_bytes = self._held_bytes() + info.kv_cache_bytes
            self._neighbours.add(self)
        return info

    def encode(self, request: EncodeRequest) -> EncodedStream:
        return self._streams.open(request)

    async def lost(self) -> None:
        """An engine that hangs is lost too."""
        if not await self._pulse.lasts_until(self._exited, self._cpu_seconds):
            log.error("The engine has made no progress for %g s (--step-timeout).", self.options.step_timeout)
            self._streams.lose()

    async def close(self) -> None:
        self._neighbours.discard(self)
        if self._child:
            self._outbox.put(None)
            self._child.kill()  # it has nothing to save
            await self._exited.wait()

    def _cpu_seconds(self) -> list[float]:
        """Each rank's processor time, where that is a sign of progress."""
        return self._of_cpu_ranks(lambda rank: sum(rank.cpu_times()[:2]))

    def _held_bytes(self) -> int:
        return sum(self._of_cpu_ranks(lambda rank: rank.memory_info().rss))

    def _of_cpu_ranks(self, measure: Callable[[psutil.Process], T]) -> list[T]:
        with contextlib.suppress(psutil.Error):  # a dead child is the reader's to report
            if self._child and self._on_cpu:
                first = psutil.Process(self._child.pid)
                return list(map(measure, [first, *first.children()] if self.options.tensor_parallel > 1 else [first]))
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
