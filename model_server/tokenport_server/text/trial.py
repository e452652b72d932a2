"""Tries a grammar in a process of its own, before its request is accepted.

llguidance releases the interpreter lock, but it cannot be interrupted, and a long chain of references overflows its
stack and kills the process. What passes here is safe for the engine to compile.
"""

import asyncio
import json
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256

from tokenport_server.errors import RequestError
from tokenport_server.text.lark import Grammar

_REMEMBERED = 1024


class Trials:
    """Remembers verdicts, and shares one trial between the requests that wait for it."""

    def __init__(self, control_tokens: Mapping[str, int], vocabulary_size: int) -> None:
        self._vocabulary = {"control_tokens": list(control_tokens), "size": vocabulary_size}
        self._verdicts: OrderedDict[bytes, Future[tuple[int | None, str]]] = OrderedDict()
        self._threads = ThreadPoolExecutor(4, "grammar-trial")

    async def check(self, grammar: Grammar, field: str) -> None:
        """Raises RequestError, naming `field` unless one part of the grammar is at fault."""
        key = sha256(grammar.text.encode()).digest()
        verdict = self._verdicts.pop(key, None)
        if verdict is None or (verdict.done() and verdict.exception()):
            verdict = self._threads.submit(self._try, grammar.text)
        self._verdicts[key] = verdict
        if len(self._verdicts) > _REMEMBERED:
            self._verdicts.popitem(last=False)
        part, problem = verdict.result() if verdict.done() else await asyncio.shield(asyncio.wrap_future(verdict))
        if problem:
            fields = set(grammar.fields)
            field = grammar.fields[part] if part is not None else fields.pop() if len(fields) == 1 else field
            raise RequestError(f"`{field}` cannot be enforced: {problem}", field)

    def _try(self, grammar: str) -> tuple[int | None, str]:
        """The subgrammar at fault, if one is, and what is wrong, if anything."""
        job = json.dumps(self._vocabulary | {"grammar": grammar}).encode()
        command = [sys.executable, "-P", "-m", "tokenport_server.text.trial_process"]
        child = subprocess.run(command, input=job, capture_output=True, timeout=30)
        started, _, verdict = child.stdout.partition(b"\n")
        if not started:
            raise RuntimeError(f"The grammar's trial did not start: {child.stderr.decode(errors='replace')}")
        part, problem = json.loads(verdict) if verdict else (None, "it is too large or too deep to compile in time.")
        return part, problem
