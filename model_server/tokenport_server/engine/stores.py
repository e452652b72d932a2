"""Where the lower tiers keep blocks. Any thread may call a store, and no call raises: a fault costs only a hit."""

import logging
import os
import re
import tempfile
import time
from collections import OrderedDict
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from threading import Lock

from xxhash import xxh3_128

from tokenport_server.engine.cache import Entry
from tokenport_server.files.private_folder import check_owner, make_private_folder

_log = logging.getLogger(__name__)

_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.tmp)?")
_CHECKSUM_BYTES = 16
_DISK_BLOCK = 4096  # a file takes a whole number of these
_PAUSE_SECONDS = 10  # with no writing, after a write has failed


class HostStore:
    """Host memory. The least recently used blocks go first."""

    name = "host"

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._contents: OrderedDict[Entry, bytes] = OrderedDict()
        self._lock = Lock()

    def has(self, entry: Entry) -> bool:
        return entry in self._contents

    def touch(self, entry: Entry) -> bool:
        with self._lock, suppress(KeyError):
            self._contents.move_to_end(entry)
            return True
        return False

    def get(self, entry: Entry, size: int) -> memoryview | None:
        content = self._contents.get(entry)
        return None if content is None else memoryview(content)

    def put(self, entry: Entry, content: memoryview) -> None:
        own = bytes(content)  # a view would keep the blocks that were copied with it
        self.drop([entry])
        with self._lock:
            self._contents[entry] = own
            self._room -= _held_bytes(own)
            while self._room < 0:
                self._room += _held_bytes(self._contents.popitem(last=False)[1])

    def drop(self, entries: list[Entry]) -> None:
        with self._lock:
            for entry in entries:
                if entry in self._contents:
                    self._room += _held_bytes(self._contents.pop(entry))


def _held_bytes(content: bytes) -> int:
    return len(content) + 256  # with its key, and its place in the dictionary


class FolderStore:
    """A file for each block, so that processes and machines share the folder with no lock and no index.

    A file is a checksum and then the block. It appears whole, by a rename, and is never synced: what a power cut leaves
    fails its checksum. Its time of modification is that of its last use.
    """

    name = "disk"

    def __init__(self, folder: Path, limit: int, identity: bytes) -> None:
        """`identity` stands for all that shapes a block apart from its digest. It is part of every file's name."""
        self._given, self._folder = folder, folder / "blocks"
        self._limit, self._identity = limit, identity
        self._unmeasured = limit  # bytes that were written since the folder was last measured
        self._paused_until = 0.0
        self._said: set[str] = set()
        self._opened = False
        self._try_to_open()

    @property
    def paused(self) -> bool:
        """Whether a write has just failed."""
        return time.monotonic() < self._paused_until

    def has(self, entry: Entry) -> bool:
        return self._opened and os.path.exists(self._file(entry))

    def get(self, entry: Entry, size: int) -> memoryview | None:
        file = self._file(entry)
        try:
            with open(file, "rb") as stream:
                check_owner(os.fstat(stream.fileno()))  # anyone may have made the folder anew since it was opened
                whole = memoryview(stream.read(_CHECKSUM_BYTES + size + 1))
        except FileNotFoundError:
            return None
        except OSError as error:
            self._say_once("read", f"cannot be read ({error.strerror}). Prompts are computed instead.")
            return None
        content = whole[_CHECKSUM_BYTES:]
        if len(content) == size and whole[:_CHECKSUM_BYTES] == _checksum(file, content):
            return content
        self._say_once("damage", "has a damaged file. Such blocks are computed again, and replaced.")
        self.drop([entry])
        return None

    def lacking(self, entries: list[Entry]) -> list[tuple[Entry, int]]:
        """Count the entries as just used. Returns those that should be `put`, each with its time of use."""
        if self.paused or not (self._opened or self._try_to_open()):
            return []
        missing = []
        for entry, used in dated(entries):
            try:
                os.utime(self._file(entry), ns=(used, used))
            except FileNotFoundError:
                missing.append((entry, used))
            except OSError as error:
                self._pause(error)
                return []
        return missing

    def put(self, entry: Entry, content: memoryview, used: int) -> None:
        """From one thread."""
        size = _on_disk(_CHECKSUM_BYTES + len(content))
        if self.paused or size > self._limit:
            return
        file, partial = self._file(entry), ""
        try:
            if not (self._opened and self._folder.is_dir()) and not self._try_to_open():  # it may have been deleted
                return
            self._make_room(size)
            descriptor, partial = tempfile.mkstemp(".tmp", f"{file.name}.", self._folder)  # for its owner alone
            with open(descriptor, "wb") as stream:
                stream.write(_checksum(file, content))
                stream.write(content)
            os.utime(partial, ns=(used, used))
            os.replace(partial, file)
        except OSError as error:
            with suppress(OSError):
                os.unlink(partial)
            if not isinstance(error, FileNotFoundError):  # else another process has trimmed it away
                self._pause(error)

    def drop(self, entries: list[Entry]) -> None:
        for entry in entries:
            with suppress(OSError):
                self._file(entry).unlink()

    def _file(self, entry: Entry) -> Path:
        kind, digest = entry
        return self._folder / sha256(self._identity + bytes([kind]) + digest).hexdigest()

    def _try_to_open(self) -> bool:
        try:
            make_private_folder(self._folder)
        except OSError as error:
            self._opened = False
            self._pause(error)
        else:
            self._opened = True
        return self._opened

    def _make_room(self, size: int) -> None:
        """Others write too, so the folder is measured after each sixteenth of the limit, and left with two free."""
        self._unmeasured += size
        if self._unmeasured <= self._limit // 16:
            return
        files = []
        with os.scandir(self._folder) as listing:
            for file in listing:
                with suppress(FileNotFoundError):
                    if _OWN_FILE.fullmatch(file.name):
                        status = file.stat()
                        files.append((status.st_mtime_ns, _on_disk(status.st_size), file.path))
        excess = sum(taken for _, taken, _ in files) + max(size, self._limit // 8) - self._limit
        for _, taken, path in sorted(files) if excess > 0 else ():
            with suppress(FileNotFoundError):
                os.unlink(path)
            if (excess := excess - taken) <= 0:
                break
        self._unmeasured = size

    def _pause(self, error: OSError) -> None:
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        self._say_once("write", f"cannot be written ({error.strerror}). New blocks are not kept until it can.")

    def _say_once(self, topic: str, problem: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            _log.warning(f"The KV cache's folder, {self._given}, {problem}")


def dated(entries: list[Entry]) -> list[tuple[Entry, int]]:
    """Each with a time of use. Later ones count as a little older: a prefix's end is of no use without its start."""
    now = time.time_ns()
    return [(entry, now - 1000 * place) for place, entry in enumerate(entries)]


def _checksum(file: Path, content: memoryview) -> bytes:
    """It covers the name too, so a block under another's name is damaged."""
    checksum = xxh3_128(file.name.encode())
    checksum.update(content)
    return checksum.digest()


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK
