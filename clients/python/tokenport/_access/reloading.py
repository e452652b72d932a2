"""Follows the files that hold keys and certificates."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1
Contents = list[bytes | None]


@dataclass
class _Watched:
    files: list[str]
    reload: Callable[[], None]
    tried: Contents  # what `reload` last had before it, for better or worse
    seen: Contents


class Reloader:
    """Compares contents, so a swapped link counts as a change. A change is taken once two looks in a row agree."""

    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._hurried = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def watch(self, files: Sequence[str | None], reload: Callable[[], None]) -> None:
        """`reload` runs on the event loop. It takes all of the files into use, or none and raises ValueError."""
        if (named := [file for file in files if file]) and all(map(can_be_reread, named)):
            self._watched.append(_Watched(named, reload, contents := _contents(named), contents))
            with suppress(ValueError, OSError):  # they may have changed since the start first read them
                reload()

    def hurry(self) -> None:
        """Reload every file now. Any thread may call it, and so may a signal handler."""
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._hurried.set)

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        while self._watched:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._hurried.wait()
            hurried = self._hurried.is_set()
            self._hurried.clear()
            for each in self._watched:
                before, each.seen = each.seen, await asyncio.to_thread(_contents, each.files)
                if hurried or before == each.seen != each.tried:
                    each.tried = each.seen
                    _reload(each)


def _reload(watched: _Watched) -> None:
    try:
        watched.reload()
    except (ValueError, OSError) as error:
        log.warning("%s The last good one stays in force.", error)
    else:
        log.info("Reloaded %s.", ", ".join(watched.files))


def _contents(files: Sequence[str]) -> Contents:
    def read(file: str) -> bytes | None:
        with suppress(OSError):
            return Path(file).read_bytes()
        return None

    return list(map(read, files))


def can_be_reread(file: str) -> bool:
    """Unlike a pipe, or a descriptor that only this process has."""
    return os.path.isfile(file) and not file.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/"))


def on_hangup(action: Callable[[], object] | None) -> None:
    """With None, SIGHUP is ignored, in child processes too. Windows has no such signal."""
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, (lambda *_: action()) if action else signal.SIG_IGN)


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
