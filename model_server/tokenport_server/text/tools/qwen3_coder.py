"""Qwen3-Coder and Qwen3.5: <tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>

A string is written bare and any other value as JSON, so only the schema tells which a value is. A string that bare text
cannot be held to (it has a pattern or a format, or shares its place with other types) is written as JSON too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex

from tokenport_server.errors import RequestError
from tokenport_server.text import schemas
from tokenport_server.text.json_rules import any_order_json
from tokenport_server.text.lark import Lark, Member, one_of, string, terminal, without
from tokenport_server.text.markers import Marker
from tokenport_server.text.reasoning import SPACE
from tokenport_server.text.tools.format import Call, ToolFormat, to_json
from tokenport_server.text.tools.offer import Tool

_OPENING = (Marker("<tool_call>"), SPACE, "<function=")
_END = "\n</parameter>"
_KEY = "[^<>\n]{1,200}"
_NEXT = regex.compile(f"<parameter=({_KEY})>\n|</function>")
_VALUE_END = regex.compile(_END)


@dataclass(frozen=True, slots=True)
class _Value:
    """How one parameter is written."""

    text: str | None  # a terminal for its bare strings, or None for JSON
    words: dict[str, str]  # whole values that stand for other JSON: the template shows past calls' True and None so


def _options(node: Any, root: schemas.Schema) -> list[schemas.Schema]:
    """A schema as alternatives of one type each, one level deep."""
    node = schemas.resolve(node, root)
    if not isinstance(node, dict):
        return [{}]
    if schemas.constraints(node) == {"anyOf"} and isinstance(node["anyOf"], list):
        return [o if isinstance(o, dict) else {} for o in (schemas.resolve(option, root) for option in node["anyOf"])]
    return [node | {"type": kind} for kind in node["type"]] if isinstance(node.get("type"), list) else [node]


def _value(node: Any, root: schemas.Schema) -> _Value:
    options = _options(node, root)
    open_types = [option.get("type") for option in options if not option.keys() & {"enum", "const"}]
    listed = [[o["const"]] if "const" in o else o["enum"] for o in options if o.keys() & {"enum", "const"}]
    values = [value for values in listed if isinstance(values, list) for value in values]
    nullable = "null" in open_types or any(value is None for value in values)
    nulls = {word: "null" for word in ("None", "null") if nullable and word not in values}
    others = [option for option in options if option.get("type") != "null"]
    keywords = set().union(*map(schemas.constraints, others))
    strings = [value for value in values if isinstance(value, str) and _END not in value]
    only_strings = strings and len(strings) + values.count(None) == len(values)
    if only_strings and keywords <= {"type", "enum", "const"} and all(kind == "null" for kind in open_types):
        return _Value(one_of([string(value) for value in strings]), nulls)
    if [option.get("type") for option in others] == ["string"] and keywords <= {"type", "minLength", "maxLength"}:
        least, most = others[0].get("minLength", 0), others[0].get("maxLength")
        if type(least) is int and least >= 0 and (most is None or (type(most) is int and most >= least)):
            length = terminal(f"(?s:.{{{least},{'' if most is None else most}}})")
            return _Value(f"({length} & {without(_END)})", nulls)
    booleans = {"True": "true", "False": "false"} if "boolean" in open_types else {}
    return _Value(None, booleans | ({"None": "null"} if nullable else {}))


def _parameters(tool: Tool) -> schemas.Schema:
    """The object that the tool's schema is, or refers to."""
    untyped = {key: value for key, value in tool.schema.items() if key != "type"}
    found = schemas.resolve(untyped, tool.schema)
    return found if isinstance(found, dict) else {}


def _arguments(lark: Lark, tool: Tool) -> str:
    parameters, field = _parameters(tool), tool.source.field
    unknown = schemas.constraints(parameters) - {"type", "properties", "required", "additionalProperties"}
    if unknown and tool.source.strict:
        raise RequestError(f"This model's tool format cannot enforce `{min(unknown)}` on a tool's parameters.", field)
    if tool.source.strict:
        lark.json(tool.schema, tool.source)  # no rule uses it, but its trial finds what is malformed
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise RequestError("`properties` must be an object, and `required` a list.", field)
    extra = parameters.get("additionalProperties", True)
    properties = properties | {key: extra for key in map(str, required) if key not in properties}
    required = set(map(str, required))

    def value(node: Any) -> str:
        written = _value(node, tool.schema)
        words = [string(word) for word in written.words]
        if written.text is not None:
            return lark.shortest(f"{one_of([written.text, *words])} {string(_END)}")
        whole = schemas.embedding({"allOf": [node]}, tool.schema)
        return f"{one_of([any_order_json(lark, whole, tool.source), *words])} {string(_END)}"

    members = []
    for key, node in properties.items():
        writable = regex.fullmatch(_KEY, key)
        if not writable and tool.source.strict:
            raise RequestError(f"This model's tool format cannot write a parameter named {key[:200]!r}.", field)
        if writable and node is not False:
            tag = string(f"\n<parameter={key}>\n")
            members.append(Member(f"{tag} {value(node)}", key in required))
    other = None
    if extra is not False and not properties:
        tag = terminal(f"\n<parameter={_KEY}>\n")
        other = f"{tag} {value(extra)}"
    return " ".join([lark.any_order(members, other=other), string("\n</function>")])


class _Reader:
    """Turns parameters into a JSON object as they come."""

    def __init__(self, tool: Tool) -> None:
        self._root = tool.schema
        self._parameters = _parameters(tool)
        self._held = ""
        self._separator = "{"
        self._value: _Value | None = None
        self._begun = False  # the value is none of its words

    def feed(self, text: str) -> tuple[str, str | None]:
        self._held += text
        out = ""
        while True:
            if self._value:
                out += self._read(self._value)
                if self._value:
                    return out, None
            match = _NEXT.search(self._held)
            if not match:
                return out, None
            self._held = self._held[match.end() :]
            if match[1] is None:
                return out + ("{}" if self._separator == "{" else "}"), self._held
            out += f"{self._separator}{to_json(match[1])}: "
            node = self._parameters.get("properties", {}).get(match[1], self._parameters.get("additionalProperties"))
            self._separator, self._value, self._begun = ", ", _value(node, self._root), False

    def _read(self, value: _Value) -> str:
        match = _VALUE_END.search(self._held, partial=True)
        ended = match is not None and not match.partial
        text = self._held[: match.start()] if match else self._held
        if not self._begun and not ended and any(word.startswith(text) for word in value.words):
            return ""
        self._held = self._held[match.end() if ended else len(text) :]
        first, self._begun = not self._begun, True
        if ended:
            self._value = None
        if first and text in value.words:
            return value.words[text]
        return text if value.text is None else '"' * first + to_json(text)[1:-1] + '"' * ended


def _write(calls: Sequence[Call]) -> str:
    lines = []
    for call in calls:
        lines.append(f"<tool_call>\n<function={call.name}>")
        for key, value in call.arguments.items():
            lines.append(f"<parameter={key}>\n{value if isinstance(value, str) else to_json(value)}{_END}")
        lines.append("</function>\n</tool_call>")
    return "\n".join(lines)


QWEN3_CODER = ToolFormat(
    opening=_OPENING,
    naming=(">",),
    closing=(SPACE, Marker("</tool_call>")),
    between=(SPACE, *_OPENING),
    ending=(SPACE,),
    write=_write,
    arguments=_arguments,
    reader=_Reader,
)
