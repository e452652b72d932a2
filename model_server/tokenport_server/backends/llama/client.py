"""llama-server's /completion route, as a source of token ids."""

import math
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from hashlib import blake2b
from typing import Any

import aiohttp
import msgspec

from tokenport_server.backends.llama.gaps import Gaps
from tokenport_server.engine.messages import CONTROL, Score, TokenRequest

Drawn = tuple[int, Score | None]

_LONGEST_GAP = 3  # tokens that can pass before a character is whole
_FORCE = 1000.0  # a bias that no logit makes up for
_FIELDS = ["tokens", "completion_probabilities", "timings", "stop"]  # else a reply repeats the prompt and the bias

# Some builds parse even raw completions as chat, and fail on bytes that are no UTF-8. This parser reads nothing.
_NO_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'


class LlamaError(Exception):
    """llama-server refused a call, or failed on it."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


class _Scored(msgspec.Struct):
    id: int
    logprob: float
    top_logprobs: list["_Scored"] = []


class _Timings(msgspec.Struct):
    cache_n: int = 0


class _Reply(msgspec.Struct):
    stop: bool = False
    content: str = ""
    tokens: list[int] = []
    tokens_predicted: int = 0
    completion_probabilities: list[_Scored] = []
    timings: _Timings | None = None
    error: Any = None


class Connection:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0, force_close=True),  # hanging up is how a request is cancelled
            timeout=aiohttp.ClientTimeout(sock_connect=5),
            read_bufsize=2**20,  # bounds the length of one event
        )

    @asynccontextmanager
    async def open(self, route: str, body: object = None) -> AsyncIterator[aiohttp.StreamReader]:
        method, data = ("GET", None) if body is None else ("POST", aiohttp.JsonPayload(body))
        async with self._session.request(method, self.url + route, data=data, allow_redirects=False) as response:
            if response.status != 200:
                text = " ".join((await response.text(errors="replace")).split())
                raise LlamaError(f"{route} gave status {response.status}: {text[:300]}", response.status)
            yield response.content

    async def call(self, route: str, body: object = None) -> Any:
        async with self.open(route, body) as content:
            return msgspec.json.decode(await content.read())

    async def close(self) -> None:
        await self._session.close()


class Completions:
    """One choice's calls. Each goes on from the request's prompt and the tokens that the choice has `made`."""

    def __init__(
        self, connection: Connection, pieces: Sequence[bytes], gaps: Gaps, request: TokenRequest, choice: int
    ) -> None:
        self._connection = connection
        self._pieces = pieces
        self._gaps = gaps
        self._request = request
        self._choice = choice
        self.cached_tokens: int | None = None  # as the first reply gave them

    async def stream(self, made: Sequence[int], schema: object = None) -> AsyncGenerator[Drawn, None]:
        """Tokens up to one that llama.cpp takes for an end, or to a little past `max_tokens`."""
        made, before = list(made), len(made)
        body = self._body(made, self._request.max_tokens - before + _LONGEST_GAP, self._request.sampling.logit_bias)
        body |= {"stream": True, "timings_per_token": True} | ({} if schema is None else {"json_schema": schema})
        count = 0
        async with self._connection.open("/completion", body) as lines:
            async for line in lines:
                if not line.startswith(b"data:"):
                    continue
                reply = self._read(line.removeprefix(b"data:"))
                if reply.stop:
                    return
                if not reply.tokens:
                    continue
                token, skipped, count = reply.tokens[0], reply.tokens_predicted - count - 1, reply.tokens_predicted
                if skipped > 0:
                    piece = b"" if self._pieces[token].startswith(CONTROL) else self._pieces[token]
                    for lost in self._gaps.fill(reply.content, skipped, piece):
                        yield lost, await self._score(made, lost)
                        made.append(lost)
                yield token, self._score_in(reply)
                made.append(token)
        raise LlamaError("/completion ended in the middle of an answer")

    async def draw(self, made: Sequence[int], allowed: Sequence[int]) -> Drawn:
        """One of the `allowed` tokens."""
        sampling, size = self._request.sampling, len(self._pieces)
        bias: dict[int, float]
        if len(allowed) < size / 2 and sampling.repetition_penalty == 1:  # the penalty would scale a bias
            lift = _FORCE * max(sampling.temperature, 1)
            bias = {token: lift + sampling.logit_bias.get(token, 0) for token in allowed}
        else:
            bias = sampling.logit_bias | dict.fromkeys(set(range(size)).difference(allowed), False)
        reply = await self._once(self._body(made, 1, bias, salt=1))
        token = reply.tokens[0]
        return token, self._score_in(reply) or await self._score(made, token)

    async def _score(self, made: Sequence[int], token: int) -> Score | None:
        """llama-server scores no token that ends inside a character, but lists it beside one that does not."""
        if (wanted := self._request.logprobs) is None:
            return None
        body = self._body(made, 1, {self._pieces.index(b"a"): _FORCE}) | {"temperature": 0, "repeat_penalty": 1}
        for count in (max(wanted, 100), len(self._pieces)):
            reply = await self._once(body | {"n_probs": count})
            ranked = [(entry.id, entry.logprob) for entry in reply.completion_probabilities[0].top_logprobs]
            if (logprob := dict(ranked).get(token)) is not None:
                return Score(logprob, ranked[:wanted])
        raise LlamaError(f"/completion gave no logprob for token {token}")

    def _score_in(self, reply: _Reply) -> Score | None:
        for scored in reply.completion_probabilities:
            top = scored.top_logprobs[: self._request.logprobs]
            return Score(scored.logprob, [(entry.id, entry.logprob) for entry in top])
        return None

    async def _once(self, body: dict[str, Any]) -> _Reply:
        async with self._connection.open("/completion", body) as content:
            return self._read(await content.read())

    def _read(self, data: bytes) -> _Reply:
        reply = msgspec.json.decode(data, type=_Reply)
        if reply.error:
            raise LlamaError(f"/completion failed: {reply.error}")
        if self.cached_tokens is None and reply.timings:
            self.cached_tokens = min(max(reply.timings.cache_n, 0), len(self._request.prompt))
        return reply

    def _body(self, made: Sequence[int], count: int, bias: Mapping[int, float], salt: int = 0) -> dict[str, Any]:
        """It sets all that samples, since a running server has defaults of its own."""
        request, sampling = self._request, self._request.sampling
        digest = blake2b(f"{sampling.seed} {self._choice} {len(made)} {salt}".encode(), digest_size=4).digest()
        longest = len(request.prompt) + request.max_tokens
        window = longest if sampling.penalty_window < 0 else min(sampling.penalty_window, longest)
        return {
            "prompt": [*request.prompt, *made],
            "n_predict": count,
            "seed": struct.unpack("<I", digest)[0] >> 1,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "temperature": min(sampling.temperature, 1e30),
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": 0 if sampling.repetition_penalty == 1 else window,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "dynatemp_range": 0,
            "mirostat": 0,
            "ignore_eos": False,
            "logit_bias": [(token, False if value == -math.inf else value) for token, value in bias.items()],
            "n_probs": 0 if request.logprobs is None else max(request.logprobs, 1),
            # It has one cache for all callers, so a salted prompt is read afresh the first time.
            "cache_prompt": not request.cache_salt or self.cached_tokens is not None,
            "return_tokens": True,
            "response_fields": _FIELDS,
            "chat_parser": _NO_PARSER,
        }
