"""What a slow start says meanwhile."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tokenport_server.weights.source import Source

_log = logging.getLogger(__name__)

_SECONDS = 3.0  # between two lines, and before the first


class Progress:
    """Logs the share of a source's tensors that have been read."""

    def __init__(self, source: Source) -> None:
        self.source = {
            name: replace(stored, read=partial(self._read, name, stored.read)) for name, stored in source.items()
        }
        self._begun: set[str] = set()
        self._said, self._share = time.monotonic(), 0

    def _read(self, name: str, read: Callable[[Any], Any], rows: Any) -> Any:
        share = 100 * len(self._begun) // len(self.source)
        if time.monotonic() - self._said >= _SECONDS and share > self._share:
            _log.info(f"Loading the weights: {share}%")
            self._said, self._share = time.monotonic(), share
        self._begun.add(name)
        return read(rows)
