"""What chat completions and completions have in common, in the request and in the reply."""

import time
from typing import Any, Literal

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Int32, JsonObject
from tokenport_gateway.core.errors import ApiError, invalid, openai_error, unsupported
from tokenport_gateway.core.relay import Encoder
from tokenport_gateway.core.sampling import ANY_OBJECT, SamplingBody, schema_format
from tokenport_gateway.openai.logprobs import prompt_entries


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonObject | None = None
    schema: JsonObject | None = None


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChoicesBody(SamplingBody, kw_only=True):
    max_completion_tokens: Int32 | None = None
    n: Int32 | None = None
    n_cmpl: Int32 | None = None  # llama.cpp's name for `n`
    best_of: Int32 | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    prompt_logprobs: Int32 | None = None
    processed_logprobs: bool | None = None

    @property
    def choice_count(self) -> int | None:
        return self.n if self.n_cmpl is None else self.n_cmpl

    def request(self, **fields: Any) -> pb.GenerateRequest:
        if self.best_of is not None and self.best_of > max(self.choice_count or 1, 1):
            raise unsupported("best_of", "it cannot be more than n. Ask for more choices, and pick by their logprobs.")
        if self.stream and self.prompt_logprobs:
            raise unsupported("prompt_logprobs", "a stream has no place for them. Leave out `stream`.")
        fields["prompt_logprobs"] = None if self.stream else self.prompt_logprobs
        fields["processed_logprobs"] = self.processed_logprobs
        return super().request(max_tokens=self.max_completion_tokens, n=self.choice_count, **fields)

    async def prompt_fields(self, response: pb.GenerateResponse) -> JsonObject:
        """What was asked about the prompt, as vLLM gives it."""
        fields: JsonObject = {}
        if self.return_token_ids:
            fields["prompt_token_ids"] = list(response.accepted.prompt_token_ids)
        if self.prompt_logprobs is not None:
            fields["prompt_logprobs"] = await prompt_entries(response.echo.logprobs)
        return fields

    def token_fields(self, choice: pb.Choice) -> JsonObject:
        return {"token_ids": list(choice.token_ids)} if self.return_token_ids else {}

    def formats(self) -> dict[str, pb.OutputFormat]:
        formats, asked = super().formats(), self.response_format
        if asked is None or asked.type == "text":
            return formats
        # OpenAI wraps the schema. llama.cpp's older clients put it beside the type, or beside `response_format`.
        wrapper = asked.json_schema or {}
        wrapped = asked.type == "json_schema" or "schema" in wrapper
        schema = asked.schema if asked.json_schema is None else wrapper.get("schema") if wrapped else wrapper
        if schema is None and asked.type == "json_object":
            return formats or {"response_format": schema_format(ANY_OBJECT)}
        if not isinstance(schema, dict):
            raise invalid("response_format.json_schema.schema", "give a JSON Schema, as an object.")
        return {"response_format": schema_format(schema, wrapper.get("strict"))} | formats

    def params(self) -> dict[str, str]:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return super().params() | {"max_tokens": limit, "n": "n" if self.n_cmpl is None else "n_cmpl"}


def envelope(reply_id: str, kind: str, accepted: pb.Accepted) -> JsonObject:
    return {
        "id": reply_id,
        "object": kind,
        "created": int(time.time()),
        "model": accepted.model,
        "system_fingerprint": accepted.fingerprint,
    }


def usage_json(usage: pb.Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class ChunkEncoder(Encoder):
    """The frames around a stream's choices."""

    def __init__(self, reply_id: str, kind: str, options: StreamOptions | None) -> None:
        self._id = reply_id
        self._kind = kind
        self._include_usage = bool(options and options.include_usage)

    def start(self, accepted: pb.Accepted) -> bytes:
        # Every chunk begins alike, so that part is encoded once, with its closing brace left off.
        self._opening = b"data: " + msgspec.json.encode(envelope(self._id, self._kind, accepted))[:-1]
        return b""

    def chunk(self, choice: JsonObject, other_fields: bytes = b"") -> bytes:
        return b'%b,"choices":[%b]%b}\n\n' % (self._opening, msgspec.json.encode(choice), other_fields)

    def end(self, usage: pb.Usage) -> bytes:
        counts = b'%b,"choices":[],"usage":%b}\n\n' % (self._opening, msgspec.json.encode(usage_json(usage)))
        return (counts if self._include_usage else b"") + b"data: [DONE]\n\n"

    def fail(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(openai_error(error))
