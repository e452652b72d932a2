"""Holds keys to their limits on requests at once and on tokens a minute. It belongs to one event loop."""

import asyncio
import json
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from tokenport._access.stores import Others, Store
from tokenport._keys import Key

log = logging.getLogger(__name__)

_WINDOW_SECONDS = 60
_TICK_SECONDS = 1
_SILENT_SECONDS = 10  # a process that has said nothing for so long has died, and its requests with it
_SECOND_LOOK_SECONDS = 0.05

RATE_LIMIT_HEADERS = tuple(
    f"x-ratelimit-{figure}-{unit}" for unit in ("requests", "tokens") for figure in ("limit", "remaining", "reset")
)


@dataclass
class Count:
    """What one name uses."""

    requests: int = 0
    tokens: Counter[int] = field(default_factory=Counter)  # by the second at which they stop counting

    def forget(self, now: float) -> None:
        for second in [second for second in self.tokens if second <= now]:
            del self.tokens[second]

    def seconds_until_under(self, limit: int, now: float) -> int:
        left, until = self.tokens.total(), now
        for second in sorted(self.tokens):
            if left < limit:
                break
            left, until = left - self.tokens[second], second
        return math.ceil(until - now)

    def headers(self, key: Key, now: float) -> dict[str, str]:
        """OpenAI's. A reset is when the whole limit is free again, which for open requests can only be guessed."""
        requests = key.max_requests, self.requests, min(self.requests, 1)
        tokens = key.tokens_per_minute, self.tokens.total(), math.ceil(max(self.tokens, default=now) - now)
        headers: dict[str, str] = {}
        for names, (limit, used, reset) in (RATE_LIMIT_HEADERS[:3], requests), (RATE_LIMIT_HEADERS[3:], tokens):
            if limit:
                headers.update(zip(names, (str(limit), str(max(limit - used, 0)), f"{reset}s"), strict=True))
        return headers


class RateLimited(Exception):
    def __init__(self, limit: str, seconds: int, key: Key, headers: dict[str, str]) -> None:
        super().__init__(f"The key {key.name!r} is at its limit of {limit}. Try again in {seconds} s.")
        self.seconds = seconds
        self.headers = {**headers, "retry-after": str(seconds)}


@dataclass(eq=False)
class Lease:
    """An admitted request. Its tokens are read once a second and at its end, so a token costs nothing to count."""

    name: str
    tokens: Callable[[], int]  # so far
    headers: dict[str, str]
    charged: int = 0


@dataclass
class _Account:
    own: Count = field(default_factory=Count)
    others: Count = field(default_factory=Count)
    asking: int = 0  # requests that wait for the store's word; other processes take them as open


class Limiter:
    """A request is admitted while its key is under both limits, and is then never cut."""

    def __init__(self, store: Store | None = None, clock: Callable[[], float] = time.time) -> None:
        self._store, self._clock = store, clock
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._leases: set[Lease] = set()
        self._changed: set[str] = set()
        self._expired: list[tuple[str, str]] = []
        self._wake, self._exchanged = asyncio.Event(), asyncio.Event()
        self._store_is_down = False

    async def admit(self, key: Key, tokens: Callable[[], int]) -> Lease:
        """Raises RateLimited."""
        self._check(
            key, self._accounts[key.name].own
        )  # so a flood that this process can refuse costs the store nothing
        total = await self._total(key.name)
        if key.max_requests and total.requests >= key.max_requests:
            self._note(key.name)  # it no longer asks
            await asyncio.sleep(_SECOND_LOOK_SECONDS)  # a caller may hear of an end elsewhere before the store does
            total = await self._total(key.name)
        try:
            self._check(key, total)
        except RateLimited:
            self._note(key.name)
            raise
        total.requests += 1
        self._accounts[key.name].own.requests += 1
        self._leases.add(lease := Lease(key.name, tokens, total.headers(key, self._clock())))
        return lease

    def release(self, lease: Lease) -> None:
        """May be called again and again."""
        if lease in self._leases:
            self._leases.remove(lease)
            self._charge(lease)
            self._accounts[lease.name].own.requests -= 1
            self._note(lease.name)

    async def run(self) -> None:
        """For as long as requests are admitted."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                while store := self._store:
                    await self._wake.wait()
                    await self._exchange(store)
        finally:
            if self._store:
                if self._changed and not self._store_is_down:
                    await self._exchange(self._store)
                await self._store.close()

    def _check(self, key: Key, count: Count) -> None:
        count.forget(now := self._clock())
        if key.tokens_per_minute and count.tokens.total() >= key.tokens_per_minute:
            seconds = count.seconds_until_under(key.tokens_per_minute, now)
            raise RateLimited(f"{key.tokens_per_minute:,} tokens a minute", seconds, key, count.headers(key, now))
        if key.max_requests and count.requests >= key.max_requests:
            limit = f"{key.max_requests:,} request{'s' * (key.max_requests > 1)} at once"
            raise RateLimited(limit, 1, key, count.headers(key, now))

    async def _total(self, name: str) -> Count:
        """Over all processes. Each tells of its request before it looks, so two never take the same last place."""
        account = self._accounts[name]
        if self._store and not self._store_is_down:
            account.asking += 1
            self._note(name)
            try:
                await self._exchanged.wait()
            finally:
                account.asking -= 1
                self._changed.add(name)  # an admitted request leaves the sum as it was, so the next tick will do
        return Count(account.own.requests + account.others.requests, account.own.tokens + account.others.tokens)

    def _charge(self, lease: Lease) -> None:
        if (more := lease.tokens() - lease.charged) > 0:
            lease.charged += more
            self._accounts[lease.name].own.tokens[int(self._clock()) + _WINDOW_SECONDS] += more

    def _note(self, name: str) -> None:
        if self._store and not self._store_is_down:
            self._changed.add(name)
            self._wake.set()

    async def _tick(self) -> None:
        while True:
            for lease in self._leases:
                self._charge(lease)
            for name, account in self._accounts.items():
                account.own.forget(self._clock())
                if account.own.requests or account.own.tokens:
                    self._changed.add(name)
            self._wake.set()
            await asyncio.sleep(_TICK_SECONDS)

    async def _exchange(self, store: Store) -> None:
        """One at a time, for all the requests that have come since the last."""
        self._wake.clear()
        names, expired, exchanged = self._changed, self._expired, self._exchanged
        self._changed, self._expired, self._exchanged = set(), [], asyncio.Event()
        try:
            others = await store.exchange({name: self._written(self._accounts[name]) for name in names}, expired)
        except Exception as error:  # whatever ails the store must not hold up a request
            if not self._store_is_down:
                cause = str(error).rstrip(".") or "No reply in time"
                log.warning("Counts cannot be shared, so this process counts for itself. %s.", cause)
            self._store_is_down = True
            for account in self._accounts.values():
                account.others = Count()
            self._exchanged.set()  # those who came meanwhile need not wait for another failure
            self._exchanged = asyncio.Event()
        else:
            if self._store_is_down:
                log.info("Counts are shared again.")
            self._store_is_down = False
            self._add_up(others)
        finally:
            exchanged.set()

    def _written(self, account: _Account) -> bytes:
        return json.dumps(
            [self._clock(), account.own.requests + account.asking, [*account.own.tokens.items()]]
        ).encode()

    def _add_up(self, others: Others) -> None:
        now = self._clock()
        for name, counts in others.items():
            self._accounts[name].others = total = Count()
            for process, written in counts.items():
                with suppress(ValueError, TypeError):  # another program's data must not stop every limited key
                    said_at, requests, tokens = json.loads(written)
                    total.requests += requests if now - said_at < _SILENT_SECONDS else 0
                    total.tokens.update(dict(tokens))
                    if now - said_at > _WINDOW_SECONDS:
                        self._expired.append((name, process))
