"""Which tokens a choice may draw next: its grammar, and the end of a thought that has spent its budget.

A constraint depends only on the tokens that it has accepted, so accepting them again rebuilds it.
"""

from collections import OrderedDict
from collections.abc import Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenport_server.engine.messages import CONTROL, ThoughtBudget

_CACHED_GRAMMARS = 64


class _Pieces:
    """A vocabulary as llguidance wants it. The end token after the last piece is for a model that has none."""

    bos_token_id = None

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.tokens = [*pieces, CONTROL + b"end"]
        self.eos_token_id = len(pieces)

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing tokenizes, and every grammar turns that off


def grammar_tokenizer(pieces: Sequence[bytes], end_tokens: Sequence[int] = ()) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Pieces(pieces)), eos_token=list(end_tokens) or None)


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """It has computed its first mask, where a grammar that allows nothing fails. Errors leave the caller's text out."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    return matcher


class _Thought:
    """Follows a choice's thought, to close it in time."""

    def __init__(self, budget: ThoughtBudget) -> None:
        self._budget = budget
        self._opening = bool(budget.open)
        self._left = budget.tokens
        self._closing = 0  # how many of the closing tokens have come
        self._recent = b""
        self.over = False

    @property
    def due(self) -> int | None:
        """The token that must come next."""
        return None if self._opening or self._left > 0 else self._budget.closing_tokens[self._closing]

    def accept(self, token: int, piece: bytes) -> None:
        budget = self._budget
        self._recent += piece
        if self._opening:
            start = self._recent.lstrip()
            self._opening = not start.startswith(budget.open)
            self.over = self._opening and not budget.open.startswith(start)
            return
        forced = token == self.due
        self._closing += forced
        self._left -= 1
        self.over = (budget.close in self._recent and not forced) or self._closing == len(budget.closing_tokens)
        self._recent = self._recent[-len(budget.close) :]


class Constraint:
    """One choice's. Its matcher's errors are sticky, and `error` reports them."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        end_tokens: Set[int],
        matcher: LLMatcher | None,
        budget: ThoughtBudget | None,
    ) -> None:
        self._pieces = pieces
        self._end_tokens = end_tokens
        self._matcher = matcher
        self._thought = _Thought(budget) if budget else None

    @property
    def error(self) -> str:
        return self._matcher.get_error() if self._matcher else ""

    @property
    def complete(self) -> bool:
        """The grammar allows nothing more."""
        return self._matcher is not None and self._matcher.is_stopped() and not self._matcher.is_error()

    def accept(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume_token(token)
        if self._thought:
            self._thought.accept(token, self._pieces[token])
            if self._thought.over:
                self._thought = None

    def mask(self, stop_tokens: Set[int], may_stop: bool = True) -> bytes | None:
        """A bit for each allowed token, or None if all are.

        Stop tokens that come too early, and end tokens that would not stop the choice, are only a last resort.
        """
        due = self._thought.due if self._thought else None
        # A grammar lets no tag begin inside a character, so the thought may first finish that.
        if due is not None and (self._matcher is None or self._matcher.validate_tokens([due])):
            return (1 << due).to_bytes(due // 8 + 1, "little")
        if self._matcher is None:
            return None
        mask = self._matcher.compute_bitmask()
        unwanted = self._end_tokens - stop_tokens if may_stop else self._end_tokens | stop_tokens
        if not unwanted:
            return mask
        others = bytearray(mask)
        for token in unwanted:
            others[token // 8] &= ~(1 << token % 8)
        return bytes(others) if others.count(0) < len(others) else mask


class Grammars:
    """Compiles in a thread, where llguidance lets the engine's steps go on. Every grammar has had its trial."""

    def __init__(self, pieces: Sequence[bytes], end_tokens: Sequence[int]) -> None:
        self._pieces = pieces
        self._end_tokens = frozenset(end_tokens)
        self._tokenizer = grammar_tokenizer(pieces, end_tokens)  # this holds the interpreter lock, so not later
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._compiled: OrderedDict[str, Future[LLMatcher]] = OrderedDict()  # the least recently used first

    def constraint(self, compiled: LLMatcher | None, budget: ThoughtBudget | None = None) -> Constraint:
        return Constraint(self._pieces, self._end_tokens, compiled.deep_copy() if compiled else None, budget)

    def compile(self, grammar: str) -> Future[LLMatcher]:
        """Callers with the same grammar share the result, so only the last of them may cancel it."""
        compiled = self._compiled.pop(grammar, None)
        if compiled is None or compiled.cancelled():
            compiled = self._thread.submit(new_matcher, self._tokenizer, grammar)
        self._compiled[grammar] = compiled
        if len(self._compiled) > _CACHED_GRAMMARS:
            self._compiled.popitem(last=False)
        return compiled
