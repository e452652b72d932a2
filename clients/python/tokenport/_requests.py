"""A caller's arguments, as protobuf requests. Only what cannot be sent is refused: the server checks the rest."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message as Proto

from tokenport import _typed
from tokenport._errors import InvalidRequestError
from tokenport._options import ChatOptions, GenerateOptions, Image, Message, Tool
from tokenport.v1 import inference_pb2 as pb

_P = TypeVar("_P", bound=Proto)
_ROLES = {"system": pb.ROLE_SYSTEM, "user": pb.ROLE_USER, "assistant": pb.ROLE_ASSISTANT, "tool": pb.ROLE_TOOL}
_TOOL_CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}
_FORMATS = ("json_schema", "regex", "choices", "grammar")


def generate(prompt: str | Sequence[int], options: GenerateOptions) -> pb.GenerateRequest:
    fields = _given(options, GenerateOptions.__annotations__)
    if isinstance(prompt, str):
        return _generation(fields, prompt=prompt)
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
        raise _invalid("prompt", "give one text or one list of token ids. For several prompts, make calls at once")
    return _generation(fields, token_ids={"ids": prompt})


def chat(messages: str | Sequence[Message], options: ChatOptions) -> pb.GenerateRequest:
    fields = _given(options, ChatOptions.__annotations__)
    own = {name: fields.pop(name) for name in pb.Chat.DESCRIPTOR.fields_by_name if name in fields}
    return _generation(fields, chat=_chat(messages, own))


def typed_chat(messages: str | Sequence[Message], kind: Any, options: ChatOptions) -> pb.GenerateRequest:
    return chat(messages, {**options, "json_schema": _typed.schema_of(kind)})


def tokenize(prompt: str | Sequence[Message], model: str | None, special: bool | None) -> pb.TokenizeRequest:
    source = {"prompt": prompt} if isinstance(prompt, str) else {"chat": _chat(prompt, {})}
    return _build(pb.TokenizeRequest, "", model=model, add_special_tokens=special, **source)


def detokenize(token_ids: Sequence[int], model: str | None) -> pb.DetokenizeRequest:
    return _build(pb.DetokenizeRequest, "", model=model, token_ids=token_ids)


def embed(texts: Sequence[str], model: str | None, dimensions: int | None, truncate: bool) -> pb.EmbedRequest:
    return _build(pb.EmbedRequest, "", model=model, inputs=_texts(texts), dimensions=dimensions, truncate=truncate)


def rerank(
    query: str, documents: Sequence[str], model: str | None, top_n: int | None, truncate: bool
) -> pb.RerankRequest:
    texts = _texts(documents)
    return _build(pb.RerankRequest, "", model=model, query=query, documents=texts, top_n=top_n, truncate=truncate)


def _generation(fields: dict[str, Any], **source: Any) -> pb.GenerateRequest:
    form = {name: fields.pop(name) for name in _FORMATS if name in fields}
    strict = fields.pop("strict", None)
    if len(form) > 1:
        raise _invalid("output_format", f"give only one of {' and '.join(form)}")
    if "json_schema" in form:
        form["json_schema"] = _schema(form["json_schema"], "output_format.json_schema")
    if "choices" in form:
        form["choices"] = {"values": _texts(form["choices"])}
    if form:
        fields["output_format"] = _build(pb.OutputFormat, "output_format.", strict=strict, **form)
    if "stop" in fields:
        fields["stop"] = _texts(fields["stop"])
    return _build(pb.GenerateRequest, "", **fields, **source)


def _chat(messages: str | Sequence[Message], fields: dict[str, Any]) -> pb.Chat:
    turns = [Message(role="user", content=messages)] if isinstance(messages, str) else messages
    fields["messages"] = _each(_message, turns, "chat.messages")
    fields["tools"] = _each(_tool, fields.get("tools", ()), "chat.tools")
    if "tool_choice" in fields:
        fields["tool_choice"] = _named(_TOOL_CHOICES, fields["tool_choice"], "chat.tool_choice")
    if "tool_name" in fields and fields.get("tool_choice") != pb.TOOL_CHOICE_NONE:
        fields["tool_choice"] = pb.TOOL_CHOICE_NAMED
    if "chat_template_kwargs" in fields:
        fields["chat_template_kwargs"] = _json(fields["chat_template_kwargs"], "chat.chat_template_kwargs")
    return _build(pb.Chat, "chat.", **fields)


def _each(convert: Callable[[Any, str], _P], items: object, field: str) -> list[_P]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise _invalid(field, f"give a list, not a {type(items).__name__}")
    return [convert(item, f"{field}[{i}]") for i, item in enumerate(items)]


def _message(message: Message, field: str) -> pb.Message:
    if not isinstance(message, Mapping):
        raise _invalid(field, "give a dict with a role and content")
    content = message.get("content")
    content = [] if content is None else [content] if isinstance(content, str) else content
    if not (isinstance(content, list | tuple) and all(isinstance(part, str | Image) for part in content)):
        raise _invalid(f"{field}.content", "give a string, or a list of strings and tokenport.Image")
    role = _named(_ROLES, message.get("role"), f"{field}.role")
    parts = [{"text": part} if isinstance(part, str) else {"image": _image(part)} for part in content]
    return _build(pb.Message, f"{field}.", **{**message, "role": role, "content": parts})


def _image(image: Image) -> dict[str, Any]:
    return {"name": image.name, **({"url": image.url} if image.url else {"data": image.data})}


def _tool(given: Tool | Callable[..., Any], field: str) -> pb.Tool:
    tool = _typed.described(given) if callable(given) else given
    if not isinstance(tool, Mapping):
        raise _invalid(field, "give a function, or a dict with a name")
    schema = tool.get("parameters")
    parameters = None if schema is None else _schema(schema, f"{field}.parameters")
    return _build(pb.Tool, f"{field}.", **{**tool, "parameters": parameters})


def _schema(schema: object, field: str) -> str:
    if isinstance(schema, str):
        raise _invalid(field, "give a dict or a class, not JSON text")
    return _json(schema if isinstance(schema, Mapping) else _typed.schema_of(schema), field)


def _json(value: Mapping[str, Any], field: str) -> str:
    try:
        return json.dumps(dict(value))
    except (TypeError, ValueError) as error:
        raise _invalid(field, str(error)) from None


def _given(options: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    return {name: value for name, value in options.items() if value is not None}


def _texts(texts: Sequence[str]) -> Sequence[str]:
    """A lone string is one text. Protobuf would take it for a list of characters."""
    return [texts] if isinstance(texts, str) else texts


def _named(table: Mapping[str, int], name: Any, field: str) -> int:
    if name not in table:
        raise _invalid(field, f"{name!r} is not one of {', '.join(table)}")
    return table[name]


def _build(kind: type[_P], path: str, /, **fields: Any) -> _P:
    """Set one field at a time, since protobuf's own errors do not say which was wrong."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise _invalid(path + name, str(error)) from None
    return message


def _invalid(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field}: {problem}", reason="INVALID_VALUE", field=field)
