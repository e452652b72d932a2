"""A runner with no model, whose tokens depend on what is really in its blocks and state slots."""

import json
import zlib

from tokenport_server.engine.blocks import BLOCK_SIZE, Kind
from tokenport_server.engine.messages import PromptRead, Score, TokenMade
from tokenport_server.engine.step import NO_TOKEN, Outcome

VOCABULARY = 20
RAISES, GIVES_NAN = 100, 101  # prompt tokens that break the model
COPIES = 10


def fingerprint(*values):
    return zlib.crc32(repr(values).encode())


def draw(context, request, choice):
    """With a seed of `COPIES` or more, most tokens repeat an earlier one, so drafts are often right, but not always."""
    number = fingerprint(context, request.sampling.seed, choice)
    if request.sampling.seed >= COPIES and number % 11 and len(context) >= 3:
        return context[-3]
    return number % VOCABULARY


def score(context, token):
    return Score(-float(fingerprint(context, token)), [])


def expected_scores(request):
    prompt = request.prompt
    return [score(prompt[:i], prompt[i]) for i in range(1, len(prompt))] if request.score_prompt else None


def expected_events(request, choice):
    """What a choice gives when nothing is cached, chunked or batched."""
    context = request.prompt + request.choices[choice]
    events = []
    for left in range(request.max_tokens - len(request.choices[choice]), 0, -1):
        token = draw(context, request, choice)
        finish = "stop" if token in request.stop_tokens else "length" if left == 1 else None
        events.append(TokenMade(choice, token, None if request.logprobs is None else score(context, token), finish))
        context.append(token)
        if finish:
            break
    return events or [TokenMade(choice, None, finish="length")]


def rows_of(step):
    return sum(chunk.end - chunk.start + len(chunk.draft) for chunk in step)


class SimulatedRunner:
    def __init__(self, limits):
        self.limits = limits
        self.slots = [None] * (limits.blocks * BLOCK_SIZE)
        self.window_slots = [None] * (limits.window_blocks * BLOCK_SIZE)
        self.states = [None] * limits.states
        self.steps = []  # each a list of chunks
        self.known = set()  # sequences that have run and were not released
        self.preemptions = 0
        self._released = set()

    @property
    def rows(self):
        return sum(map(rows_of, self.steps))

    def forward(self, chunks):
        self.steps.append(chunks)
        self._scribble(chunks)
        for chunk in chunks:
            sequence = chunk.sequence
            self.preemptions += sequence in self._released and sequence not in self.known
            self.known.add(sequence)
            tokens = self._tokens(chunk)
            # Like a real key, a slot depends on all that comes before it, in layers of every kind.
            before = self._read(sequence, chunk.start - 1) if chunk.start else sequence.request.cache_salt
            before = before if self._kinds_agree(sequence, chunk.start, before) else "garbage"
            for position, token in enumerate(tokens, chunk.start):
                before = self.slots[self._slot(sequence.blocks, position)] = self._entry(before, token)
                if self.limits.window_blocks:
                    self.window_slots[self._slot(sequence.window_blocks, position)] = before
                if position + 1 in sequence.states:
                    self.states[sequence.states[position + 1]] = before
            if RAISES in tokens:
                raise RuntimeError("a secret")

    def sample(self, masks):
        return [self._outcome(chunk) for chunk in self.steps[-1]]

    def release(self, sequence):
        self.known.discard(sequence)
        self._released.add(sequence)

    def _scribble(self, chunks):
        """A kernel may write in any order, so nothing that a step writes may be read in it."""
        for chunk in chunks:
            for length, slot in chunk.sequence.states.items():
                if chunk.start < length <= chunk.end + len(chunk.draft):
                    assert slot
                    self.states[slot] = None

    def _kinds_agree(self, sequence, start, before):
        if self.limits.states and start and self.states[sequence.states[start]] != before:
            return False
        seen = range(max(start - self.limits.window + 1, 0), start) if self.limits.window_blocks else ()
        return all(self.window_slots[self._slot(sequence.window_blocks, at)] == self._read(sequence, at) for at in seen)

    def _tokens(self, chunk):
        assert chunk.end <= len(chunk.sequence.tokens)
        return [*chunk.sequence.tokens[chunk.start : chunk.end], *chunk.draft]

    def _outcome(self, chunk):
        sequence, request = chunk.sequence, chunk.sequence.request
        outcome = Outcome(None, [])
        context, before = [], request.cache_salt
        for position in range(chunk.end if chunk.logit_rows else 0):
            entry = self._read(sequence, position)
            context.append(entry[1] if entry and entry == self._entry(before, entry[1]) else "garbage")
            before = entry
            if position < chunk.end - chunk.logit_rows:
                continue
            if GIVES_NAN in context:
                return Outcome(NO_TOKEN, [])
            if position + 1 < len(sequence.tokens):
                following = sequence.tokens[position + 1]
            else:
                following = outcome.token = draw(context, request, sequence.choice)
            if request.logprobs is not None:
                outcome.scores.append(score(context, following))
        return outcome

    def _entry(self, before, token):
        return fingerprint(before), token

    def _slot(self, table, position):
        return table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE

    def _read(self, sequence, position):
        return self.slots[self._slot(sequence.blocks, position)]


class SimulatedCopier:
    def __init__(self, runner):
        self._caches = {Kind.FULL: runner.slots, Kind.WINDOW: runner.window_slots, Kind.STATE: runner.states}

    def size(self, kind):
        return 1000

    def read(self, kind, blocks):
        texts = [json.dumps(self._caches[kind][self._span(kind, block)]) for block in blocks]
        return lambda: [memoryview(text.ljust(self.size(kind)).encode()) for text in texts]

    def write(self, kind, blocks, contents):
        for block, content in zip(blocks, contents, strict=True):
            self._caches[kind][self._span(kind, block)] = map(tuple, json.loads(bytes(content)))

    def _span(self, kind, block):
        length = 1 if kind is Kind.STATE else BLOCK_SIZE
        return slice(block * length, (block + 1) * length)


class Drafting(SimulatedRunner):
    step_costs = tuple(1 + more / 20 for more in range(24))

    def sample_drafted(self, chunks, masks):
        return [self._outcome(chunk) for chunk in chunks]


class Overlapping(SimulatedRunner):
    """Like a device, it works in the order of the calls, and reports a fault in a step only when that is fetched."""

    def __init__(self, limits):
        super().__init__(limits)
        self.fed = 0
        self._drawn, self._fault = {}, False

    def forward(self, chunks):
        self._fault = False
        try:
            super().forward(chunks)
        except RuntimeError:
            if len(self.steps) % 2:  # but some faults show at the launch
                raise
            self._fault = True

    def sample(self, masks):
        return self.start_sampling(masks)()

    def start_sampling(self, masks):
        fault = self._fault
        outcomes = [] if fault else super().sample(masks)
        self._drawn = {chunk.sequence: outcome.token for chunk, outcome in zip(self.steps[-1], outcomes, strict=False)}

        def fetch():
            if fault:
                raise RuntimeError("a secret")
            return outcomes

        return fetch

    def _tokens(self, chunk):
        if chunk.end <= len(chunk.sequence.tokens):
            return super()._tokens(chunk)
        self.fed += 1
        return [self._drawn.get(chunk.sequence)]


class DraftingAndOverlapping(Drafting, Overlapping):
    pass


def drain(engine):
    """Step until the engine is idle. Returns the events by request."""
    events = {}
    for _ in range(20_000):
        if not engine.busy:
            return events
        for request_id, event in engine.step():
            events.setdefault(request_id, []).append(event)
    raise AssertionError("the engine never became idle")


def made(events, choice=0):
    return [event for event in events if not isinstance(event, PromptRead) and event.choice == choice]
