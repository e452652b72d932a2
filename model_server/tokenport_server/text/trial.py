"""Tries a grammar in a child process, before its request is accepted.

llguidance releases the interpreter lock, but it cannot be interrupted, and a long chain of references overflows its
stack and kills the process. What passes here is safe for the engine to compile.
"""

import asyncio
import itertools
from collections import OrderedDict, deque
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256

from tokenport_server.errors import RequestError
from tokenport_server.text.children import Children
from tokenport_server.text.lark import Grammar

_REMEMBERED = 1024
_AT_ONCE = 4

Verdict = tuple[int | None, str]  # the subgrammar at fault, if one is, and what is wrong, if anything


@dataclass(eq=False)
class _Trial:
    # It is never marked as running, so that it can be cancelled at any time.
    verdict: Future[Verdict] = field(default_factory=Future)
    waiters: int = 0


class Trials:
    """Remembers verdicts, and shares one trial between the requests that wait for it. The last to leave ends it."""

    def __init__(self, control_tokens: Mapping[str, int], vocabulary_size: int, children: Children) -> None:
        self._children = children
        self._vocabulary = list(control_tokens), vocabulary_size
        self._trials: OrderedDict[bytes, _Trial] = OrderedDict()
        self._queue: deque[tuple[str, Future[Verdict]]] = deque()
        # The oldest and the newest take turns, so that neither a burst before a trial nor those after it hold it up.
        self._ends = itertools.cycle((self._queue.popleft, self._queue.pop))
        self._threads = ThreadPoolExecutor(_AT_ONCE, "grammar-trial")

    async def check(self, grammar: Grammar, field: str) -> None:
        """Raises RequestError, naming `field` unless one part of the grammar is at fault."""
        part, problem = await self._verdict(grammar.text)
        if problem:
            fields = set(grammar.fields)
            field = grammar.fields[part] if part is not None else fields.pop() if len(fields) == 1 else field
            raise RequestError(f"`{field}` cannot be enforced: {problem}", field)

    async def _verdict(self, grammar: str) -> Verdict:
        key = sha256(grammar.encode()).digest()
        trial = self._trials.pop(key, None)
        if trial is None or (trial.verdict.done() and trial.verdict.exception()):
            trial = _Trial()
            self._queue.append((grammar, trial.verdict))
            self._threads.submit(self._try_next)
        self._trials[key] = trial
        if len(self._trials) > _REMEMBERED:
            self._trials.popitem(last=False)
        if trial.verdict.done():
            return trial.verdict.result()
        trial.waiters += 1
        try:
            return await asyncio.shield(asyncio.wrap_future(trial.verdict))
        finally:
            trial.waiters -= 1
            if not trial.waiters and trial.verdict.cancel() and self._trials.get(key) is trial:
                del self._trials[key]

    def _try_next(self) -> None:
        grammar, verdict = next(self._ends)()
        if verdict.cancelled():
            return
        with suppress(InvalidStateError):  # it has been cancelled since
            try:
                result = self._try(grammar, verdict)
            except Exception as error:
                verdict.set_exception(error)
            else:
                verdict.set_result(result)

    def _try(self, grammar: str, wanted: Future[Verdict]) -> Verdict:
        verdict = self._children.ask([grammar, *self._vocabulary], wanted)
        part, problem = verdict or (None, "it is too large or too deep to compile in time.")
        return part, problem


def trial_processes() -> Children:
    """One stays for the next grammar. Models may share it, whatever their tokens."""
    return Children("tokenport_server.text.trial_process", most_idle=1)
