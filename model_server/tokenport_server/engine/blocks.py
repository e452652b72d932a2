"""The KV cache's blocks: who holds each one, and which prefixes they cache."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from hashlib import sha256

from tokenport_server.engine.sequence import Sequence

BLOCK_SIZE = 32  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def _digest(sequence: Sequence, index: int) -> bytes:
    """Names a full block by its tokens, all the tokens before it, and the request's adapter and salt."""
    digests, request = sequence.digests, sequence.request
    while len(digests) <= index:
        start = len(digests) * BLOCK_SIZE
        before = digests[-1] if digests else sha256(f"salt{request.adapter}:".encode() + request.cache_salt).digest()
        digests.append(sha256(b"next" + before + array("i", sequence.tokens[start : start + BLOCK_SIZE])).digest())
    return digests[index]


class BlockPool:
    """A block is free when no sequence holds it. A free block keeps its prefix until it is handed out again."""

    def __init__(self, size: int, prefix_caching: bool) -> None:
        self._prefix_caching = prefix_caching
        self._holders = [0] * size
        # In the order of handing out: those that cache nothing, then the least recently used.
        self._free = OrderedDict.fromkeys(range(size))
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def cached(self, sequence: Sequence, reusable: int) -> list[int]:
        """The blocks that hold a waiting sequence's start, up to `reusable` tokens."""
        hits = []
        for index in range(reusable // BLOCK_SIZE if self._prefix_caching else 0):
            block = self._by_digest.get(_digest(sequence, index))
            if block is None:
                break
            hits.append(block)
        return hits

    def fits(self, sequence: Sequence, hits: list[int], spare: int, without: Iterable[Sequence] = ()) -> bool:
        """Whether blocks for all of a sequence's tokens would leave `spare` free, once some others gave theirs up."""
        given_up = Counter(block for other in without for block in other.blocks)
        freed = sum(count == self._holders[block] for block, count in given_up.items())
        shared = sum(self._holders[block] > given_up.get(block, 0) for block in hits)
        return blocks_for(len(sequence.tokens)) - shared + spare <= self.free + freed

    def admit(self, sequence: Sequence, hits: list[int]) -> None:
        """Give blocks to a sequence that fits. The tokens in its `hits` count as computed."""
        for block in hits:
            self._holders[block] += 1
            self._free.pop(block, None)
        sequence.blocks.extend(hits)
        sequence.computed = len(hits) * BLOCK_SIZE
        self.grow(sequence)

    def grow(self, sequence: Sequence, more: int = 0) -> bool:
        """Add blocks until all of a sequence's tokens fit, and `more`. False if they ran out."""
        while len(sequence.blocks) * BLOCK_SIZE < len(sequence.tokens) + more:
            if not self._free:
                return False
            block, _ = self._free.popitem(last=False)
            self._forget(block)
            self._holders[block] = 1
            sequence.blocks.append(block)
        return True

    def publish(self, sequence: Sequence, since: int) -> None:
        """Let others find the blocks that have filled up since `computed` was `since`."""
        if not self._prefix_caching:
            return
        for index in range(since // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
            digest, block = _digest(sequence, index), sequence.blocks[index]
            if self._by_digest.setdefault(digest, block) == block:
                self._digests[block] = digest

    def distrust(self, sequence: Sequence) -> None:
        """Take a failed sequence's blocks out of the prefix cache."""
        for block in sequence.blocks:
            self._forget(block)

    def release(self, sequence: Sequence) -> None:
        # Last block first: a prefix's end is of no use without its start, so it should be evicted sooner.
        for block in reversed(sequence.blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                if block not in self._digests:
                    self._free.move_to_end(block, last=False)
        del sequence.blocks[:]
        sequence.computed = 0

    def _forget(self, block: int) -> None:
        if block in self._digests:
            del self._by_digest[self._digests.pop(block)]
