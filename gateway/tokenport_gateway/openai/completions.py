"""/v1/completions. One call is one prompt, so a batch is fanned out."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from tokenport._results import FINISH_REASONS
from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Int32, JsonObject
from tokenport_gateway.core.errors import invalid, too_large
from tokenport_gateway.core.relay import Streamed, for_each_prompt, total
from tokenport_gateway.core.routes import Context
from tokenport_gateway.openai.logprobs import LegacyLogprobs
from tokenport_gateway.openai.shared import ChoicesBody, ChunkEncoder, envelope, usage_json

_MOST_BODIES = 4  # the copies of what a batch's prompts share may take the memory of this many bodies


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: str | list[str | Int32 | list[Int32]]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: Int32 | bool | None = None

    example = {"prompt": "The capital of France is", "max_tokens": 16}

    def params(self) -> dict[str, str]:
        return super().params() | {r"token_ids.*|input": "prompt"}


async def answer(body: CompletionBody, context: Context) -> JsonObject | Streamed:
    """Continue texts or token ids, whole or as a stream."""
    logprobs = None if body.logprobs is False else 0 if body.logprobs is True else body.logprobs
    shared = await context.prepare(lambda: body.request(suffix=body.suffix, echo=body.echo, logprobs=logprobs))
    prompts = await context.compute(lambda: _prompts(body.prompt))
    _check_batch(shared, len(prompts), context)
    requests = await context.compute(lambda: _fan_out(shared, prompts, context.request_id))
    reply_id, choices = f"cmpl-{context.request_id}", _Choices(body, scored=logprobs is not None)
    if body.stream:
        return Streamed(requests, _Chunks(reply_id, body, choices))
    responses: list[pb.GenerateResponse] = await for_each_prompt(context.pool.generate, requests)
    return envelope(reply_id, "text_completion", responses[0].accepted) | {
        "choices": choices.whole(responses),
        "usage": usage_json(total([response.usage for response in responses])),
    }


def _prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [prompt]
    if any(isinstance(item, int) for item in prompt):
        raise invalid("prompt", "give a text, a list of token ids, or a list of texts or of such lists.")
    return prompt


def _check_batch(shared: pb.GenerateRequest, count: int, context: Context) -> None:
    limits, size = context.limits, shared.ByteSize()
    if count > limits.max_prompts:
        raise invalid("prompt", f"the batch has {count:,} prompts; the limit is {limits.max_prompts:,}.")
    if size * count > limits.max_body_size * _MOST_BODIES:
        raise too_large(
            f"Repeated for each prompt, the other fields take {size * count:,} bytes. Send a smaller batch."
        )
    context.hold_more(size * (count - 1))


def _fan_out(shared: pb.GenerateRequest, prompts: list[str | list[int]], request_id: str) -> list[pb.GenerateRequest]:
    requests = []
    for position, prompt in enumerate(prompts):
        source: JsonObject = {"prompt": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
        request = pb.GenerateRequest(request_id=f"{request_id}-{position}" if position else request_id, **source)
        request.MergeFrom(shared)
        requests.append(request)
    return requests


class _Choices:
    """Writes choices, or their pieces, numbered through the whole batch."""

    def __init__(self, body: CompletionBody, scored: bool) -> None:
        self.n = body.choice_count or 1
        self._body = body
        self._scored = scored
        self._logprobs: defaultdict[int, LegacyLogprobs] = defaultdict(lambda: LegacyLogprobs(pb.Echo()))

    async def whole(self, responses: Sequence[pb.GenerateResponse]) -> AsyncIterator[JsonObject]:
        for prompt, response in enumerate(responses):
            about_prompt = await self._body.prompt_fields(response)
            async for choice in self.begin(prompt, response.echo if self._body.echo else pb.Echo(), response.choices):
                yield choice | about_prompt
            self._logprobs.clear()

    async def begin(self, prompt: int, echo: pb.Echo, choices: Iterable[pb.Choice]) -> AsyncIterator[JsonObject]:
        """Each choice so far, after the prompt's echo. That may be empty, and is encoded once for all of them."""
        text, after_echo = echo.text, LegacyLogprobs(echo)
        echoed = await after_echo.all_columns(echo.logprobs if self._scored else ())
        for choice in choices:
            columns = None
            if self._scored:
                logprobs = self._logprobs[prompt * self.n + choice.index] = after_echo.copy()
                own = await logprobs.all_columns(choice.logprobs)
                columns = {name: echoed[name] + own[name] for name in own}
            yield self._choice(prompt, choice, text + choice.text, columns)

    def write(self, prompt: int, piece: pb.Choice) -> JsonObject:
        columns = self._logprobs[prompt * self.n + piece.index].columns(piece.logprobs) if self._scored else None
        return self._choice(prompt, piece, piece.text, columns)

    def _choice(self, prompt: int, choice: pb.Choice, text: str, logprobs: JsonObject | None) -> JsonObject:
        index, finish = prompt * self.n + choice.index, FINISH_REASONS.get(choice.finish_reason)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish} | self._body.token_fields(
            choice
        )


class _Chunks(ChunkEncoder):
    def __init__(self, reply_id: str, body: CompletionBody, choices: _Choices) -> None:
        super().__init__(reply_id, "text_completion", body.stream_options)
        self._choices = choices
        self._returns_ids = body.return_token_ids
        self._owed_ids: dict[int, Sequence[int]] = {}  # a prompt's, for the first chunk of each of its choices

    def begin(self, prompt: int, accepted: pb.Accepted) -> None:
        if self._returns_ids:
            n = self._choices.n
            self._owed_ids |= dict.fromkeys(range(prompt * n, (prompt + 1) * n), accepted.prompt_token_ids)

    def chunk(self, choice: JsonObject, other_fields: bytes = b"") -> bytes:
        if self._owed_ids and choice["index"] in self._owed_ids:
            choice["prompt_token_ids"] = list(self._owed_ids.pop(choice["index"]))
        return super().chunk(choice, other_fields)

    async def echo(self, prompt: int, echo: pb.Echo) -> AsyncIterator[bytes]:
        async for choice in self._choices.begin(prompt, echo, (pb.Choice(index=i) for i in range(self._choices.n))):
            yield self.chunk(choice)

    def delta(self, prompt: int, piece: pb.Choice) -> bytes:
        # A token whose text is held back still makes a chunk: load tools time the chunks.
        return self.chunk(self._choices.write(prompt, piece))
