"""Where processes tell each other their counts. A store only keeps each one's latest word, and does no arithmetic.

So a store that has lost its data is whole again within a second, and a process that dies holds nothing for long.
"""

import asyncio
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

_REPLY_SECONDS = 0.5
_KEPT_SECONDS = 120  # longer than any count matters

Others = dict[str, dict[str, bytes]]  # by a key's name, then by process


class Store(Protocol):
    async def exchange(self, own: Mapping[str, bytes], expired: Sequence[tuple[str, str]]) -> Others:
        """Write this process's counts by name, and only then read the others'. Raises OSError.

        `expired` are the names and processes whose counts can go.
        """
        ...

    async def close(self) -> None: ...


class FolderStore:
    """For the processes of one command: a gateway's workers, or the two tiers of `serve`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._me = folder, uuid.uuid4().hex

    async def exchange(self, own: Mapping[str, bytes], expired: Sequence[tuple[str, str]]) -> Others:
        return {name: self._exchange(self._folder / name.encode().hex(), count) for name, count in own.items()}

    def _exchange(self, folder: Path, count: bytes) -> dict[str, bytes]:
        folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / self._me
        draft.write_bytes(count)
        draft.replace(folder / self._me)
        return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != self._me}

    async def close(self) -> None:
        pass


class RedisStore:
    """A hash for each name, with a field for each process. Valkey speaks the same protocol."""

    def __init__(self, url: str) -> None:
        """Raises ValueError, without showing the address, which may hold a password."""
        from redis.asyncio import Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        url = "redis" + url.removeprefix("valkey") if url.startswith("valkey") else url
        try:
            self._redis = Redis.from_url(url, retry=Retry(NoBackoff(), 1))
            self._redis.connection_pool.make_connection()  # it connects later, but checks the options now
        except (ValueError, TypeError):
            raise ValueError("--redis-url must be an address such as redis://:PASSWORD@HOST:6379/0.") from None
        self._me = uuid.uuid4().hex

    async def exchange(self, own: Mapping[str, bytes], expired: Sequence[tuple[str, str]]) -> Others:
        from redis import RedisError

        commands = self._redis.pipeline()
        for name, count in own.items():
            commands.hset(_hash(name), self._me, count)
            commands.expire(_hash(name), _KEPT_SECONDS)
            commands.hgetall(_hash(name))
        for name, process in expired:
            commands.hdel(_hash(name), process)
        commands.ping()
        try:
            async with asyncio.timeout(_REPLY_SECONDS):
                replies = await commands.execute()
        except RedisError as error:
            raise OSError(str(error)) from None
        return {
            name: {process.decode(): count for process, count in fields.items() if process.decode() != self._me}
            for name, fields in zip(own, replies[2::3], strict=False)
        }

    async def close(self) -> None:
        await self._redis.aclose()


def open_store(redis_url: str | None, folder: Path | None) -> Store | None:
    return RedisStore(redis_url) if redis_url else FolderStore(folder) if folder else None


def _hash(name: str) -> str:
    return f"tokenport:counts:{name}"
