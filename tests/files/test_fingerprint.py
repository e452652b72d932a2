"""A digest covers every byte, and a remembered one is used only for the very file that it was made of."""

import os
import random
import shutil
from concurrent.futures import CancelledError
from threading import Event

import pytest

from tokenport_server.errors import StartupError
from tokenport_server.files import fingerprint
from tokenport_server.files.fingerprint import weights_digest

_SIZE = 10_000


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "user_cache_path", lambda _: tmp_path / "cache")
    for name, value in {"_PIECE_BYTES": 3000, "_READ_BYTES": 700, "_REMEMBERED_BYTES": 0}.items():
        monkeypatch.setattr(fingerprint, name, value)
    (tmp_path / "weights").write_bytes(random.Random(0).randbytes(_SIZE))
    return tmp_path / "weights"


@pytest.fixture
def reads(monkeypatch):
    """The file of each piece that is hashed. Every file counts as written long ago."""
    files, real = [], fingerprint._piece_digest
    monkeypatch.setattr(fingerprint, "_SETTLED_NANOSECONDS", -(10**12))
    monkeypatch.setattr(fingerprint, "_piece_digest", lambda file, *more: files.append(file) or real(file, *more))
    return files


def _flip(file, place):
    """In place, and with the time of modification kept, as `cp -p` or `rsync --inplace` may."""
    before = file.stat()
    with open(file, "r+b") as stream:
        stream.seek(place)
        byte = stream.read(1)[0]
        stream.seek(place)
        stream.write(bytes([byte ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock has moved on
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_every_byte_counts_and_the_place_does_not(file, reads):
    digests = [weights_digest([file])]
    assert weights_digest([shutil.copy(file, file.with_name("copy"))]) == digests[0]
    for place in [0, 699, 700, 2999, 3000, _SIZE - 1, *random.Random(1).sample(range(_SIZE), 10)]:
        _flip(file, place)
        digests.append(weights_digest([file]))
    assert len(set(digests)) == len(digests)


def test_an_untouched_file_is_not_read_again_unless_its_record_is_damaged(file, reads):
    digest = weights_digest([file])
    reads.clear()
    assert (weights_digest([file]), reads) == (digest, [])
    [record] = (file.parent / "cache/digests").iterdir()
    for damaged in b"", b"\xff", b"x" + record.read_bytes()[1:]:
        record.write_bytes(damaged)
        assert weights_digest([file]) == digest


def test_a_file_that_was_just_written_is_not_remembered(file, monkeypatch):
    monkeypatch.setattr(fingerprint.time, "time_ns", lambda: file.stat().st_ctime_ns + 10**9)
    weights_digest([file])
    assert not (file.parent / "cache").exists()


def test_no_cache_folder_is_needed(file, reads):
    (file.parent / "cache").write_text("not a folder")
    assert weights_digest([file]) == weights_digest([file])


def test_a_file_that_changes_as_it_is_hashed_is_refused(file, monkeypatch):
    monkeypatch.setattr(fingerprint, "_piece_digest", lambda _, __, start: (start or _flip(file, 0), b"")[1])
    with pytest.raises(StartupError, match="weights changed while it was being loaded"):
        weights_digest([file])


def test_hashing_ends_when_the_load_is_abandoned(file):
    (abandoned := Event()).set()
    with pytest.raises(CancelledError):
        weights_digest([file], abandoned)
