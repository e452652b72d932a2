"""The engine's process. Commands come on its standard input, and replies go to its standard output."""

import gc
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import IO

from msgspec import msgpack
from msgspec.structs import replace

from tokenport_server.backends import wire
from tokenport_server.backends.generator import Generator
from tokenport_server.backends.vitals import Probed
from tokenport_server.backends.worker import Inbox, run_engine
from tokenport_server.engine.encoding import EncodeRequest, Input
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.errors import MemoryShortage, StartupError
from tokenport_server.files.recipe import read_recipe
from tokenport_server.options import EngineInfo, EngineOptions
from tokenport_telemetry.logs import set_up_logs

logger = logging.getLogger("tokenport_server.engine")

_PACKED_CACHE_BYTES = 50 * 10**9


class _Parent:
    """The channel to the parent. It takes over the standard streams, so that no library can touch it."""

    def __init__(self) -> None:
        self.options: Future[EngineOptions] = Future()
        self.vocabulary: Future[Vocabulary] = Future()
        self.inbox = Inbox()
        commands, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self._write(wire.GREETING)
        threading.Thread(target=self._listen, args=(commands,), daemon=True).start()

    def send(self, reply: wire.Reply) -> None:
        self._write(wire.frame(reply))

    def _write(self, data: bytes) -> None:
        try:
            self._replies.write(data)
            self._replies.flush()
        except OSError:  # the parent is gone
            os._exit(0)

    def _listen(self, commands: IO[bytes]) -> None:
        """The pipe closes however the parent ends. This thread then ends the process, even in mid-step."""
        decoder = msgpack.Decoder(wire.Command)
        try:
            for body in wire.read_frames(commands):
                match decoder.decode(body):
                    case wire.Load(options):
                        self.options.set_result(options)
                    case wire.UseVocabulary(vocabulary):
                        self.vocabulary.set_result(vocabulary)
                    case command:
                        self.inbox.put(command)
        except Exception:
            logger.exception("The engine could not read a command")
            os._exit(1)
        os._exit(0)


def _serve(parent: _Parent) -> None:
    # Importing torch takes seconds. The parent may die in any of them, so it comes after the listener; and the parent
    # spends them on finding the model, so it comes before the options.
    from tokenport_server.startup.start import start_runner

    gc.freeze()
    options = parent.options.result()
    if recipe := read_recipe(Path(options.path)):
        from tokenport_server.startup.embedder import start_encoder

        encoder, info = start_encoder(options, recipe)
        _announce(parent, info)
        run_engine(Probed(encoder, EncodeRequest([Input([0], [0])])), parent.inbox, parent.send)
    else:
        if options.packed_cache_bytes is None:  # an engine in its caller's own process keeps none
            options = replace(options, packed_cache_bytes=_PACKED_CACHE_BYTES)
        started = start_runner(options, parent.vocabulary.result)
        generator = Generator(started, replace(options, promised_bytes=0), parent.vocabulary.result())
        if started.tower:
            started.tower.on_load = gc.freeze  # as `_announce` does for what is loaded by now
        del started
        _announce(parent, generator.started.info)
        generator.run(parent.inbox, parent.send)


def _announce(parent: _Parent, info: EngineInfo) -> None:
    gc.collect()
    gc.freeze()  # or a full collection would walk all of torch and transformers between two tokens
    gc.enable()
    parent.send(wire.Ready(info))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    gc.disable()  # until it is ready: collections take a fifth of the time of the imports, and find next to nothing
    set_up_logs()
    logging.basicConfig(format="%(levelname)s: %(message)s")  # unless they are JSON
    logging.getLogger("tokenport_server.startup").setLevel(logging.INFO)
    try:
        parent = _Parent()
        try:
            _serve(parent)
        except StartupError as error:
            parent.send(wire.Refused(str(error), isinstance(error, MemoryShortage)))
    except Exception:
        logger.exception("The engine crashed")
    os._exit(1)  # a normal exit could wait for a library's threads, and the parent for it


if __name__ == "__main__":
    main()
