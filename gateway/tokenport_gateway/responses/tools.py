"""The tools of a Responses request, as the flat list of functions that a model is offered."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import JsonObject
from tokenport_gateway.core.chat import TOOL_MODES, ToolMode, required, tool
from tokenport_gateway.core.errors import ApiError, invalid, unsupported

_OURS = ("function", "custom")
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_BEFORE_INPUT = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*+')


class InputFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponsesTool(msgspec.Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[ResponsesTool] | None" = None


class NamedTool(msgspec.Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoice(NamedTool):
    mode: ToolMode | None = None
    tools: list[NamedTool] | None = None


@dataclass(frozen=True)
class Offered:
    """A function or a custom tool, and its place in the request."""

    given: ResponsesTool
    path: str
    name: str
    namespace: ResponsesTool | None

    @property
    def namespace_name(self) -> str | None:
        return self.namespace.name if self.namespace else None

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace_name, self.name)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def offered_tools(lists: Mapping[str, Sequence[ResponsesTool]], choice: ToolMode | ToolChoice | None) -> list[Offered]:
    """Those of the lists at some paths. A hosted tool is left out, unless the choice leaves the model nothing else."""
    found = [(path, each) for path, tools in lists.items() for each in _flattened(tools, path, None)]
    latest = {each.flat_name: path for path, each in found}  # a later list may define a tool again
    offered = [each for path, each in found if latest[each.flat_name] == path]
    if choice == "required" and not offered and (tools := lists["tools"]) and tools[0].type != "namespace":
        raise _hosted(tools[0].type, "tools[0].type")
    if not isinstance(choice, ToolChoice) or choice.type != "allowed_tools":
        return offered
    allowed, hosted = set(), None
    for i, named in enumerate(choice.tools or ()):
        if named.type in (*_OURS, "namespace"):
            allowed |= {each.path for each in _named(offered, named, f"tool_choice.tools[{i}]")}
        else:
            hosted = _hosted(named.type, f"tool_choice.tools[{i}].type")
    if hosted and not allowed and choice.mode == "required":
        raise hosted
    return [each for each in offered if each.path in allowed]


def offer(chat: pb.Chat, offered: Sequence[Offered], choice: ToolMode | ToolChoice | None) -> None:
    for before, each in zip([None, *offered], offered, strict=False):
        opens_namespace = each.namespace and not (before and before.namespace is each.namespace)
        about = each.namespace.description if each.namespace and opens_namespace else None
        chat.tools.append(_tool(each, "\n\n".join(filter(None, [about, each.given.description]))))
    if isinstance(choice, str):
        chat.tool_choice = TOOL_MODES[choice]
    elif choice and choice.type == "allowed_tools":
        chat.tool_choice = TOOL_MODES[choice.mode or "auto"]
    elif choice and choice.type in _OURS:
        chat.tool_choice, chat.tool_name = pb.TOOL_CHOICE_NAMED, _named(offered, choice, "tool_choice")[0].flat_name
    elif choice:
        raise _hosted(choice.type, "tool_choice.type")


class InputReader:
    """A custom tool's input, from the pieces of the arguments `{"input": "..."}` that the model wrote it in."""

    def __init__(self) -> None:
        self._held = ""
        self._begun = False

    def feed(self, arguments: str) -> str:
        self._held += arguments
        if not self._begun and (head := _BEFORE_INPUT.match(self._held)):
            self._held, self._begun = self._held[head.end() :], True
        if not self._begun or not (whole := _WHOLE_CHARACTERS.match(self._held)):
            return ""
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"'))


def _flattened(tools: Sequence[ResponsesTool], path: str, namespace: ResponsesTool | None) -> Iterator[Offered]:
    for i, given in enumerate(tools):
        at = f"{path}[{i}]"
        if given.type in _OURS:
            yield Offered(given, at, required(given.name, f"{at}.name"), namespace)
        elif given.type == "namespace" and not namespace:
            required(given.name, f"{at}.name")
            yield from _flattened(given.tools or (), f"{at}.tools", given)
        elif given.name:  # no hosted tool has one, so this is a caller's own tool with a wrong type
            raise unsupported(f"{at}.type", f"a tool of type {given.type[:40]!r} is not supported here.")


def _named(offered: Sequence[Offered], named: NamedTool, path: str) -> list[Offered]:
    """With no namespace, a name is that of a tool outside any, or else of those within."""
    name = required(named.name, f"{path}.name")
    if named.type == "namespace":
        found = [each for each in offered if each.namespace_name == name]
    else:
        found = [each for each in offered if each.flat_name == flat_name(named.namespace, name)]
        found = found or [each for each in offered if each.name == name and not named.namespace]
    if not found:
        raise invalid("tool_choice", f"it names {name[:128]!r}, which is not among the tools.")
    return found


def _tool(offered: Offered, description: str) -> pb.Tool:
    given = offered.given
    if given.type == "function":
        return tool(offered.flat_name, description, given.parameters, given.strict)
    if given.format is None or given.format.type == "text":
        return tool(offered.flat_name, description, _ONE_TEXT, strict=True)
    definition = required(given.format.definition, f"{offered.path}.format.definition")
    if required(given.format.syntax, f"{offered.path}.format.syntax") == "lark":
        return pb.Tool(name=offered.flat_name, description=description, input_grammar=definition)
    return pb.Tool(name=offered.flat_name, description=description, input_regex=definition)


def _hosted(kind: str, param: str) -> ApiError:
    return unsupported(param, f"this server has no hosted tools, so it cannot call {kind[:40]!r}.")
