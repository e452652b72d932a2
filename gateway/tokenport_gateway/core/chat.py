"""The pieces of a conversation that the dialects spell alike."""

from collections.abc import Sequence
from typing import Literal, TypeVar

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import JsonObject, json_text
from tokenport_gateway.core.errors import invalid, unsupported
from tokenport_gateway.core.images import ImageUrl, image_at

T = TypeVar("T")
Role = Literal["system", "developer", "user", "assistant", "tool"]
ROLES = {
    "system": pb.ROLE_SYSTEM,
    "developer": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
    "tool": pb.ROLE_TOOL,
}
ToolMode = Literal["auto", "none", "required"]
TOOL_MODES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_IMAGE_TYPES = ("image", "image_url", "input_image")


class Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


Content = str | list[Part] | None


def content_parts(content: str | Sequence[Part] | None, path: str, skippable: bool = False) -> list[pb.ContentPart]:
    """With `skippable`, an image that is refused fails nothing: the model reads the refusal."""
    if isinstance(content, str):
        return [pb.ContentPart(text=content)]
    return [content_part(part, f"{path}[{i}]", skippable) for i, part in enumerate(content or ())]


def content_part(part: Part, path: str, skippable: bool = False) -> pb.ContentPart:
    if part.type in _IMAGE_TYPES:
        return image_at(part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url, path, skippable)
    if part.type not in _TEXT_TYPES:
        raise unsupported(path, f"content of type {part.type[:40]!r} is not supported; only text and images are.")
    text = part.refusal if part.type == "refusal" else part.text
    return pb.ContentPart(text=required(text, f"{path}.text"))


def tool(name: str, description: str | None, parameters: JsonObject | None, strict: bool | None) -> pb.Tool:
    schema = "" if parameters is None else json_text(parameters)
    return pb.Tool(name=name, description=description, parameters=schema, strict=bool(strict))


def tool_param(param: str, paths: Sequence[str]) -> str:
    """A field of one of the tools that were offered, by its place in the body. `paths` has each tool's."""
    head, bracket, rest = param.partition("]")
    return {f"tools[{i}]": path for i, path in enumerate(paths)}.get(head + bracket, head + bracket) + rest


def check_is_function(kind: str, path: str) -> None:
    if kind != "function":
        raise unsupported(f"{path}.type", f"only 'function' is supported, not {kind[:40]!r}.")


def allow_only(chat: pb.Chat, mode: ToolMode | None, names: Sequence[str]) -> None:
    """OpenAI's `allowed_tools`: the other tools are not offered."""
    wanted = set(names)
    if unknown := wanted - {given.name for given in chat.tools}:
        raise invalid("tool_choice", f"it allows {min(unknown)[:128]!r}, which is not among the tools.")
    allowed = [given for given in chat.tools if given.name in wanted]
    chat.ClearField("tools")
    chat.tools.extend(allowed)
    chat.tool_choice = TOOL_MODES[mode or "auto"]


def arguments_text(arguments: object) -> str:
    """A past call's, which a client may have parsed, or left as the text that it could not parse."""
    return "{}" if arguments in (None, "") else arguments if isinstance(arguments, str) else json_text(arguments)


def template_variables(given: JsonObject | None, effort: str | None = None) -> str:
    """A reasoning effort is a hint: it reaches the template, and one that does not know it ignores it."""
    hints: JsonObject = {}
    if effort is not None:
        hints = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
    variables = hints | (given or {})
    return json_text(variables) if variables else ""


def required(value: T | None, path: str) -> T:
    """For a field that only some kinds of an object need."""
    if value is None:
        raise invalid(path, "this field is required.")
    return value
