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


def with_progress(source: Source) -> Source:
    """Logs the share of its tensors that have been read."""
    begun: set[str] = set()
    count, said_at, said = len(source), time.monotonic(), 0

    def noted(name: str, read: Callable[[Any], Any], rows: Any) -> Any:
        nonlocal said_at, said
        share = 100 * len(begun) // count
        if time.monotonic() - said_at >= _SECONDS and share > said:
            _log.info(f"Loading the weights: {share}%")
            said_at, said = time.monotonic(), share
        begun.add(name)
        return read(rows)

    return {
        name: replace(stored, read=partial(noted, name, stored.read), widen=partial(noted, name, stored.widen))
        for name, stored in source.items()
    }
