"""The tiers under the cache: host memory, which takes what the cache evicts, and a folder, which takes what it makes.

Threads do all the waiting. The engine's own only copies blocks, between two steps. What a sequence finds in a tier is
put into the cache as free blocks, and the sequence then starts with an ordinary hit.
"""

import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Full, Queue
from threading import Event
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from tokenport_server.engine.blocks import BLOCK_SIZE, Kind
from tokenport_server.engine.cache import Cache, Entry, Hit
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.stores import FolderStore, HostStore, dated

_log = logging.getLogger(__name__)

_PATIENCE = 2.0  # the seconds that sequences wait for a tier that gives nothing
_PIECE_BYTES = 2**26  # are copied out together
_FOLDER_BACKLOG = 2**28  # bytes that are copied out and not yet written; more blocks wait in the cache
_HOST_BACKLOG = 2**31  # the same, but more blocks are lost
_MOST_OFFERS, _MOST_UNSAVED = 2**12, 2**16  # that wait for a folder that hangs
_READERS = 4
_READ_AHEAD = 64  # blocks


class Copier(Protocol):
    """Moves blocks between a model's cache and the host, in order with the model's steps."""

    def size(self, kind: Kind) -> int:
        """A block's bytes."""

    def read(self, kind: Kind, blocks: list[int]) -> Callable[[], list[memoryview]]:
        """The blocks may be overwritten at once. The returned call waits for their bytes, on any thread."""

    def write(self, kind: Kind, blocks: list[int], contents: list[memoryview]) -> None: ...


@dataclass(frozen=True)
class LowerTiers:
    copier: Copier
    host: HostStore | None = None
    folder: FolderStore | None = None


@dataclass(eq=False)
class _Fetch:
    cached: int  # the blocks that the sequence could go on from before it
    digests: list[bytes]
    tiers: dict[int, str] = field(default_factory=dict)  # where each block came from, by its number
    abandoned: bool = False
    reading: "Future[None] | None" = None


class _Block(NamedTuple):
    fetch: _Fetch
    kind: Kind
    number: int
    tier: str
    content: memoryview


class _Backlog:
    """A thread that stores copies, and the bytes that it has yet to store."""

    def __init__(self, name: str) -> None:
        self.thread = ThreadPoolExecutor(1, name)
        self._tasks: deque[tuple[Future[None], int]] = deque()

    def add(self, size: int, task: Callable[[], None]) -> None:
        self._tasks.append((self.thread.submit(task), max(size, 1)))

    def size(self) -> int:
        while self._tasks and self._tasks[0][0].done():
            self._tasks.popleft()
        return sum(size for _, size in self._tasks)


class Tiers:
    def __init__(self, cache: Cache, lower: LowerTiers) -> None:
        self._cache, self._copier, self._host, self._folder = cache, lower.copier, lower.host, lower.folder
        self._stores = [store for store in (lower.host, lower.folder) if store]
        self._to_host, self._to_folder = _Backlog("host tier"), _Backlog("folder tier")
        self._readers = ThreadPoolExecutor(_READERS, "tier reader")
        self._offers: deque[Future[list[tuple[Entry, int]]]] = deque()  # each gives what the folder lacks
        self._unsaved: dict[Entry, int] = {}  # with its time of use
        self._saving: set[Entry] = set()
        self._arrivals: Queue[_Block] = Queue(_READ_AHEAD)
        self._news = Event()
        self._fetches: WeakKeyDictionary[Sequence, _Fetch] = WeakKeyDictionary()  # until the sequence starts
        self._reading: dict[Sequence, _Fetch] = {}
        self._overdue: list[Future[None]] = []
        self._last_arrival = 0.0
        self._said: set[str] = set()
        if self._folder:
            cache.made, cache.used = [], []
        for pool in cache.pools.values() if self._host else ():
            pool.evicted = []

    @property
    def busy(self) -> bool:
        saving = self._cache.made or self._cache.used or self._offers or self._unsaved
        return bool(self._reading or saving or self._to_folder.size())

    def fetch(self, sequence: Sequence, hit: Hit, reusable: int) -> bool:
        """Look for more than a hit, once for each start. If True, the sequence waits until `work` returns it."""
        most, cached = reusable // BLOCK_SIZE, hit.tokens // BLOCK_SIZE
        self._overdue = [reading for reading in self._overdue if not reading.done()]
        if most <= cached or sequence in self._fetches or self._overdue:
            return False
        digests = [sequence.digest(index) for index in range(most)]
        for kind, pool in self._cache.pools.items():  # or what is fetched could evict what it builds on
            for index in self._cache.needs(kind, hit.seen // BLOCK_SIZE if kind is Kind.FULL else cached):
                pool.touch(digests[index])
        if not self._reading:
            self._last_arrival = time.monotonic()
        fetch = self._fetches[sequence] = self._reading[sequence] = _Fetch(cached, digests)
        fetch.reading = self._readers.submit(self._read, fetch)
        fetch.reading.add_done_callback(lambda _: self._news.set())
        return True

    def end_fetch(self, sequence: Sequence, tokens: int = 0) -> Counter[str]:
        """For a sequence that starts after so many `tokens`, or ends. Returns those that each lower tier gave."""
        self._reading.pop(sequence, None)
        found: Counter[str] = Counter()
        if fetch := self._fetches.pop(sequence, None):
            fetch.abandoned = True
            if fetch.tiers:  # a block that was in the cache all along was of no use without the last one fetched
                last = fetch.tiers[max(fetch.tiers)]
                for number in range(fetch.cached, min(tokens // BLOCK_SIZE, max(fetch.tiers) + 1)):
                    found[fetch.tiers.get(number, last)] += BLOCK_SIZE
        return found

    def work(self, idle: bool) -> list[Sequence]:
        """Between two steps. Returns the sequences whose fetch is over. If `idle`, it waits a moment for news."""
        if not self.busy:
            return []
        if idle and not (self._cache.made or self._cache.used) and self._arrivals.empty():
            self._news.wait(0.001)  # not long, since commands may come
        self._news.clear()
        if self._folder:
            self._save_new(self._folder)
        over = [sequence for sequence, fetch in self._reading.items() if fetch.reading and fetch.reading.done()]
        arrived = [self._arrivals.get() for _ in range(self._arrivals.qsize())]
        self._land([block for block in arrived if not block.fetch.abandoned])
        if over or arrived:
            self._last_arrival = time.monotonic()
        elif self._reading and time.monotonic() - self._last_arrival > _PATIENCE:
            self._say_once("The KV cache's folder does not answer. Prompts are computed until it does.")
            over = list(self._reading)
            self._overdue = [fetch.reading for fetch in self._reading.values() if fetch.reading]
        for sequence in over:
            self._reading.pop(sequence).abandoned = True
        return over

    def save_evicted(self) -> None:
        """Before anything writes to the blocks that have been handed out."""
        for kind, pool in self._cache.pools.items():
            if pool.evicted and (host := self._host):
                blocks = {(kind, digest): block for digest, block in pool.evicted if not host.touch((kind, digest))}
                pool.evicted.clear()
                if self._to_host.size() < _HOST_BACKLOG:
                    self._copy_out(blocks, self._to_host, host.put)

    def drop(self, entries: list[Entry]) -> None:
        for store, backlog in (self._host, self._to_host), (self._folder, self._to_folder):
            if store:
                backlog.add(0, partial(store.drop, entries))

    def _save_new(self, folder: FolderStore) -> None:
        """New blocks are copied at once, before anything can evict them. Used ones are if the folder lacks them."""
        cache = self._cache
        if cache.made and not folder.paused and len(self._unsaved) < _MOST_UNSAVED:
            self._unsaved.update(dated(cache.made))
        if cache.used and len(self._offers) < _MOST_OFFERS:
            self._offers.append(self._to_folder.thread.submit(folder.lacking, cache.used))
            self._offers[-1].add_done_callback(lambda _: self._news.set())
        cache.made, cache.used = [], []
        while self._offers and self._offers[0].done():
            self._unsaved.update(self._offers.popleft().result())
        room, blocks, times = min(_FOLDER_BACKLOG - self._to_folder.size(), _PIECE_BYTES), {}, {}
        for entry in list(self._unsaved) if room > 0 else ():
            (kind, digest), times[entry] = entry, self._unsaved.pop(entry)
            if (block := cache.pools[kind].by_digest.get(digest)) is not None and entry not in self._saving:
                blocks[entry] = block
                if (room := room - self._copier.size(kind)) <= 0:
                    break

        def put(entry: Entry, content: memoryview) -> None:
            folder.put(entry, content, times[entry])
            self._saving.discard(entry)

        self._saving.update(blocks)
        self._copy_out(blocks, self._to_folder, put)

    def _copy_out(self, blocks: dict[Entry, int], backlog: _Backlog, put: Callable[[Entry, memoryview], None]) -> None:
        for kind, entries in self._pieces(blocks):
            try:
                wait = self._copier.read(kind, [blocks[entry] for entry in entries])
            except Exception as error:  # such as a lack of memory
                self._say_once(f"Blocks could not be copied out of the KV cache, and are not kept: {error}")
                self._saving.difference_update(entries)
                continue

            def store(entries: list[Entry] = entries, wait: Callable[[], list[memoryview]] = wait) -> None:
                for entry, content in zip(entries, wait(), strict=True):
                    put(entry, content)

            backlog.add(len(entries) * self._copier.size(kind), store)

    def _pieces(self, entries: Iterable[Entry]) -> Iterable[tuple[Kind, list[Entry]]]:
        by_kind = defaultdict(list)
        for entry in entries:
            by_kind[entry[0]].append(entry)
        for kind, own in by_kind.items():
            count = max(_PIECE_BYTES // max(self._copier.size(kind), 1), 1)
            yield from ((kind, own[start : start + count]) for start in range(0, len(own), count))

    def _land(self, arrived: list[_Block]) -> None:
        for kind, pool in self._cache.pools.items() if arrived else ():
            own = {each.fetch.digests[each.number]: each for each in arrived if each.kind is kind}
            new = [(digest, each) for digest, each in own.items() if digest not in pool.by_digest][: pool.free]
            blocks = [pool.take() for _ in new]
            self.save_evicted()
            try:
                if new:
                    self._copier.write(kind, blocks, [each.content for _, each in new])
                for block, (digest, each) in zip(blocks, new, strict=True):
                    pool.publish(block, digest)
                    each.fetch.tiers[each.number] = each.tier
            except Exception as error:
                self._say_once(f"Blocks could not be copied into the KV cache, and are computed again: {error}")
            for block in blocks:
                pool.release(block)

    def _read(self, fetch: _Fetch) -> None:
        """On a reader's thread. What it sees of the cache may be out of date, which costs at most a hit."""
        cache, digests = self._cache, fetch.digests

        def has(kind: Kind, number: int) -> bool:
            digest = digests[number]
            return digest in cache.pools[kind].by_digest or any(store.has((kind, digest)) for store in self._stores)

        if self._host:
            self._to_host.thread.submit(lambda: None).result()  # what was evicted just now is on its way
        blocks, _ = cache.longest(has, len(digests))
        # It reads on past a damaged file, so that all of them are found and replaced at once.
        for kind, pool in cache.pools.items() if blocks > fetch.cached else ():
            for number in cache.needs(kind, blocks):
                if digests[number] not in pool.by_digest and not fetch.abandoned:
                    self._pass_on(fetch, kind, number)

    def _pass_on(self, fetch: _Fetch, kind: Kind, number: int) -> None:
        for store in self._stores:
            content = store.get((kind, fetch.digests[number]), self._copier.size(kind))
            while content is not None and not fetch.abandoned:
                with suppress(Full):
                    self._arrivals.put(_Block(fetch, kind, number, store.name, content), timeout=0.1)
                    self._news.set()
                    return

    def _say_once(self, message: str) -> None:
        if (topic := message.partition(":")[0]) not in self._said:
            self._said.add(topic)
            _log.warning(message)
