"""Guesses a sequence's next tokens with a small model, which has a cache of its own.

It draws with the large model's seed at the same position, and so with the same noise. It reads a sequence only when a
draft should pay, so a busy engine spends nothing on it.
"""

import dataclasses
import logging
from dataclasses import dataclass, field
from math import exp

from msgspec.structs import replace

from tokenport_server.engine.cache import Cache
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import NO_TOKEN, Chunk, Runner

logger = logging.getLogger(__name__)

LONGEST_DRAFT = 7
MOST_SEQUENCES = 8  # that the small model follows at once

# How often a drafted token is right, until a sequence shows otherwise: in general, and by the fifth of 0 to 1 in which
# the small model puts its probability.
_FIRST_USUAL = 0.6
_FIRST_CHANCES = (0.3, 0.45, 0.55, 0.75, 0.9)
_LEARNING_RATE = 0.05
_RECOVERY_RATE = 0.01  # for each step without a draft, so that a sequence that has backed off tries again
_USUAL_SPEEDUP = 1.3  # a draft goes on only while that is faster than to start another
_SHORTEST_ANSWER = 64  # that is expected. An answer that is longer already should go on for as long again.
_PENALTY_WINDOW = 256  # penalties are counted anew for each draft, so only so many tokens are


@dataclass(frozen=True)
class DraftModel:
    runner: Runner
    blocks: int
    states: int  # slots, counting slot 0
    rows: int  # in one step
    context_length: int
    vocab_size: int
    # Its step takes the first, and the second for each row. The unit is the large model's step of one row.
    step_cost: float
    row_cost: float


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # for each token, that it and all before it are right


@dataclass(eq=False)
class _Shadow:
    """A sequence as the small model has it. The two share their list of tokens."""

    sequence: Sequence
    usual: float = _FIRST_USUAL
    chances: list[float] = field(default_factory=lambda: list(_FIRST_CHANCES))
    # Its last draft, which begins at `sequence.computed`: the tokens, the fifth of each, and how many have had a row.
    draft: Draft = field(default_factory=Draft)
    fifths: list[int] = field(default_factory=list)
    fed: int = 0


def longest_draft(sequence: Sequence) -> int:
    """The last token of an answer needs no row. So no draft passes the end of the context, either."""
    return min(LONGEST_DRAFT, sequence.request.max_tokens - sequence.made - 1)


class ModelDrafter:
    def __init__(self, model: DraftModel, step_costs: tuple[float, ...]) -> None:
        """`step_costs` is the large model's."""
        self._model, self._costs = model, step_costs
        self._cache = Cache(model.blocks, 0, 0, model.states, model.rows, prefix_caching=True)
        self._shadows: dict[Sequence, _Shadow] = {}

    def release(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._settle(shadow)
            self._cache.release(shadow.sequence)

    def worthwhile(self, sequences: list[Sequence], rows: int) -> list[Sequence]:
        """Those for which a draft should save time, in a step that has `rows` without. It runs no model."""
        able = [each for each in sequences if len(each.tokens) + LONGEST_DRAFT <= self._model.context_length]
        able = sorted(able, key=self._usual, reverse=True)[: min(MOST_SEQUENCES, len(self._costs) - rows)]
        saving = self._saving([self._usual(each) for each in able], rows, rows, 1.0) if able else 0
        chosen = [each for each in able if saving > 0 and self._repays_reading(each, saving / len(able))]
        for sequence in sequences:
            if sequence not in chosen and (shadow := self._shadows.get(sequence)):
                shadow.usual += _RECOVERY_RATE * (_FIRST_USUAL - shadow.usual)
        return chosen

    def draft(self, sequences: list[Sequence], rows: int) -> tuple[dict[Sequence, Draft], float]:
        """For some of the `worthwhile` sequences, and the time that it took. A fault costs only the drafts."""
        try:
            shadows = {shadow: each for each in sequences if (shadow := self._follow(each))}
            spent = self._extend(list(shadows), rows)
        except Exception:
            logger.exception("The draft model failed")
            for sequence in sequences:
                if shadow := self._shadows.get(sequence):
                    shadow.usual, shadow.fed = 0.0, 0
            return {}, 0.0
        return {sequence: shadow.draft for shadow, sequence in shadows.items() if shadow.draft.tokens}, spent

    def _usual(self, sequence: Sequence) -> float:
        return shadow.usual if (shadow := self._shadows.get(sequence)) else _FIRST_USUAL

    def _saving(self, chances: list[float], plain_rows: int, rows: int, speedup: float) -> float:
        """The time that one more token for each of some drafts should save, in a step that has `rows` so far."""
        token_time = self._costs[plain_rows - 1] / plain_rows / speedup
        checking = self._costs[rows - 1 + len(chances)] - self._costs[rows - 1]
        return sum(chances) * token_time - checking - self._cost(len(chances))

    def _cost(self, rows: int) -> float:
        return self._model.step_cost + self._model.row_cost * rows

    def _repays_reading(self, sequence: Sequence, saving: float) -> bool:
        """A long prompt is not read for a short answer. A step with drafts makes about two tokens."""
        shadow = self._shadows.get(sequence)
        read = (
            shadow.sequence.computed + shadow.fed if shadow else self._cache.find(sequence, len(sequence.tokens)).tokens
        )
        left = min(sequence.request.max_tokens - sequence.made, max(sequence.made, _SHORTEST_ANSWER))
        return (len(sequence.tokens) - read) * self._model.row_cost < saving * left / 2

    def _follow(self, sequence: Sequence) -> _Shadow | None:
        """Its shadow, with blocks for the tokens that it lacks. None if it has no row to run, or no room."""
        cache, tokens = self._cache, sequence.tokens
        if not (shadow := self._shadows.get(sequence)):
            sampling = sequence.request.sampling
            if not 0 <= sampling.penalty_window <= _PENALTY_WINDOW:
                sampling = replace(sampling, penalty_window=_PENALTY_WINDOW)
            request = replace(sequence.request, sampling=sampling, logprobs=0, images=())
            own = Sequence(sequence.id, request, sequence.choice, tokens)
            hit = cache.find(own, len(tokens) - 1)
            if len(self._shadows) >= MOST_SEQUENCES or not cache.fits(own, hit, 0, (), ()):
                return None
            cache.admit(own, hit)
            shadow = self._shadows[sequence] = _Shadow(own)
        self._settle(shadow)
        unread = tokens[shadow.sequence.computed :]
        known = unread and max(unread) < self._model.vocab_size
        return shadow if known and cache.grow(shadow.sequence, shadow.sequence.computed) else None

    def _settle(self, shadow: _Shadow) -> None:
        """Learn from the last draft, and keep the rows of the tokens that were right."""
        sequence, right = shadow.sequence, 0
        start = sequence.computed
        for drafted, fifth, token in zip(shadow.draft.tokens, shadow.fifths, sequence.tokens[start:], strict=False):
            shadow.usual += _LEARNING_RATE * ((drafted == token) - shadow.usual)
            shadow.chances[fifth] += _LEARNING_RATE * ((drafted == token) - shadow.chances[fifth])
            if drafted != token:
                break
            right += 1
        if (end := min(start + min(right, shadow.fed), len(sequence.tokens) - 1)) > start:
            self._cache.advance(Chunk(sequence, start, end, 0))
        shadow.draft, shadow.fifths, shadow.fed = Draft(), [], 0

    def _extend(self, shadows: list[_Shadow], plain_rows: int) -> float:
        """Read what the shadows lack, and then add a token to their drafts for as long as that should pay."""
        chunks = self._reading(shadows)
        if not (chunks and self._cache.prepare(list(chunks.values()), [each.sequence for each in chunks], False)):
            return 0.0
        going = self._step(chunks)
        for chunk in chunks.values():
            self._cache.advance(chunk)
        room = {shadow: self._reserve(shadow.sequence) for shadow in going}
        spent, rows = self._cost(len(chunks)), plain_rows + len(going)
        while True:
            going = [shadow for shadow in going if shadow.fed < room[shadow]]
            going = sorted(going, key=_next_chance, reverse=True)[: len(self._costs) - rows]
            savings = [
                self._saving([_next_chance(shadow) for shadow in going[:count]], plain_rows, rows, _USUAL_SPEEDUP)
                for count in range(1, len(going) + 1)
            ]
            if max(savings, default=0) <= 0:
                return spent
            chunks = {shadow: _next_row(shadow) for shadow in going[: savings.index(max(savings)) + 1]}
            going = self._step(chunks)
            for shadow in chunks:
                shadow.fed += 1
            spent, rows = spent + self._cost(len(chunks)), rows + len(going)

    def _reading(self, shadows: list[_Shadow]) -> dict[_Shadow, Chunk]:
        """As much as one step takes. A GPU has graphs only for steps in which every row has logits."""
        chunks, left = {}, self._model.rows
        for shadow in sorted(shadows, key=lambda each: len(each.sequence.tokens) - each.sequence.computed):
            start, length = shadow.sequence.computed, len(shadow.sequence.tokens)
            if rows := min(length - start, left):
                logit_rows = 0 if start + rows < length else rows if rows <= 2 else 1
                chunks[shadow], left = Chunk(shadow.sequence, start, start + rows, logit_rows), left - rows
        return chunks

    def _reserve(self, sequence: Sequence) -> int:
        """Make room for the rows of a draft, and count them. Its last token needs none, and nor does an answer's."""
        chunk = Chunk(sequence, sequence.computed, sequence.computed, 0)
        self._cache.add_draft(chunk, [0] * (longest_draft(sequence) - 1), spare=0)
        return len(chunk.draft)

    def _step(self, chunks: dict[_Shadow, Chunk]) -> list[_Shadow]:
        """Returns those whose drafts have grown."""
        runner, grown = self._model.runner, []
        runner.forward(list(chunks.values()))
        for shadow, outcome in zip(chunks, runner.sample({}), strict=True):
            if outcome.token in (None, NO_TOKEN) or outcome.token in shadow.sequence.request.stop_tokens:
                continue
            assert outcome.token is not None
            draft, fifth = shadow.draft, min(int(5 * exp(outcome.scores[-1].logprob)), 4)
            draft.chances.append((draft.chances[-1] if draft.chances else 1) * shadow.chances[fifth])
            draft.tokens.append(outcome.token)
            shadow.fifths.append(fifth)
            grown.append(shadow)
        return grown


def _next_chance(shadow: _Shadow) -> float:
    return shadow.draft.chances[-1] * shadow.usual


def _next_row(shadow: _Shadow) -> Chunk:
    """Of a copy that has the draft's tokens too, and shares the blocks and slots."""
    guess = dataclasses.replace(shadow.sequence, tokens=shadow.sequence.tokens + shadow.draft.tokens)
    return Chunk(guess, len(guess.tokens) - 1, len(guess.tokens), 1)
