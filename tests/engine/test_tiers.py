"""Prefixes that outlast eviction and restarts, and what a bad folder costs."""

import errno
import os
import random
import shutil
import stat
import threading
from dataclasses import replace

import pytest
from msgspec import structs

from tests.engine.simulation import GIVES_NAN, SimulatedCopier, SimulatedRunner, drain, expected_events, made
from tests.engine.test_kinds import END, HYBRID, WINDOWED, ask, request
from tokenport_server.engine import stores, tiers
from tokenport_server.engine.blocks import Kind
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.scheduler import Limits
from tokenport_server.engine.stores import FolderStore, HostStore
from tokenport_server.engine.tiers import LowerTiers

PLAIN = Limits(blocks=400, sequences=8, rows=256)
PROMPT = request([1] * 200, max_tokens=3)
every_kind = pytest.mark.parametrize("limits", [PLAIN, HYBRID, WINDOWED], ids=["plain", "hybrid", "windowed"])


def start(folder=None, limits=PLAIN, size=2**24, identity=b"model", host=0):
    runner = SimulatedRunner(limits)
    store = FolderStore(folder, size, identity) if folder else None
    return Engine(runner, limits, tiers=LowerTiers(SimulatedCopier(runner), HostStore(host) if host else None, store))


def cached(engine, asked=PROMPT):
    """Once the answer is right, and all that it made is written."""
    return ask(engine, asked)[0]


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@every_kind
def test_a_prompt_outlasts_a_restart(tmp_path, limits):
    assert cached(start(tmp_path, limits)) == 0
    engine = start(tmp_path, limits)
    assert [cached(engine), cached(engine)] == [192, 192]
    assert engine.stats().hit_tokens == {"disk": 192, "cache": 192}


@every_kind
def test_another_replica_finds_a_running_streams_prompt_and_an_ended_ones_answer(tmp_path, limits):
    first, asked = start(tmp_path, limits), request([1] * 200 + [END], max_tokens=100)
    first.add(0, asked)
    while first.stats().step_tokens < 210:
        first.step()
    while first.scheduler.tiers.busy:
        first.scheduler.tiers.work(idle=True)
    assert cached(start(tmp_path, limits)) == 192
    drain(first)
    answer = [event.token for event in expected_events(asked, 0)]
    assert cached(start(tmp_path, limits), request(asked.prompt + answer)) == 288


def test_a_prompt_that_is_evicted_at_once_is_kept(tmp_path):
    engine = start(tmp_path, replace(PLAIN, blocks=7))
    for token in range(4):
        engine.add(token, request([token] * 200))
    drain(engine)
    assert [cached(start(tmp_path), request([token] * 200)) for token in range(4)] == [192] * 4


@every_kind
def test_host_memory_takes_what_is_evicted(limits):
    small = replace(limits, blocks=8, window_blocks=limits.window_blocks and 8, states=limits.states and 5)
    engine = start(limits=small, host=2**20)
    assert [cached(engine, request([token] * 200)) for token in (1, 2, 3, 1)] == [0, 0, 0, 192]
    assert engine.stats().hit_tokens == {"host": 192, "cache": 0}


def test_host_memory_keeps_to_its_size():
    engine = start(limits=replace(PLAIN, blocks=8), host=10_000)
    assert [cached(engine, request([token] * 200)) for token in (1, 2, 3, 4, 1)] == [0] * 5


def test_a_block_serves_no_other_model_adapter_or_tenant(tmp_path):
    cached(start(tmp_path))
    assert cached(start(tmp_path, identity=b"other")) == 0
    assert cached(start(tmp_path), structs.replace(PROMPT, adapter="other")) == 0
    assert cached(start(tmp_path), structs.replace(PROMPT, cache_salt=b"other")) == 0


@pytest.mark.skipif(os.name != "posix", reason="modes")
def test_only_the_owner_reads_the_folder(tmp_path):
    cached(start(tmp_path / "new"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


@pytest.mark.skipif(os.name != "posix", reason="owners")
def test_another_users_files_are_never_read_though_they_came_after_the_start(tmp_path, monkeypatch, caplog):
    engine = start(tmp_path)
    cached(start(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert cached(engine) == 0
    assert [record.message.count("another user") for record in caplog.records] == [1]


def test_the_folder_keeps_to_its_size_and_to_its_own_files(tmp_path):
    engine, size = start(tmp_path, size=16 * 4096), 16 * 4096
    (notes := tmp_path / "blocks" / "notes").write_text("mine")
    os.utime(notes, (0, 0))
    for token in (1, 2, 3, 1, 4):
        cached(engine, request([token] * 200))
        assert (len(files(tmp_path)) - 1) * 4096 <= size
    assert notes.exists()
    assert [cached(start(tmp_path), request([token] * 200)) for token in (1, 4, 2)] == [192, 192, 0]


@pytest.mark.parametrize("writers", [2, 4])
def test_each_writer_past_the_second_adds_at_most_a_sixteenth_to_the_folder(tmp_path, writers):
    limit, totals = 64 * 4096, []
    folders = [FolderStore(tmp_path, limit, b"model") for _ in range(writers)]
    for number, folder in enumerate(random.Random(0).choices(folders, k=300)):
        folder.put((Kind.FULL, b"%d" % number), memoryview(b"block"), used=number)
        totals.append(len(os.listdir(tmp_path / "blocks")) * 4096)
    assert limit * 7 // 8 < max(totals) <= limit + (writers - 2) * limit // 16


@every_kind
@pytest.mark.parametrize(
    "damage",
    [lambda own, _: own[:500], lambda own, _: b"", lambda own, _: own[:-1] + b"x", lambda _, other: other],
    ids=["cut", "empty", "changed", "swapped"],
)
def test_a_damaged_file_costs_only_the_hit(tmp_path, caplog, limits, damage):
    cached(start(tmp_path, limits))
    contents = [(file, file.read_bytes()) for file in files(tmp_path)]
    for index, (file, own) in enumerate(contents):
        file.write_bytes(damage(own, contents[index - 1][1]))
    assert cached(start(tmp_path, limits)) == 0
    assert [record.message.count("a damaged file") for record in caplog.records] == [1]
    assert cached(start(tmp_path, limits)) == 192


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_folder_that_takes_no_writes_still_gives_hits(tmp_path, caplog, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    cached(start(tmp_path))
    before = files(tmp_path)
    monkeypatch.setattr(stores.os, "replace", refuse)
    monkeypatch.setattr(stores, "_PAUSE_SECONDS", 0)
    engine = start(tmp_path)
    assert [cached(engine, request([token] * 200)) for token in (2, 3, 1)] == [0, 0, 192]
    assert [record.message.count(os.strerror(number)) for record in caplog.records] == [1]
    assert sorted(files(tmp_path)) == sorted(before)


def test_a_folder_that_cannot_be_made_costs_only_the_hit(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert cached(start(tmp_path / "file" / "folder")) == 0
    assert len(caplog.records) == 1


def test_a_folder_may_be_deleted_at_any_time(tmp_path):
    engine = start(tmp_path / "cache")
    cached(engine)
    shutil.rmtree(tmp_path / "cache")
    cached(engine)
    assert cached(start(tmp_path / "cache")) == 192


def test_a_folder_that_hangs_holds_up_no_step(tmp_path, monkeypatch, caplog):
    engine, answers = start(tmp_path), threading.Event()
    monkeypatch.setattr(FolderStore, "has", lambda *_: not answers.wait())
    engine.add(0, PROMPT)
    engine.add(1, request([2] * 10, max_tokens=5))
    try:
        assert [owner for _ in range(5) for owner, _ in engine.step()] == [1] * 6
        monkeypatch.setattr(tiers, "_PATIENCE", 0)
        assert made(drain(engine)[0]) == expected_events(PROMPT, 0)
        assert "does not answer" in caplog.text
    finally:
        answers.set()


def test_what_a_failed_request_computed_is_not_kept(tmp_path):
    engine = start(tmp_path)
    engine.add(0, request([1] * 600 + [GIVES_NAN]))
    drain(engine)
    assert not files(tmp_path)
