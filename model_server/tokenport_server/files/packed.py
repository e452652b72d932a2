"""The folder of packed models, which a start maps and which processes on one host share.

A file is the weights, a header, the weights' length and a checksum. It appears whole, by a rename, and is never changed
or synced: what a power cut leaves fails its checksum. Its time of modification is that of its last use, and a process
that has it mapped holds a shared lock on it.
"""

import errno
import mmap
import os
import re
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import psutil
from numpy.typing import NDArray
from platformdirs import user_cache_path
from xxhash import xxh3_128

from tokenport_server.errors import StartupError
from tokenport_server.files.fingerprint import fingerprint
from tokenport_server.files.private_folder import make_private_folder

if sys.platform != "win32":  # where a mapped file cannot be deleted, and does not count as free memory
    import fcntl

_OWN_FILE = re.compile(r"[0-9a-f]{16,}-[0-9a-f]{16}(\.\w+\.tmp)?")
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 16
_SPARE_DISK = 5 * 10**9  # is left free, or a tenth of a smaller disk
_ABANDONED_SECONDS = 600  # after which a file that is half written has no writer
# On any other, another host could delete a mapped file, which would kill the process.
_LOCAL_FILE_SYSTEMS = {"apfs", "bcachefs", "btrfs", "ext3", "ext4", "f2fs", "ntfs", "overlay", "tmpfs", "xfs", "zfs"}


def packed_folder() -> Path:
    return user_cache_path("tokenport") / "packed"


def mapped_bytes() -> int:
    """Of the packed models that any process is running. Linux counts their pages as available."""
    with suppress(OSError, RuntimeError):  # such as a user with no home
        return sum(status.st_size for file, status in _listed(packed_folder()) if _is_mapped(file))
    return 0


def remove_packed(checkpoint: Path) -> None:
    """Delete all that was packed from a folder or a GGUF file, which must still be there to be recognized."""
    with suppress(OSError, StartupError):
        files = [file for file, _ in _listed(packed_folder())]
        digest = fingerprint(checkpoint) if files else ""  # it may have to read all of the weights
        for file in files:
            if file.name.startswith(digest):
                file.unlink()


class PackedFile:
    """Writing one deletes the model's files of other releases."""

    def __init__(self, model: str, release: str) -> None:
        """Both are digests. `model` begins with its checkpoint's fingerprint."""
        self.path = packed_folder() / f"{model}-{release}"
        self._existed = self.path.exists()

    def needed_memory(self) -> int:
        """To `read` it. Raises OSError."""
        return 0 if _is_mapped(self.path) else self.path.stat().st_size

    def read(self) -> tuple[NDArray[np.uint8], memoryview]:
        """The weights and the header, once every byte is checked. Raises OSError, or ValueError if it is damaged."""
        make_private_folder(self.path.parent)
        with open(self.path, "rb") as stream:
            whole = _mapped(stream) if _is_local(self.path) else _copied(stream)
        whole.flags.writeable = False
        body, checksum = whole[:-_CHECKSUM_BYTES], whole[-_CHECKSUM_BYTES:]
        if self._checksum(body.data) != checksum.tobytes():
            raise ValueError("it is damaged")
        with suppress(OSError):
            os.utime(self.path)
        length = int.from_bytes(body[-_LENGTH_BYTES:].tobytes(), "little")
        return body[:length], body[length:-_LENGTH_BYTES].data

    def write(self, weights: NDArray[np.uint8], header: bytes, limit: int) -> None:
        """`limit` is the most bytes in the folder. Raises OSError."""
        pieces = weights.data, header, len(weights).to_bytes(_LENGTH_BYTES, "little")
        make_private_folder(self.path.parent)
        self._make_room(sum(map(len, pieces)) + _CHECKSUM_BYTES, limit)
        descriptor, partial = tempfile.mkstemp(".tmp", f"{self.path.name}.", self.path.parent)
        try:
            with open(descriptor, "wb") as stream:
                stream.writelines([*pieces, self._checksum(*pieces)])
            if self._existed or not self.path.exists():  # else a replica has just written it, and the two share that
                os.replace(partial, self.path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _checksum(self, *pieces: memoryview | bytes) -> bytes:
        """It covers the name too, so a file under another's name is damaged."""
        checksum = xxh3_128(self.path.name.encode())
        for piece in pieces:
            checksum.update(piece)
        return checksum.digest()

    def _make_room(self, size: int, limit: int) -> None:
        """The least recently used files go first. None goes that is running, or if that would not be enough."""
        held, idle = 0, []
        for file, status in _listed(self.path.parent):
            partial = file.suffix == ".tmp"
            busy = time.time() - status.st_mtime < _ABANDONED_SECONDS if partial else _is_mapped(file)
            ours = file.name.startswith(self.path.name)
            if not busy and not (file == self.path and not self._existed):
                if partial or file.name.partition("-")[0] == self.path.name.partition("-")[0]:
                    file.unlink(missing_ok=True)
                    continue
                idle.append((status.st_mtime, status.st_size, file))
            held += 0 if ours else status.st_size
        disk = shutil.disk_usage(self.path.parent)
        over_limit, over_disk = held + size - limit, size + min(_SPARE_DISK, disk.total // 10) - disk.free
        if over_limit > (spare := sum(taken for _, taken, _ in idle)):
            raise OSError(errno.EDQUOT, "it does not fit in --packed-cache-size")
        if over_disk > spare:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        excess = max(over_limit, over_disk)
        for _, taken, file in sorted(idle):
            if excess > 0:
                file.unlink(missing_ok=True)
                excess -= taken


def _listed(folder: Path) -> list[tuple[Path, os.stat_result]]:
    files = []
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            files += [(file, file.stat())] if _OWN_FILE.fullmatch(file.name) else []
    return files


def _is_local(file: Path) -> bool:
    place = file.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.lower() in _LOCAL_FILE_SYSTEMS


def _is_mapped(file: Path) -> bool:
    if sys.platform == "win32":
        return False
    try:
        with open(file, "rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _mapped(stream: IO[bytes]) -> NDArray[np.uint8]:
    """The map keeps a copy of the descriptor, and so the lock, for as long as any view of it lives."""
    if sys.platform != "win32":
        fcntl.flock(stream, fcntl.LOCK_SH)
    return as_array(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def as_array(pages: mmap.mmap, *, huge: bool = True) -> NDArray[np.uint8]:
    """Its pages are `huge` where the system has such, which for a file also depends on its file system."""
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _copied(stream: IO[bytes]) -> NDArray[np.uint8]:
    pages = as_array(mmap.mmap(-1, os.fstat(stream.fileno()).st_size, access=mmap.ACCESS_COPY))
    stream.readinto(pages.data)  # type: ignore[attr-defined]
    return pages
