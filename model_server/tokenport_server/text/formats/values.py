"""What a schema says of a value, in the terms that the grammar and the reader of pairs both need."""

from enum import Enum, auto
from typing import Any

from tokenport_server.text import schemas
from tokenport_server.text.formats.description import type_of
from tokenport_server.text.schemas import Schema

WORDS = {"True": "true", "False": "false", "None": "null"}  # templates show past calls' values as Python does
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_OPTIONS = 2000


class Bare(Enum):
    """How a value is written where strings have no quotes."""

    TEXT = auto()  # a string as it is, or a word for null
    LITERAL = auto()  # with quotes, if it is a string after all
    EITHER = auto()  # what reads as a literal of one of its other types is one, and the rest is a string


def options(node: Any, root: Schema) -> list[Schema]:
    """A schema as alternatives, each of one `type`. An `enum` becomes one `const` for each of its values."""
    found: list[Schema] = []
    waiting, steps = [node], 0
    while waiting and (steps := steps + 1) < _MOST_OPTIONS:
        node = waiting.pop()
        if node is False:
            continue
        node = node if isinstance(node, dict) else {}
        key = next((key for key in ("anyOf", "oneOf", "allOf") if isinstance(node.get(key), list)), None)
        if isinstance(target := schemas.target_of(node, root), dict):
            waiting.append(_joined(target, node, "$ref"))
        elif key == "allOf":
            whole = _joined({}, node, key)
            for part in (schemas.resolve(part, root) for part in node[key]):
                whole = _joined(part, whole)
            waiting.append(whole)
        elif key:
            waiting += (option is not False and _joined(option, node, key) for option in node[key][::-1])
        elif "const" in node or isinstance(node.get("enum"), list):
            values = [node["const"]] if "const" in node else node["enum"]
            found += ({"type": type_of(value), "const": value} for value in values)
        else:
            types = node.get("type", list(_TYPES))
            found += (node | {"type": kind} for kind in (types if isinstance(types, list) else [types]))
    return options({}, root) if waiting else found


def _joined(part: Any, whole: Schema, without: str = "") -> Schema:
    """Keys and required keys add up. Of any other keyword that both have, `part`'s stands."""
    part = part if isinstance(part, dict) else {}
    joined = {key: value for key, value in whole.items() if key != without} | part
    if isinstance(whole.get("properties"), dict) and isinstance(part.get("properties"), dict):
        joined["properties"] = whole["properties"] | part["properties"]
    if isinstance(whole.get("required"), list) and isinstance(part.get("required"), list):
        joined["required"] = whole["required"] + part["required"]
    return joined


def members(node: Schema) -> tuple[dict[str, Any], set[str], Any]:
    """An object's keys with their schemas, those of them that it needs, and the schema of any other key."""
    listed, required = node.get("properties"), node.get("required")
    listed = listed if isinstance(listed, dict) else {}
    needed = dict.fromkeys(map(str, required if isinstance(required, list) else ()))
    other = node.get("additionalProperties", True)
    keys = listed | {key: other for key in needed if key not in listed}
    return keys, set(needed), False if keys and other is True else other


def bare(choices: list[Schema], strict: bool) -> Bare:
    """Bare text cannot be held to a `format`, nor be told from a value of another type without a guess."""
    strings = [choice for choice in choices if choice["type"] == "string"]
    if not strings or any("format" in choice or text_pattern(choice) is None for choice in strings):
        return Bare.LITERAL
    if all(choice["type"] in ("string", "null") for choice in choices):
        return Bare.TEXT
    is_open = any(not choice.keys() & {"const", "pattern", "minLength", "maxLength"} for choice in strings)
    return Bare.EITHER if is_open and not strict else Bare.LITERAL


def null_words(choices: list[Schema]) -> list[str]:
    """The bare texts that stand for null."""
    taken = [choice.get("const") for choice in choices]
    nullable = any(choice["type"] == "null" for choice in choices)
    return [word for word in ("None", "null") if nullable and word not in taken]


def text_pattern(node: Schema) -> str | None:
    """A string's `pattern` as an expression for all of it. None if it has an anchor elsewhere than at its ends."""
    pattern = node.get("pattern", "")
    if not isinstance(pattern, str):
        return None
    inner = pattern.removeprefix("^").removesuffix("$")
    if "$" in inner or "^" in inner.replace("[^", "") or pattern.endswith("\\$"):
        return None
    anything = "(?s:.*)"
    return f"{'' if pattern.startswith('^') else anything}(?:{inner}){'' if pattern.endswith('$') else anything}"
