"""Which blocks and state slots each sequence holds, and which prefixes can be taken up again. It has no tensors.

A sequence holds a full block for each of its tokens, window blocks only from its window to a little past its next
chunk, and one state slot. A step reads that slot and writes others, so a step that fails, is dropped or has computed a
wrong draft changes nothing. A written slot is never written again, so a snapshot is only a slot that has a digest.

To go on from a prefix takes all of its full blocks, the window blocks at its end, and the state at its end. The last
two are too large to keep everywhere, so they are kept at landmarks, and at a sequence's latest block.
"""

from collections.abc import Callable, Collection, Iterable, MutableSequence
from contextlib import suppress
from typing import NamedTuple

from tokenport_server.engine.blocks import BLOCK_SIZE, Kind, Pool, blocks_for
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import Chunk

Entry = tuple[Kind, bytes]  # a block or a snapshot, by its digest

# The longest chunk for which a sequence is sure of window blocks; a longer one takes what is free. It holds the longest
# image that cannot be cut, which is Gemma 4's.
_STRIDE = 1120
_WINDOW_MARGIN = 1024  # window blocks are kept for a prompt that parts up to this many tokens before a landmark
_GUESSES = (128, 1024, 8192)  # landmarks before the end of a prompt in which no message ends


def window_blocks_needed(window: int, rows: int) -> int:
    """The most that one sequence must hold, however long it is."""
    return blocks_for(window) + blocks_for(min(rows, _STRIDE)) + 1


class Hit(NamedTuple):
    tokens: int  # that need not be computed
    seen: int  # the tokens whose full blocks are cached, which may be more
    blocks: dict[Kind, list[int]]


class Cache:
    def __init__(
        self, blocks: int, window: int, window_blocks: int, states: int, rows: int, prefix_caching: bool
    ) -> None:
        """`states` counts slot 0, which stands for the state before any token, and is never handed out."""
        numbers = {Kind.FULL: range(blocks), Kind.WINDOW: range(window_blocks), Kind.STATE: range(1, states)}
        self.pools = {kind: Pool(each) for kind, each in numbers.items() if each}
        self._full = self.pools[Kind.FULL]
        self._windows, self._states = self.pools.get(Kind.WINDOW), self.pools.get(Kind.STATE)
        self._window, self._stride = window, min(rows, _STRIDE)
        self._prefix_caching = prefix_caching
        self.most_tokens = blocks * BLOCK_SIZE  # of one sequence
        if 0 < window_blocks < window_blocks_needed(window, rows):
            self.most_tokens = min(self.most_tokens, window_blocks * BLOCK_SIZE)
        self.most_sequences = self._states.size // 2 if self._states else rows
        # If lists, they collect for a lower tier what is new and worth keeping, and what ended sequences have used.
        self.made: list[Entry] | None = None
        self.used: list[Entry] | None = None

    def needs(self, kind: Kind, blocks: int) -> range:
        """The numbers of the digests that a kind must have, for a sequence to go on after so many blocks."""
        if kind is Kind.WINDOW:
            return range(max(blocks * BLOCK_SIZE - self._window + 1, 0) // BLOCK_SIZE, blocks)
        return range(max(blocks - 1, 0) if kind is Kind.STATE else 0, blocks)

    def longest(self, has: Callable[[Kind, int], bool], most: int) -> tuple[int, int]:
        """The blocks of the longest prefix for which every kind `has` what it needs, and of that of the full kind."""
        blocks = seen = next((index for index in range(most) if not has(Kind.FULL, index)), most)
        others = [kind for kind in self.pools if kind is not Kind.FULL]
        while True:
            gaps = (index for kind in others for index in reversed(self.needs(kind, blocks)) if not has(kind, index))
            if (gap := next(gaps, None)) is None:
                return blocks, seen
            blocks = gap

    def find(self, sequence: Sequence, reusable: int) -> Hit:
        """What is cached of a waiting sequence's start, up to `reusable` tokens."""
        pools, digest = self.pools, sequence.digest
        most = reusable // BLOCK_SIZE if self._prefix_caching else 0
        count, seen = self.longest(lambda kind, index: digest(index) in pools[kind].by_digest, most)
        digests = sequence.digests
        blocks = {kind: [pools[kind].by_digest[digests[i]] for i in self.needs(kind, count)] for kind in pools}
        return Hit(count * BLOCK_SIZE, seen * BLOCK_SIZE, blocks)

    def fits(
        self, sequence: Sequence, hit: Hit, spare: int, without: Collection[Sequence], beside: Collection[Sequence]
    ) -> bool:
        """Whether a sequence would leave `spare` blocks free, once some others have gone and those `beside` it come."""
        needed = sum(blocks_for(len(each.tokens)) for each in (sequence, *beside))
        given_up = (block for other in without for block in other.blocks)
        if needed + spare > self._full.room(hit.blocks[Kind.FULL], given_up):
            return False
        if not self._windows:
            return True
        first = self.needs(Kind.WINDOW, hit.tokens // BLOCK_SIZE).start
        needed = blocks_for(self._window_reach(len(sequence.tokens), hit.tokens)) - first
        needed += sum(blocks_for(self._window_reach(len(each.tokens), 0)) for each in beside)
        given_up = (block for other in without for block in other.window_blocks[other.window_start :])
        return needed + spare <= self._windows.room(hit.blocks[Kind.WINDOW], given_up)

    def admit(self, sequence: Sequence, hit: Hit) -> None:
        """Give blocks to a sequence that fits. The tokens of its hit count as computed."""
        for kind, blocks in hit.blocks.items():
            for block in blocks:
                self.pools[kind].share(block)
        sequence.computed = hit.tokens
        sequence.blocks.extend(hit.blocks[Kind.FULL])
        if self._windows:
            sequence.window_start = self.needs(Kind.WINDOW, hit.tokens // BLOCK_SIZE).start
            sequence.window_blocks.extend([0] * sequence.window_start + hit.blocks[Kind.WINDOW])
        if self._states and hit.tokens:
            sequence.states[hit.tokens] = hit.blocks[Kind.STATE][0]
        if self._prefix_caching and len(self.pools) > 1:
            sequence.landmarks = _landmarks(sequence, hit)
        self.grow(sequence, hit.tokens)

    def grow(self, sequence: Sequence, start: int, more: int = 0, spare: int = 0) -> bool:
        """Add the blocks that a chunk from `start` needs, were there `more` tokens. False if only `spare` are left."""
        length = len(sequence.tokens) + more
        grown = _extend(sequence.blocks, self._full, length, spare)
        if self._windows:
            grown &= _extend(sequence.window_blocks, self._windows, self._window_reach(length, start), spare)
        self._measure(sequence)
        return grown

    def prepare(self, chunks: list[Chunk], running: Collection[Sequence], overlaps: bool) -> bool:
        """Give a step what it writes to. A long chunk may be cut.

        False if the step must wait for slots, which happens only if it `overlaps` a step that is not yet recorded.
        """
        for chunk in chunks if self._windows else ():
            if chunk.end > chunk.sequence.room:
                self._cut_to_fit(chunk, spare=len(running))
        if not (pool := self._states):
            return True
        for sequence in () if overlaps else running:
            for length in [length for length in sequence.states if length > sequence.computed]:
                pool.release(sequence.states.pop(length))  # of a wrong draft, or of a step that was dropped
        if pool.free < len(chunks):
            return False
        for chunk in chunks:
            chunk.sequence.states[chunk.end] = pool.take()
        for chunk in chunks if self._prefix_caching else ():
            if (last := _whole_blocks(chunk.end)) > chunk.start:
                for length in dict.fromkeys([*sorted(chunk.sequence.landmarks, reverse=True), last]):
                    if chunk.start < length < chunk.end and pool.free:
                        chunk.sequence.states[length] = pool.take()
        return True

    def add_draft(self, chunk: Chunk, draft: list[int], spare: int) -> None:
        """Add as much as there is room for, while `spare` blocks stay free."""
        sequence = chunk.sequence
        self.grow(sequence, chunk.start, len(draft), spare)
        count = min(len(draft), sequence.room - chunk.end)
        if pool := self._states:
            count = min(count, pool.free)
            sequence.states |= {chunk.end + 1 + row: pool.take() for row in range(count)}
        chunk.draft = tuple(draft[:count])

    def advance(self, chunk: Chunk) -> None:
        """Record that a chunk has been computed."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        if chunk.end // BLOCK_SIZE > chunk.start // BLOCK_SIZE:
            self._pass_blocks(sequence, range(chunk.start // BLOCK_SIZE, chunk.end // BLOCK_SIZE))
        if pool := self._states:
            for length in sorted(length for length in sequence.states if length <= chunk.end):
                if length > chunk.start and not length % BLOCK_SIZE and self._prefix_caching:
                    self._snapshot(pool, sequence, length)
                if length < chunk.end:
                    pool.release(sequence.states.pop(length))

    def distrust(self, sequence: Sequence) -> list[Entry]:
        """Take all that a failed sequence has read or written out of the prefix cache."""
        entries = [(kind, digest) for kind in self.pools for digest in sequence.digests]
        for kind, digest in entries:
            self.pools[kind].forget(digest)
        return entries

    def release(self, sequence: Sequence) -> None:
        if self.used is not None and self._prefix_caching:
            count = sequence.computed // BLOCK_SIZE
            self.used += [(kind, sequence.digest(i)) for kind in self.pools for i in self.needs(kind, count)]
        # Last block first: a prefix's end is of no use without its start, so it should be evicted sooner.
        for block in reversed(sequence.blocks):
            self._full.release(block)
        for block in reversed(sequence.window_blocks[sequence.window_start :]):
            self.pools[Kind.WINDOW].release(block)
        for slot in sequence.states.values():
            self.pools[Kind.STATE].release(slot)
        del sequence.blocks[:], sequence.window_blocks[:]
        sequence.states.clear()
        sequence.computed = sequence.room = sequence.window_start = 0

    def _window_reach(self, length: int, start: int) -> int:
        """No block is given back within the first window, so all of that is taken at once."""
        return min(length, max(start, self._window) + self._stride)

    def _measure(self, sequence: Sequence) -> None:
        blocks = len(sequence.blocks)
        sequence.room = BLOCK_SIZE * (min(blocks, len(sequence.window_blocks)) if self._windows else blocks)

    def _cut_to_fit(self, chunk: Chunk, spare: int) -> None:
        _extend(chunk.sequence.window_blocks, self.pools[Kind.WINDOW], chunk.end, spare)
        self._measure(chunk.sequence)
        end = min(chunk.end, chunk.sequence.room)
        cut = chunk.end - (span[0] if (span := chunk.sequence.span_around(end)) else end)
        chunk.end, chunk.logit_rows = chunk.end - cut, max(chunk.logit_rows - cut, 0)

    def _pass_blocks(self, sequence: Sequence, filled: range) -> None:
        """Publish the blocks that have filled up, and give back those that have fallen out of the window."""
        for index in filled if self._prefix_caching else ():
            self._publish(Kind.FULL, sequence.blocks[index], sequence.digest(index), keep=True)
            if self._windows:
                keep = self._near_landmark(sequence, index)
                self._publish(Kind.WINDOW, sequence.window_blocks[index], sequence.digest(index), keep)
        if self._windows:
            first = self.needs(Kind.WINDOW, filled.stop).start
            for index in range(sequence.window_start, first):
                self._windows.release(sequence.window_blocks[index], self._near_landmark(sequence, index))
            sequence.window_start = first

    def _near_landmark(self, sequence: Sequence, index: int) -> bool:
        reach = self._window + _WINDOW_MARGIN
        return any(0 < length - index * BLOCK_SIZE <= reach for length in sequence.landmarks)

    def _snapshot(self, pool: Pool, sequence: Sequence, length: int) -> None:
        """One that is not at a landmark lasts only until the sequence's next."""
        at_landmark = length in sequence.landmarks
        digest = sequence.digest(length // BLOCK_SIZE - 1)
        if self._publish(Kind.STATE, sequence.states[length], digest, keep=at_landmark):
            if 0 < sequence.latest_snapshot < length:
                pool.forget(sequence.digest(sequence.latest_snapshot // BLOCK_SIZE - 1))
            sequence.latest_snapshot = 0 if at_landmark else length

    def _publish(self, kind: Kind, block: int, digest: bytes, keep: bool) -> bool:
        if keep and self.made is not None:
            self.made.append((kind, digest))
        return self.pools[kind].publish(block, digest)


def _extend(table: MutableSequence[int], pool: Pool, tokens: int, spare: int) -> bool:
    while len(table) * BLOCK_SIZE < tokens:
        if pool.free <= spare:
            return False
        table.append(pool.take())
    return True


def _whole_blocks(tokens: int) -> int:
    return tokens - tokens % BLOCK_SIZE


def _landmarks(sequence: Sequence, hit: Hit) -> frozenset[int]:
    """Where a prompt ends, where it was seen to part from another, and where its first and its last message end.

    The first message is often a system prompt that other chats share. The next turn of this chat may part just after
    the last, since templates rewrite the opening of an answer. A message ends with a token that would end an answer.
    """
    prompt = sequence.request.prompt
    lengths = {len(prompt) - 1, hit.tokens, hit.seen}  # a draw needs the last token's row, so no hit covers that
    ends = list(_first_and_last(prompt, sequence.request.stop_tokens))
    lengths.update((min(ends), max(ends)) if ends else (len(prompt) - back for back in _GUESSES))
    return frozenset(_whole_blocks(length) for length in lengths if length >= BLOCK_SIZE)


def _first_and_last(prompt: list[int], tokens: Iterable[int]) -> Iterable[int]:
    """The places of each token. One in the first block is passed over: some models also begin a text with it."""
    for token in set(tokens).intersection(prompt):
        with suppress(ValueError):
            yield prompt.index(token, BLOCK_SIZE)
            yield len(prompt) - 1 - prompt[::-1].index(token)
