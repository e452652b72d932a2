"""Holds a request to the limits by counting, before anything in it is parsed or tokenized."""

from collections.abc import Sequence

from google.protobuf.message import Message

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import RequestError
from tokenport_server.limits import RequestLimits
from tokenport_server.text.settings import Range

_LONGEST_NAME = 256
_MOST_TOKEN_IDS = 2**19  # more than any vocabulary has
_PARTS_PER_MESSAGE = 4  # on average, in the longest chat


def check_sizes(request: Message, limits: RequestLimits) -> None:
    match request:
        case pb.GenerateRequest():
            _check_generate(request, limits)
            _check_chat(request.chat, limits)
        case pb.TokenizeRequest():
            _check_chat(request.chat, limits)
        case pb.DetokenizeRequest():
            _limit("token_ids", len(request.token_ids), limits.max_token_ids, "ids")
        case pb.EmbedRequest():
            _limit("inputs", len(request.inputs), limits.max_inputs, "texts")
        case pb.RerankRequest():
            _limit("documents", len(request.documents), limits.max_inputs, "texts")


def _check_generate(request: pb.GenerateRequest, limits: RequestLimits) -> None:
    if request.HasField("n"):
        Range(1, limits.max_choices, whole=True).check("n", request.n)
    _limit("token_ids", len(request.token_ids.ids), limits.max_token_ids, "ids")
    resume = request.resume
    _limit("resume.choices", len(resume.choices), limits.max_choices, "entries")
    made = sum(len(choice.token_ids) for choice in resume.choices)
    _limit("resume", len(resume.prompt_token_ids) + made, limits.max_token_ids, "ids")
    _limit("stop", len(request.stop), limits.max_stops, "strings")
    _limit("stop", max(map(len, request.stop), default=0), limits.max_stop_length, "characters in one string")
    _limit("stop_token_ids", len(request.stop_token_ids), _MOST_TOKEN_IDS, "ids")
    _limit("logit_bias", len(request.logit_bias), _MOST_TOKEN_IDS, "ids")
    _limit("request_id", len(request.request_id), _LONGEST_NAME, "characters")
    _limit("cache_salt", len(request.cache_salt), _LONGEST_NAME, "characters")
    form = request.output_format
    if kind := form.WhichOneof("format"):
        _check_schemas(
            f"output_format.{kind}", form.choices.values if kind == "choices" else [getattr(form, kind)], limits
        )


def _check_chat(chat: pb.Chat, limits: RequestLimits) -> None:
    _limit("chat.messages", len(chat.messages), limits.max_messages, "messages")
    _limit("chat.tools", len(chat.tools), limits.max_tools, "tools")
    texts = [t.name + t.description + t.parameters + t.input_regex + t.input_grammar for t in chat.tools]
    _check_schemas("chat.tools", texts, limits)
    _check_schemas("chat.chat_template_kwargs", [chat.chat_template_kwargs], limits)
    parts = 0
    for at, message in enumerate(chat.messages):
        parts += len(message.content) + len(message.tool_calls)
        if message.name:
            _limit(f"chat.messages[{at}].name", len(message.name), _LONGEST_NAME, "characters")
    _limit("chat.messages", parts, limits.max_messages * _PARTS_PER_MESSAGE, "parts and tool calls")


def _check_schemas(field: str, texts: Sequence[str], limits: RequestLimits) -> None:
    _limit(field, len(texts), limits.max_schema_length, "texts")
    _limit(field, sum(map(len, texts)), limits.max_schema_length, "characters")
    _limit(field, sum(text.count('":') for text in texts), limits.max_schema_keys, "keys")


def _limit(field: str, count: int, most: int, unit: str) -> None:
    if count > most:
        raise RequestError(f"{field} has {count:,} {unit}; the limit is {most:,}.", field)
