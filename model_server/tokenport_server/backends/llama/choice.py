"""One choice, drawn by llama-server and held to our rules.

llama.cpp runs freely, or under its own grammar for a plain schema. Each token is checked here. In place of one that
breaks a rule, one that does not is drawn, and the run starts again from there.
"""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np

from tokenport_server.backends.llama.client import Completions, Drawn, LlamaError
from tokenport_server.engine.constraint import Constraint
from tokenport_server.engine.messages import Finish, TokenMade, TokenRequest

_BAD_REQUEST = 400


class Choice:
    def __init__(
        self, index: int, request: TokenRequest, calls: Completions, constraint: Constraint | None, vocab_size: int
    ) -> None:
        self._index = index
        self._request = request
        self._calls = calls
        self._constraint = constraint
        self._vocab_size = vocab_size
        self._made = list(request.choices[index])
        if constraint:
            for token in self._made:
                constraint.accept(token)

    async def events(self) -> AsyncGenerator[TokenMade, None]:
        request, constraint = self._request, self._constraint
        if len(self._made) >= request.max_tokens:
            yield TokenMade(self._index, None, finish="length")
            return
        async with aclosing(self._tokens()) as tokens:
            while not (constraint and constraint.complete):
                if (drawn := await anext(tokens, None)) is None:
                    yield TokenMade(self._index, None, finish="length")
                    return
                token, score = drawn
                self._made.append(token)
                if constraint:
                    await asyncio.to_thread(constraint.accept, token)
                    if constraint.error:
                        yield TokenMade(self._index, None, finish="grammar_error", error=constraint.error)
                        return
                finish: Finish | None = None
                if token in request.stop_tokens:
                    finish = "stop"
                elif len(self._made) >= request.max_tokens and not (constraint and constraint.complete):
                    finish = "length"
                yield TokenMade(self._index, token, score, finish)
                if finish:
                    return
        yield TokenMade(self._index, None, finish="stop")

    async def _tokens(self) -> AsyncGenerator[Drawn, None]:
        """Allowed tokens, until the context is full. The caller adds each to `_made` before it asks again."""
        schema = None if self._made else _plain_schema(self._request.json_schema)
        while True:
            before, allowed = len(self._made), None
            try:
                async with aclosing(self._calls.stream(self._made, schema)) as stream:
                    async for token, score in stream:
                        if (allowed := await self._instead_of(token)) is not None:
                            break
                        yield token, score
            except LlamaError as error:
                if schema is None or error.status != _BAD_REQUEST:
                    raise
            else:
                if allowed is not None:
                    yield await self._calls.draw(self._made, allowed)
                elif len(self._made) == before:
                    return
            schema = None  # its grammar cannot begin in the middle

    async def _instead_of(self, token: int) -> list[int] | None:
        """The tokens that may come next, if `token` is not one of them."""
        stops, may_stop = self._request.stop_tokens, len(self._made) >= self._request.min_tokens
        mask = await asyncio.to_thread(self._constraint.mask, stops, may_stop) if self._constraint else None
        if mask is None:
            return None if may_stop or token not in stops else [t for t in range(self._vocab_size) if t not in stops]
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=self._vocab_size, bitorder="little")
        return None if bits[token] else np.flatnonzero(bits).tolist()


def _plain_schema(text: str) -> Any:
    """The schema, unless it has what can make llama.cpp's grammar recurse or grow without bound and end its server."""
    risky = ('"$ref"', '"pattern"', '"allOf"', 'Length"', 'Items"')
    if not text or len(text) > 20_000 or any(word in json.dumps(json.loads(text)) for word in risky):
        return None
    return json.loads(text) or None
