"""What can be enforced of a tool's schema that is malformed in places, as those of tool servers often are."""

import json
from collections.abc import Callable
from typing import Any

from tokenport_server.errors import RequestError
from tokenport_server.text import schemas
from tokenport_server.text.schemas import Schema, Source

_TYPES = {name: name for name in ("null", "boolean", "integer", "number", "string", "array", "object")} | {
    "none": "null",
    "bool": "boolean",
    "int": "integer",
    "float": "number",
    "double": "number",
    "str": "string",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
_RANGES = (
    ("minimum", "maximum"),
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
)
_OUTLINE = {
    *("type", "enum", "const", "properties", "required", "additionalProperties", "items", "prefixItems"),
    *("allOf", "anyOf", "oneOf", "$ref", "$defs", "definitions"),
}


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("properties", "patternProperties", "$defs", "definitions"), _is(dict)),
    **dict.fromkeys(
        ("enum", "allOf", "anyOf", "oneOf", "prefixItems"), lambda value: type(value) is list and value != []
    ),
    **dict.fromkeys(("additionalProperties", "additionalItems"), _is(dict, bool)),
    **dict.fromkeys(("pattern", "format", "$ref", "$id"), _is(str)),
    **dict.fromkeys(("minimum", "maximum"), _is(int, float)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _is(int, float, bool)),
    **dict.fromkeys((key for pair in _RANGES[1:] for key in pair), _is_count),
    "multipleOf": lambda value: type(value) in (int, float) and value > 0,
    "required": _is(list),
    "items": _is(dict, bool, list, str),
    "$schema": lambda value: False,  # one that llguidance does not know would fail the schema
}


def understood(schema: Schema, source: Source) -> Schema:
    """As `schemas.enforceable`, but each keyword that makes no sense is left out."""
    schema = json.loads(json.dumps(schema))
    nodes = list(schemas.subschemas(schema))
    for node in nodes:
        _mend_children(node)
    for node in nodes:
        _mend(node)
    has_names = any(node.keys() & {"$id", "$anchor"} for node in nodes)
    for node in nodes:
        named = has_names and not node.get("$ref", "").startswith("#/")
        if not named and not isinstance(schemas.target_of(node, schema), dict | bool):
            node.pop("$ref", None)
    try:
        return schemas.enforceable(schema, source)
    except RequestError:
        for node in schemas.endless_references(schema):
            del node["$ref"]
        return schemas.enforceable(schema, source)


def outline(schema: Schema) -> Schema:
    """Its types, keys and listed values, for when llguidance refuses something that `understood` kept."""
    schema = json.loads(json.dumps(schema))
    nodes = list(schemas.subschemas(schema))
    for node in nodes:
        if schemas.target_of(node, schema) is None:
            node.pop("$ref", None)
    on_a_path = {step for node in nodes for step in node.get("$ref", "").split("/")}  # such as OpenAPI's `components`
    for node in nodes:
        dropped = {key for key in node.keys() - _OUTLINE if key not in on_a_path or not isinstance(node[key], dict)}
        if "patternProperties" in dropped:
            dropped.add("additionalProperties")
        if node is not schema and node.keys() & {"enum", "const"}:
            dropped.add("type")
        for key in dropped:
            node.pop(key, None)
    return schema


def keys_alone(schema: Schema) -> Schema:
    """The arguments' names, and the plain type of each that has one."""
    properties = {}
    for key, node in schema.get("properties", {}).items():
        node = schemas.resolve(node, schema)
        properties[key] = {"type": node["type"]} if isinstance(node, dict) and "type" in node else {}
    simple = {"type": "object", "properties": properties, "required": schema.get("required", [])}
    if properties and schema.get("additionalProperties") is False:
        schemas.close(simple)
    return simple


def any_object(schema: Schema) -> Schema:
    return {"type": "object"}


def _mend_children(node: Schema) -> None:
    """Makes a schema of whatever stands in a schema's place, and takes in draft 3's `required: true`."""
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        if isinstance(node.get(key), dict):
            node[key] = {name: _as_schema(child) for name, child in node[key].items()}
    for key in ("allOf", "anyOf", "oneOf", "prefixItems", "items"):
        if isinstance(node.get(key), list):
            node[key] = [_as_schema(child) for child in node[key]]
    if isinstance(node.get("items"), str):
        node["items"] = _as_schema(node["items"])
    if isinstance(properties := node.get("properties"), dict) and "required" not in node:
        marked = [
            name for name, child in properties.items() if isinstance(child, dict) and child.get("required") is True
        ]
        if marked:
            node["required"] = marked


def _as_schema(value: Any) -> Schema | bool:
    if isinstance(value, dict | bool):
        return value
    return {"type": _TYPES[value.lower()]} if isinstance(value, str) and value.lower() in _TYPES else {}


def _mend(node: Schema) -> None:
    for key in [key for key in node if key in _WELL_FORMED and not _WELL_FORMED[key](node[key])]:
        del node[key]
    for least, most in _RANGES:
        if least in node and most in node and node[least] > node[most]:
            del node[least], node[most]
    if "type" in node:
        given = node["type"] if isinstance(node["type"], list) else [node["type"]]
        types = [_TYPES.get(str(name).lower()) for name in given]
        if not types or None in types:
            del node["type"]
        else:
            node["type"] = types[0] if len(types) == 1 else list(dict.fromkeys(types))
    if "required" in node:
        closed = node.get("additionalProperties") is False and "patternProperties" not in node
        properties = node.get("properties", {})
        names = (name for name in node["required"] if isinstance(name, str))
        node["required"] = [name for name in dict.fromkeys(names) if properties.get(name, not closed) is not False]
