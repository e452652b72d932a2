"""The engine of a generating model, which is made anew for each set of weights. So no cached prefix outlives them."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tokenport_server.backends import wire
from tokenport_server.backends.vitals import Engine
from tokenport_server.backends.worker import Inbox, make_engine, run_engine
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.errors import StartupError
from tokenport_server.files.locating import read_settings
from tokenport_server.options import EngineOptions

if TYPE_CHECKING:  # they bring torch
    from tokenport_server.fallback.lent import LentCheckpoint
    from tokenport_server.startup.start import Started
    from tokenport_server.startup.swap import Swapper

_BEAT_SECONDS = 0.25


class Generator:
    def __init__(
        self, started: "Started", options: EngineOptions, vocabulary: Vocabulary, lent: "LentCheckpoint | None" = None
    ) -> None:
        """Keep no other reference to `started`, or its weights could never be freed."""
        self.started, self._options, self._vocabulary, self._lent = started, options, vocabulary, lent
        self._config = read_settings(Path(options.path, "config.json"))  # a trainer may overwrite the file
        self._engine: Engine = make_engine(started, vocabulary)
        self._swapper: Swapper | None = None

    def run(self, inbox: Inbox, send: Callable[[wire.Reply], None]) -> None:
        """Until the inbox gives None."""
        while weights := run_engine(self._engine, inbox, send, self.started.adapters):
            with _beating(partial(send, wire.Stepped([], self._engine.stats()))):
                reply = self._swap(weights)
            send(reply)

    def _swap(self, weights: wire.SwapWeights) -> wire.WeightsSwapped:
        from tokenport_server.startup.swap import Swapper

        self._swapper = self._swapper or Swapper(self._options, self._vocabulary, self._config, self._lent)
        try:
            started, error = self._swapper.swap(self.started, weights.path, weights.checkpoint), ""
        except StartupError as refusal:
            error = str(refusal)
        if error:
            started = self._swapper.restore(self.started)
        if started is not self.started:
            old = weakref.ref(self.started.runner)
            self.started, self._engine = started, make_engine(started, self._vocabulary)
            if old():
                _collect()
        return wire.WeightsSwapped(started.info, error)


def _collect() -> None:
    """Also what the engine's process has frozen."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if frozen:
        gc.freeze()


@contextmanager
def _beating(send: Callable[[], None]) -> Iterator[None]:
    """No ping is answered meanwhile, and the engine must not be taken for one that hangs."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            send()

    threading.Thread(target=beat, name="engine-beat", daemon=True).start()
    try:
        yield
    finally:
        done.set()
