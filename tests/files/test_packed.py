"""The folder of packed models."""

import errno
import gc
import os
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

from tokenport_server.files import packed
from tokenport_server.files.packed import PackedFile, mapped_bytes
from tokenport_server.hardware import free_memory

WEIGHTS = np.arange(10_000).astype(np.uint8)
SIZE = len(WEIGHTS) + len(b"header") + 24
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's locks and accounting")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(
        psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint=tmp_path.anchor, fstype="ext4")]
    )
    return tmp_path / "packed"


def write(model, release="0", limit=10**9, used=None):
    file = PackedFile(model * 16, release * 16)
    file.write(WEIGHTS, b"header", limit)
    if used:
        os.utime(file.path, (used, used))
    return file


def held(folder):
    return sorted(file.name[15] + file.name[17] for file in folder.iterdir())


@pytest.mark.parametrize("file_system", ["ext4", "nfs4"])
def test_a_file_reads_back_aligned_and_is_mapped_only_from_a_local_disk(folder, monkeypatch, file_system):
    mounts = [(folder.anchor, "ext4"), (str(folder.resolve()), file_system)]
    monkeypatch.setattr(
        psutil, "disk_partitions", lambda all: [Mock(mountpoint=at, fstype=kind) for at, kind in mounts]
    )
    weights, header = write("a").read()
    assert (weights.tobytes(), bytes(header), weights.ctypes.data % 128) == (WEIGHTS.tobytes(), b"header", 0)
    assert mapped_bytes() == (SIZE if file_system == "ext4" and sys.platform != "win32" else 0)


@pytest.mark.parametrize("length", [0, 10, 5000, SIZE - 1])
def test_a_file_that_was_cut_short_is_refused(length):
    os.truncate((file := write("a")).path, length)
    with pytest.raises(ValueError, match=r"damaged|empty"):
        file.read()


def test_a_file_under_another_name_is_refused():
    other = PackedFile("b" * 16, "0" * 16)
    write("a").path.rename(other.path)
    with pytest.raises(ValueError, match="damaged"):
        other.read()


def test_the_least_recently_used_make_way_but_not_one_that_is_running(folder):
    running = write("a").read()
    os.utime(next(folder.iterdir()), (1, 1))
    write("b", used=2).read()
    write("c", used=3)
    write("d", limit=3 * SIZE)
    assert held(folder) == ["a0", "b0", "d0"]
    assert running[0].tobytes() == WEIGHTS.tobytes()


def test_nothing_makes_way_for_a_model_that_cannot_fit(folder):
    write("a")
    with pytest.raises(OSError, match="--packed-cache-size"):
        write("b", limit=SIZE - 1)
    assert held(folder) == ["a0"]


def test_an_older_releases_file_and_an_abandoned_one_go_and_others_files_stay(folder):
    write("a", "0"), write("b", "0")
    for name, modified in (
        (f"{'c' * 16}-{'0' * 16}.x.tmp", (1, 1)),
        (f"{'d' * 16}-{'0' * 16}.x.tmp", None),
        ("e" * 20, None),
    ):
        (folder / name).touch()
        os.utime(folder / name, modified)
    write("a", "1")
    assert held(folder) == ["a1", "b0", "d0", "ee"]


def test_the_last_of_a_disk_is_left_free(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=100 * SIZE, free=10 * SIZE))
    with pytest.raises(OSError, match="nearly full"):
        write("a")
    assert held(folder) == []


def test_a_write_that_fails_leaves_nothing(folder, monkeypatch):
    monkeypatch.setattr(os, "replace", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    with pytest.raises(OSError, match="No space"):
        write("a")
    assert held(folder) == []


def test_replicas_that_start_together_end_up_with_one_file():
    slower = PackedFile("a" * 16, "0" * 16)
    inode = write("a").path.stat().st_ino
    slower.write(WEIGHTS, b"header", SIZE)
    assert slower.path.stat().st_ino == inode


@linux_only
def test_a_running_model_is_not_free_memory_and_costs_a_replica_none(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))
    file, cpu = write("a"), torch.device("cpu")
    weights, _ = file.read()
    assert (free_memory(cpu, tmp_path), file.needed_memory()) == (10**6 - SIZE, 0)
    del weights, _
    gc.collect()
    assert (free_memory(cpu, tmp_path), file.needed_memory()) == (10**6, SIZE)
