"""Guesses a sequence's next tokens: what followed the last time that its latest tokens occurred, or a small model's.

A draft only gives the model more rows to compute. Tokens are drawn as ever, and a drafted row's logits are used only
if all that was drawn before it is what the draft said.
"""

from array import array
from collections import Counter
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from tokenport_server.engine.draft_model import Draft, DraftModel, ModelDrafter, longest_draft
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import Chunk

# How often a match of 0, 1, 2... tokens goes on, until a sequence shows otherwise. The last is for longer ones too.
_FIRST_CHANCES = (0.0, 0.1, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.85)
_LONGEST_MATCH = len(_FIRST_CHANCES) - 1
_LEARNING_RATE = 0.15
_LEAST_CHANCE = 0.25  # a row that is less likely to be used would lose time on a machine with dearer rows
_SURE_MATCH = 0.7  # a match with such a chance is as good as a draft model, and costs nothing
_WIDTH = array("i").itemsize


class _Match:
    """The longest earlier occurrence of one sequence's end, and how well such matches have foretold its tokens.

    A search reads four bytes for each token of the context, which is nothing beside what attention reads.
    """

    def __init__(self) -> None:
        self._text = bytearray()
        self._source = 0  # the position of the token after the occurrence
        self._length = 0
        self._chances = list(_FIRST_CHANCES)

    def follow(self, tokens: list[int]) -> None:
        """Take in the new tokens. Each tests the match, drafted or not, so backing off needs no trial to end."""
        read = len(self._text) // _WIDTH
        if read == len(tokens):
            return
        self._text += array("i", tokens[read:])
        for position in range(read, len(tokens)) if self._length else ():
            right = tokens[position] == tokens[self._source]
            self._chances[self._length] += _LEARNING_RATE * (right - self._chances[self._length])
            if not right:
                self._length = 0
                break
            self._source += 1
            self._length = min(self._length + 1, _LONGEST_MATCH)
        if not self._length:
            self._search()

    def chances(self, most: int) -> list[float]:
        """For each token of a draft, that it and all before it are right."""
        chances, chance = [], 1.0
        for length in range(self._length, self._length + most):
            chance *= self._chances[min(length, _LONGEST_MATCH)]
            if chance < _LEAST_CHANCE:
                break
            chances.append(chance)
        return chances

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """An occurrence that runs into the end is a repetition, which goes round."""
        return list(islice(cycle(tokens[self._source : self._source + count]), count))

    def _search(self) -> None:
        """The latest of the longest. No longer match ends after a shorter one's latest, so it is one pass in all."""
        text = self._text
        end = len(text) - _WIDTH
        while self._length < _LONGEST_MATCH:
            size = (self._length + 1) * _WIDTH
            start = text.rfind(text[-size:], 0, end)
            if start < 0:
                return
            end = start + size
            if start % _WIDTH:  # these bytes straddle tokens
                end -= 1
            else:
                self._source, self._length = end // _WIDTH, self._length + 1


class Drafter:
    def __init__(self, step_costs: tuple[float, ...], model: DraftModel | None = None) -> None:
        """`step_costs` is a `DraftingRunner`'s."""
        self._costs = step_costs
        self._matches: WeakKeyDictionary[Sequence, _Match] = WeakKeyDictionary()
        self._model = model and ModelDrafter(model, step_costs)

    def release(self, sequence: Sequence) -> None:
        if self._model:
            self._model.release(sequence)

    def would_draft(self, chunks: list[Chunk]) -> bool:
        """Whether `propose` is likely to give anything. It runs no model."""
        drafts, rows = self._matched(chunks)
        return bool(self._choose(chunks, drafts, rows) or self._for_model(drafts, rows))

    def propose(self, chunks: list[Chunk]) -> list[tuple[Chunk, list[int]]]:
        """The drafts with which a step should make the most tokens for its time."""
        (drafts, rows), spent = self._matched(chunks), 0.0
        if self._model and (sequences := self._for_model(drafts, rows)):
            modelled, spent = self._model.draft(sequences, rows)
            drafts |= modelled
        return self._choose(chunks, drafts, rows, spent)

    def _matched(self, chunks: list[Chunk]) -> tuple[dict[Sequence, Draft], int]:
        """What matches offer to each sequence that could take a draft, and the step's rows without any."""
        drafts: dict[Sequence, Draft] = {}
        rows = len(chunks) if len(chunks) >= len(self._costs) else sum(chunk.end - chunk.start for chunk in chunks)
        for chunk in chunks if rows < len(self._costs) else ():
            sequence = chunk.sequence
            most = longest_draft(sequence)
            if chunk.end == len(sequence.tokens) and sequence.made and most > 0:
                if (match := self._matches.get(sequence)) is None:
                    match = self._matches[sequence] = _Match()
                match.follow(sequence.tokens)
                chances = match.chances(most)
                drafts[sequence] = Draft(match.draft(sequence.tokens, len(chances)), chances)
        return drafts, rows

    def _for_model(self, drafts: dict[Sequence, Draft], rows: int) -> list[Sequence]:
        if not (self._model and drafts):
            return []
        unsure = [sequence for sequence, draft in drafts.items() if max(draft.chances, default=0) < _SURE_MATCH]
        return self._model.worthwhile(unsure, rows)

    def _choose(
        self, chunks: list[Chunk], drafts: dict[Sequence, Draft], rows: int, spent: float = 0.0
    ) -> list[tuple[Chunk, list[int]]]:
        """`spent` is the time that the drafts took."""
        drafted = [(chunk, drafts[chunk.sequence]) for chunk in chunks if chunk.sequence in drafts] if drafts else []
        offers = [(chance, index) for index, (_, draft) in enumerate(drafted) for chance in draft.chances]
        if not offers:
            return []
        offers.sort(reverse=True)
        made: float = rows
        best, taken = made / (spent + self._costs[rows - 1]), 0
        for count, ((chance, _), cost) in enumerate(zip(offers, self._costs[rows:], strict=False), 1):
            made += chance
            if made / (spent + cost) > best:
                best, taken = made / (spent + cost), count
        counts = Counter(index for _, index in offers[:taken])
        return [(drafted[index][0], drafted[index][1].tokens[:count]) for index, count in counts.items()]
