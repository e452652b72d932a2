"""Digests of every byte of a checkpoint, equal on every machine that has equal files.

Reading large weights takes time, so a file's digest is remembered for as long as the file is provably untouched.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from platformdirs import user_cache_path
from xxhash import xxh3_128

from tokenport_server.errors import StartupError
from tokenport_server.files.locating import gguf_parts, read_settings, stored_weights

_SETTINGS_FILES = ("config.json", "quantize_config.json")
# These tell where and by what a file was saved.
_PROVENANCE = {"_name_or_path", "name_or_path", "base_model_name_or_path", "transformers_version", "peft_version"}

_PIECE_BYTES = 64 * 2**20  # that one thread hashes; part of the digest's definition
_READ_BYTES = 2**18  # stays in the processor's cache
_THREADS = 4
_REMEMBERED_BYTES = 2**24  # a smaller file is read in a few milliseconds
# A file's times are as coarse as its file system's clock, so a write soon after another may leave them as they were.
_SETTLED_NANOSECONDS = 2 * 10**9


class Identity(NamedTuple):
    """Any write changes it: `cp -p` and `touch` can set the time of modification, but not that of the change."""

    inode: int
    size: int
    modified: int
    changed: int


def identity(file: Path) -> Identity | None:
    """None if there is no such file."""
    try:
        status = file.stat()
    except OSError:
        return None
    return Identity(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def short_digest(*values: Any) -> str:
    """Of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def saved_settings(file: Path) -> dict[str, Any]:
    return {key: value for key, value in read_settings(file).items() if key not in _PROVENANCE}


def weight_paths(checkpoint: Path) -> list[Path]:
    """Of a folder or a GGUF file."""
    if checkpoint.is_file():
        return [checkpoint.with_name(name) for name in gguf_parts(checkpoint.name)]
    return [checkpoint / name for name in stored_weights(checkpoint)]


def settings_paths(checkpoint: Path) -> list[Path]:
    """The files that may say how to read and run the weights."""
    return [checkpoint / name for name in _SETTINGS_FILES] if checkpoint.is_dir() else []


def fingerprint(checkpoint: Path) -> str:
    """Of a folder's config and weights, or of a GGUF file."""
    return short_digest(list(map(saved_settings, settings_paths(checkpoint))), weights_digest(weight_paths(checkpoint)))


def weights_digest(files: Iterable[Path], abandoned: Event | None = None) -> str:
    """Of the files' bytes, in order. Raises StartupError, or CancelledError once `abandoned` is set."""
    with ThreadPoolExecutor(_THREADS, "digest") as threads:
        return short_digest([_file_digest(file, threads, abandoned or Event()) for file in files])


def changed_error(file: Path) -> StartupError:
    return StartupError(f"{file} changed while it was being loaded. Load the model again once it is whole.")


def _file_digest(file: Path, threads: ThreadPoolExecutor, abandoned: Event) -> str:
    now, before = time.time_ns(), identity(file)
    if before is None:
        raise StartupError(f"{file} is missing. Download the model again.")
    record = user_cache_path("tokenport") / "digests" / short_digest(os.path.realpath(file))
    with suppress(OSError, ValueError):
        digest, seal = record.read_text().split()
        if seal == short_digest(before, digest):  # so neither a stale record nor a damaged one counts
            return digest
    try:
        pieces = list(threads.map(partial(_piece_digest, file, abandoned), range(0, before.size, _PIECE_BYTES)))
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}.") from error
    if identity(file) != before:
        raise changed_error(file)
    digest = xxh3_128(b"".join(pieces)).hexdigest()
    # Windows has no time of change, and gives that of creation in its place.
    if before.size >= _REMEMBERED_BYTES and now - before.changed > _SETTLED_NANOSECONDS and os.name == "posix":
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(f"{digest} {short_digest(before, digest)}")
    return digest


def _piece_digest(file: Path, abandoned: Event, start: int) -> bytes:
    """Read and not mapped, since a mapped file that is cut short kills the process."""
    if abandoned.is_set():
        raise CancelledError
    digest, buffer, left = xxh3_128(), memoryview(bytearray(_READ_BYTES)), _PIECE_BYTES
    with open(file, "rb", buffering=0) as stream:
        stream.seek(start)
        while left and (count := stream.readinto(buffer[:left])):
            digest.update(buffer[:count])
            left -= count
    return digest.digest()
