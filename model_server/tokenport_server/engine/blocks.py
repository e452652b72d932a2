"""Blocks, the unit in which the cache is handed out, and a pool of them: who holds each one, and what it caches."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from enum import IntEnum

BLOCK_SIZE = 32  # tokens


class Kind(IntEnum):
    """What a layer keeps of the tokens that it has read. Each kind has a pool of its own."""

    FULL = 0  # blocks of keys and values, for every token
    WINDOW = 1  # the same, for the latest tokens alone
    STATE = 2  # slots, each with the recurrent state after some token. To a pool, a slot is a block.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class Pool:
    """A block is free when no sequence holds it. A free block keeps what it caches until it is handed out again."""

    def __init__(self, numbers: range) -> None:
        self.size = len(numbers)
        self.by_digest: dict[bytes, int] = {}
        self.evicted: list[tuple[bytes, int]] | None = None  # if a list, it collects what `take` pushes out
        self._digests: dict[int, bytes] = {}
        self._holders = [0] * numbers.stop
        # The free blocks, in the order of handing out: those that cache nothing, those whose content is unlikely to be
        # wanted, and then the least recently used.
        self._empty = list(reversed(numbers))
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._likely: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._unlikely) + len(self._likely)

    @property
    def used(self) -> int:
        return self.size - self.free

    def room(self, hits: Iterable[int], given_up: Iterable[int]) -> int:
        """The blocks that a newcomer could have, counting the `hits` that it would share, once others let some go."""
        releases = Counter(given_up)
        freed = sum(count == self._holders[block] for block, count in releases.items())
        return self.free + freed + sum(self._holders[block] > releases.get(block, 0) for block in hits)

    def take(self) -> int:
        """Hold a free block, to write to it."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = (self._unlikely or self._likely).popitem(last=False)
            digest = self._digests.pop(block)
            del self.by_digest[digest]
            if self.evicted is not None:
                self.evicted.append((digest, block))
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Hold a block that `by_digest` gave, to read it."""
        self._holders[block] += 1
        self._unlikely.pop(block, None)
        self._likely.pop(block, None)

    def release(self, block: int, likely: bool = True) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block not in self._digests:
            self._empty.append(block)
        else:
            (self._likely if likely else self._unlikely)[block] = None

    def publish(self, block: int, digest: bytes) -> bool:
        """Let others find a held block, which is never written again. False if another has its content already."""
        if self.by_digest.setdefault(digest, block) != block:
            return False
        self._digests[block] = digest
        return True

    def forget(self, digest: bytes) -> None:
        if (block := self.by_digest.pop(digest, None)) is not None:
            del self._digests[block]
            self.share(block)
            self.release(block)

    def touch(self, digest: bytes) -> None:
        """Count a block as just used."""
        if (block := self.by_digest.get(digest)) is not None:
            self.share(block)
            self.release(block)
