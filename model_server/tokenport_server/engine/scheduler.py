"""Decides which sequences run. `budget.py` shares each step's rows between them.

There is no prefill or decode phase. Each sequence has a gap between `computed` and its length, and a step
spends one budget on closing gaps.

Tenants share the running places evenly, and within a tenant sequences go by rank. While the next in line cannot start,
much shorter ones may pass it, as guests: they give their room back as soon as that would let it start. Only so many
later sequences can outrank one, so no request starves.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass
from operator import attrgetter

from tokenport_server.engine.budget import Begun, gets_rows, share_rows
from tokenport_server.engine.cache import Cache, Hit
from tokenport_server.engine.images import ImageQueue
from tokenport_server.engine.sequence import Job, Sequence
from tokenport_server.engine.step import Chunk
from tokenport_server.engine.tiers import LowerTiers, Tiers

OVERTAKES = 4096  # one step of priority is worth this many places in the order of arrival
GUEST_RATIO = 8  # a sequence is this many times as long as its guests' prompts together, since their work may be lost
SURE_CHOICES = 8  # a request's running choices past so many give way to requests that have none


@dataclass(frozen=True)
class Limits:
    blocks: int
    sequences: int  # in one step
    rows: int  # in one step
    prefix_caching: bool = True
    window: int = 0  # of the layers that have `window_blocks`
    window_blocks: int = 0
    states: int = 0  # slots, counting slot 0
    spare_rows: int = 0  # that a step may have beyond `rows`, for an image that cannot be cut


def _tenant(sequence: Sequence) -> bytes:
    return sequence.request.tenant


def _rank(sequence: Sequence) -> tuple[int, int]:
    """Lower is better. Ids count up, so a preempted sequence, or a late choice of a request, keeps its turn."""
    return sequence.id + sequence.request.priority * OVERTAKES, sequence.id


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        on_release: Callable[[Sequence], None],
        lower: LowerTiers | None = None,
        images: ImageQueue | None = None,
    ) -> None:
        self.limits = limits
        self._on_release, self._images = on_release, images
        self.cache = Cache(
            limits.blocks,
            limits.window,
            limits.window_blocks,
            limits.states,
            limits.rows + limits.spare_rows,
            limits.prefix_caching,
        )
        self.tiers = Tiers(self.cache, lower) if lower and limits.prefix_caching else None
        self._most_running = min(limits.sequences, limits.rows, self.cache.most_sequences)
        self.waiting: dict[Sequence, Job] = {}  # these hold no blocks
        self.running: dict[Sequence, Job] = {}  # oldest first
        # Each tenant's waiting sequences by rank, and how many it has running. Neither keeps an empty entry.
        self._lines: OrderedDict[bytes, list[Sequence]] = OrderedDict()
        self._places: Counter[bytes] = Counter()
        self._guests: set[Sequence] = set()  # running ones that passed the first in line
        self._fetching: set[Sequence] = set()  # waiting ones that have left their line while the lower tiers are read
        self._encoding: set[Sequence] = set()  # and those that have left it while their images are encoded
        self.preemptions = 0
        self.hit_tokens: Counter[str] = Counter()  # by tier

    def enqueue(self, sequence: Sequence, job: Job) -> None:
        self.waiting[sequence] = job
        insort(self._lines.setdefault(_tenant(sequence), []), sequence, key=_rank)

    @property
    def only_encodes(self) -> bool:
        """Whether there is nothing to do until the tower has made some embeddings."""
        return not self.running and len(self.waiting) == len(self._encoding)

    def end_encoding(self, sequence: Sequence) -> None:
        self._encoding.remove(sequence)
        self.enqueue(sequence, self.waiting[sequence])

    def remove(self, sequence: Sequence) -> None:
        tenant = _tenant(sequence)
        if self.waiting.pop(sequence, None):
            if sequence not in self._fetching and sequence not in self._encoding:
                self._leave_line(sequence)
            self._fetching.discard(sequence)
            self._encoding.discard(sequence)
            if self.tiers:
                self.tiers.end_fetch(sequence)
        elif self.running.pop(sequence, None):
            self._places[tenant] -= 1
            if not self._places[tenant]:
                del self._places[tenant]
            if sequence in self._guests:
                self._guests.remove(sequence)
            elif tenant in self._lines:
                self._lines.move_to_end(tenant)  # it has had its turn
            self.cache.release(sequence)
            self._on_release(sequence)

    def distrust(self, sequence: Sequence) -> None:
        """Keep what a failed sequence has computed from all others."""
        entries = self.cache.distrust(sequence)
        if self.tiers:
            self.tiers.drop(entries)

    def plan(self, after: Iterable[Chunk] = ()) -> list[Chunk]:
        """The next step. It is empty only when no sequence can run, or when it must wait for the step it is `after`.

        That step is yet to be recorded. Preempting must wait for it, and so must the rest of a scored prompt.
        """
        begun = {chunk.sequence: chunk.end for chunk in after}
        for sequence in (
            self.tiers.work(idle=not self.running and bool(self._fetching or not self._lines)) if self.tiers else ()
        ):
            self._fetching.remove(sequence)
            self.enqueue(sequence, self.waiting[sequence])
        if begun and any(each in begun for each, job in self.running.items() if job.scores is not None):
            return []
        if not (self._make_room(begun) and self._admit(begun)):
            return []
        chunks = share_rows(self.running, begun, self.limits.rows, self.limits.spare_rows)
        if not self.cache.prepare(chunks, self.running, overlaps=bool(begun)):
            return []
        if self.tiers:
            self.tiers.save_evicted()
        # Neighbours with the same adapter share one pass over its weights.
        return sorted(chunks, key=attrgetter("sequence.request.adapter"))

    def add_draft(self, chunk: Chunk, draft: list[int]) -> None:
        """Add as much as has slots. A guess takes no block that a running sequence may soon need."""
        self.cache.add_draft(chunk, draft, spare=len(self.running))
        if self.tiers:
            self.tiers.save_evicted()

    def _leave_line(self, sequence: Sequence) -> None:
        line = self._lines[_tenant(sequence)]
        del line[bisect_left(line, _rank(sequence), key=_rank)]
        if not line:
            del self._lines[_tenant(sequence)]

    def _make_room(self, begun: Begun) -> bool:
        """Give each running sequence a slot for its newest token. A preempted one is computed again later."""
        for sequence in [each for each in self.running if len(each.tokens) >= each.room]:
            start = begun.get(sequence, sequence.computed)
            while sequence in self.running and not self.cache.grow(sequence, start, more=start == len(sequence.tokens)):
                if begun:
                    return False
                self._preempt(self.running)
        return True

    def _admit(self, begun: Begun) -> bool:
        """Start waiting sequences. False if one needs another's room, which must wait for the step that has `begun`."""
        started: set[Sequence] = set()  # none of them gives way in this step, so that the loop ends
        while self._lines:
            sequence = first = self._next()
            in_the_way = self._room_for(first, begun, started, in_turn=True)
            if in_the_way is None and (short := self._overtaker(first)):
                sequence, in_the_way = short, self._room_for(short, begun, started, in_turn=False)
            if in_the_way is None:
                break
            if in_the_way and not self.tiers and self._awaits_images(sequence):  # nobody gives way to it in vain
                continue
            if in_the_way and begun:
                return False
            while in_the_way and not self._fits(sequence, self._hit(sequence)):
                in_the_way.remove(self._preempt(in_the_way))
            hit = self._hit(sequence)
            if self.tiers and self.tiers.fetch(sequence, hit, self._reusable(sequence)):
                self._leave_line(sequence)
                self._fetching.add(sequence)
            elif not self._awaits_images(sequence):
                self._start(sequence, hit, as_guest=sequence is not first)
                started.add(sequence)
        return True

    def _awaits_images(self, sequence: Sequence) -> bool:
        """If so, it leaves its line, and holds nothing that others could use."""
        if not (self._images and sequence.request.images):
            return False
        if awaits := self._images.holds_back(sequence, self._hit(sequence).tokens):
            self._leave_line(sequence)
            self._encoding.add(sequence)
        return awaits

    def _next(self) -> Sequence:
        """The first in line of the tenant with the fewest places; among equals, of the one that has waited longest."""
        guests = Counter(map(_tenant, self._guests))  # or a tenant's guests would cost its first in line the turn
        return self._lines[min(self._lines, key=lambda tenant: self._places[tenant] - guests[tenant])][0]

    def _overtaker(self, first: Sequence) -> Sequence | None:
        """The shortest sequence of the requests that run nothing yet, if it may pass the first in line."""
        has_surplus = bool(self._surplus())
        if not has_surplus and len(self.running) >= self._most_running:
            return None
        served = {*self.running.values(), *(self.waiting[sequence] for sequence in self._fetching | self._encoding)}
        unserved = (sequence for sequence, job in self.waiting.items() if job not in served)
        short = min(unserved, key=lambda sequence: len(sequence.tokens), default=None)
        if short is None or (has_surplus and self.waiting[first] in served):
            return short
        passed = sum(len(guest.request.prompt) for guest in self._guests_of(first))
        return short if (passed + len(short.tokens)) * GUEST_RATIO <= len(first.tokens) else None

    def _guests_of(self, sequence: Sequence) -> set[Sequence]:
        return {guest for guest in self._guests if guest.id > sequence.id}

    def _room_for(self, sequence: Sequence, begun: Begun, keep: Set[Sequence], in_turn: bool) -> set[Sequence] | None:
        """Running sequences that must give way to this one, as far as it needs. None if it cannot start even so."""
        is_full = len(self.running) >= self._most_running
        if is_full and self._giving_way_to(sequence, in_turn) <= keep:  # so its prefix is not looked up in vain
            return None
        job, hit = self.waiting[sequence], self._hit(sequence)
        needed, rows = len(sequence.tokens) - hit.tokens, self.limits.rows + is_full  # with a place comes its row
        if not gets_rows(needed, job.scores is not None, self.running, begun, rows):
            return None
        if self._fits(sequence, hit):
            return set()
        others = self._giving_way_to(sequence, in_turn) - keep
        return others if others and self._fits(sequence, hit, without=others) else None

    def _giving_way_to(self, sequence: Sequence, in_turn: bool) -> set[Sequence]:
        """The running sequences that would give way to a waiting one."""
        tenant, others = _tenant(sequence), set()
        if self.waiting[sequence] not in self.running.values():
            others |= {each for each in self._surplus() if _tenant(each) == tenant}
            others |= self._guests_of(sequence) if in_turn else set()
        for rival, places in self._places.items() if in_turn else ():
            if places > (fair := self._places[tenant] + 1):
                others.update(sorted((each for each in self.running if _tenant(each) == rival), key=_rank)[fair:])
        return others

    def _surplus(self) -> set[Sequence]:
        """Each request's running choices past its first `SURE_CHOICES`."""
        wide = (job for job, count in Counter(self.running.values()).items() if count > SURE_CHOICES)
        choices = ([each for each in job.choices.values() if each in self.running] for job in wide)
        return {each for running in choices for each in running[SURE_CHOICES:]}

    def _reusable(self, sequence: Sequence) -> int:
        reusable = len(sequence.tokens) - 1  # a draw needs the last row's logits
        scores = self.waiting[sequence].scores
        return reusable if scores is None else min(reusable, len(scores))

    def _hit(self, sequence: Sequence) -> Hit:
        return self.cache.find(sequence, self._reusable(sequence))

    def _fits(self, sequence: Sequence, hit: Hit, without: Collection[Sequence] = ()) -> bool:
        """Each that goes on running keeps a block to grow into, or the newcomer would be preempted at once."""
        staying = len(self.running) - len(without) + len(self._fetching)
        return staying < self._most_running and self.cache.fits(sequence, hit, staying, without, self._fetching)

    def _start(self, sequence: Sequence, hit: Hit, as_guest: bool) -> None:
        job = self.waiting[sequence]
        self.cache.admit(sequence, hit)
        fetched = self.tiers.end_fetch(sequence, hit.tokens) if self.tiers else Counter()
        self.hit_tokens.update(fetched, cache=hit.tokens - fetched.total())
        self.remove(sequence)
        self.running[sequence] = job
        self._places[_tenant(sequence)] += 1
        if as_guest:
            self._guests.add(sequence)
        job.cached_tokens = min(job.cached_tokens, sequence.computed)

    def _preempt(self, candidates: Iterable[Sequence]) -> Sequence:
        surplus = self._surplus()
        victim = max(candidates, key=lambda each: (self._places[_tenant(each)], each in surplus, _rank(each)))
        job = self.running[victim]
        self.remove(victim)
        self.enqueue(victim, job)
        self.preemptions += 1
        return victim
