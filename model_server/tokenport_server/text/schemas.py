"""Reads a caller's JSON Schema, and makes it one that llguidance can enforce."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from tokenport_server.errors import RequestError
from tokenport_server.text.markers import literal
from tokenport_server.text.patterns import in_rust_syntax
from tokenport_server.text.recursion import Production, endless

Schema = dict[str, Any]

MAX_DEPTH = 100
# What may come between two JSON tokens. It is bounded, or small models would emit it until `max_tokens`.
WHITESPACE = r"(?: |\n[ \t]{0,20})"
# One character: a surrogate comes only in a pair.
UNICODE_ESCAPE = r"\\u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"

_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_CONDITIONS = ("not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties")
# The grammar passes over these, or enforces them only in some of their uses.
_BEYOND_GRAMMAR = {
    *_CONDITIONS,
    *("uniqueItems", "oneOf", "patternProperties", "minProperties", "maxProperties", "additionalItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_BOUND = 10**18  # llguidance counts in 64 bits
_MOST_KEY_CHARACTERS = 1000  # of an enum that is spelled out again for each object whose keys it lists


@dataclass(frozen=True, slots=True)
class Source:
    """Where a schema came from, and whether all of it must be enforced."""

    field: str
    strict: bool = False


def read_object(text: str, field: str) -> dict[str, Any]:
    """The object in a field that holds JSON text. Its depth is safe to recurse over."""
    too_deep = RequestError(f"`{field}` is nested more than {MAX_DEPTH} levels deep.", field)
    try:
        value = json.loads(text.removeprefix("\ufeff"))
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # refuses NaN and half a surrogate pair
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"`{field}` is not valid JSON: {error}.", field) from None
    if not isinstance(value, dict):
        raise RequestError(f"`{field}` must be a JSON object.", field)
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        inside = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for children in inside for child in children if isinstance(child, dict | list)]
        if not level:
            return value
    raise too_deep


def enforceable(schema: Schema, source: Source) -> Schema:
    """A copy in terms that llguidance knows. Only its patterns, unless strict, may allow more than was asked."""
    schema = _standard(schema)
    nodes = list(subschemas(schema))
    joined = any(map(_joins, nodes))
    for node in nodes:
        _fit_bounds(node)
        _fit_pattern(node, source)
        _fit_keys(node, schema)
        if node.get("properties") and not joined:
            close(node)
    if endless_references(schema):
        raise RequestError("The schema is endlessly recursive: no finite value satisfies it.", source.field)
    return schema


def outruns_grammar(schema: Schema) -> bool:
    """Whether an answer that its grammar allows could still break it."""
    return any(
        node.keys() & _BEYOND_GRAMMAR
        or (isinstance(node.get("pattern"), str) and not in_rust_syntax(node["pattern"])[1])
        for node in subschemas(schema)
    )


def checkable(schema: Schema) -> Schema:
    """A copy that a validator reads as its writer meant it, whichever draft that had in mind."""
    schema = _standard(schema, _SCHEMAS + _CONDITIONS)
    for node in list(subschemas(schema, under=_SCHEMAS + _CONDITIONS)):
        for note in node.keys() & _NOTES:  # a validator refuses one of the wrong type
            del node[note]
        if isinstance(node.get("required"), list):
            node["required"] = list(dict.fromkeys(map(str, node["required"])))
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:  # draft 4
                node[exclusive] = node.pop(bound)
        if isinstance(node.get("pattern"), str) and (respelled := in_rust_syntax(node["pattern"]))[1]:
            node["pattern"] = respelled[0]
    return schema


def endless_references(schema: Schema) -> list[Schema]:
    """The nodes whose `$ref` leads to what no finite value satisfies."""
    nodes = list(subschemas(schema))
    references = [node for node in nodes if "$ref" in node]
    if not references:
        return []
    stuck = endless(production for node in nodes for production in _productions(node, schema))
    return [node for node in references if id(target_of(node, schema)) in stuck]


def close(node: Schema) -> None:
    """An object that lists its keys seldom says that it wants no others, and a small model never stops adding them."""
    properties, required = node.get("properties"), node.get("required", [])
    listed = isinstance(properties, dict) and isinstance(required, list) and set(map(str, required)) <= set(properties)
    if listed and constraints(node) <= {"type", "properties", "required"}:
        node["additionalProperties"] = False


def with_options(schema: Schema, source: Source) -> Schema:
    # A model that has begun \u00e9 for "é" would otherwise be forced to finish it as a control character.
    options = {"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": True}
    return schema | {"x-guidance": options | {"lenient": not source.strict}}


def resolve(node: Any, root: Schema) -> Any:
    """What a short chain of bare `$ref`s leads to."""
    for _ in range(8):
        if isinstance(node, dict) and constraints(node) == {"$ref"} and (target := target_of(node, root)) is not None:
            node = target
    return node


def constraints(node: Schema) -> set[str]:
    """A schema's keywords, less those that only describe."""
    return node.keys() - _NOTES - {"$defs", "definitions"}


def embedding(outer: Schema, root: Schema) -> Schema:
    """`outer`, whose references point into `root`, made to stand alone."""
    if '"$ref"' not in json.dumps(outer):
        return outer
    outer, root = json.loads(json.dumps([outer, root]))
    for node in list(subschemas(root, outer)):
        node.pop("$id", None)
        if target_of(node, root) is not None:
            node["$ref"] = "#/$defs/root" + node["$ref"][1:]
    return outer | {"$defs": {"root": root}}


def subschemas(root: Schema, *others: Schema, under: tuple[str, ...] = _SCHEMAS) -> Iterator[Schema]:
    """Each schema once, with those that only a reference leads to."""
    waiting: list[Any] = [root, *others]
    seen = set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            waiting += (node.get(key) for key in under)
            waiting += (child for key in _MAPS if isinstance(node.get(key), dict) for child in node[key].values())
            waiting.append(target_of(node, root))
            yield node


def target_of(node: Schema, root: Schema) -> Any:
    """Where a node's `$ref` points, if it is a pointer into `root`."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
            target = target[int(step)]
        elif isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


def _standard(schema: Schema, under: tuple[str, ...] = _SCHEMAS) -> Schema:
    """A copy without the habits of schema generators."""
    schema = json.loads(json.dumps(schema))
    for node in list(subschemas(schema, under=under)):
        if node.pop("nullable", None) is True:
            _allow_null(node)
    for node in list(subschemas(schema, under=under)):
        _simplify(node)
    return schema


def _joins(node: Schema) -> bool:
    """Whether it holds a value to several schemas at once, so that one of them may list only some of the keys."""
    if "allOf" in node or ("oneOf" in node and "discriminator" not in node):
        return True
    return bool(node.keys() & {"$ref", "anyOf", "oneOf"} and node.keys() & {"properties", "required", "minProperties"})


def _allow_null(node: Schema) -> None:
    """OpenAPI's `nullable`. All that can stay in its place does, since a reference may point there."""
    null = {"type": "null"}
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    for key, option in (("type", "null"), ("enum", None), ("anyOf", null), ("oneOf", null)):
        if isinstance(node.get(key), list) and option not in node[key]:
            node[key].append(option)
    if binding := node.keys() & {"$ref", "allOf", "const"}:
        node["anyOf"] = [{key: node.pop(key) for key in list(node) if key in binding or key == "anyOf"}, null]


def _simplify(node: Schema) -> None:
    node.pop("x-guidance", None)  # it could switch `lenient` on
    for key in ("properties", "required", "items", "enum"):  # Go writes an empty map or list as null
        if node.get(key, True) is None:
            del node[key]
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if isinstance(options := node.get("anyOf"), list):  # zod's `undefined`, which `lenient` would take for any value
        node["anyOf"] = [False if option == {"not": {}} else option for option in options]
    if isinstance(reference := node.get("$ref"), str):  # zod leaves spaces and accents in it
        node["$ref"] = quote(reference, safe="#/$%:?&=")


def _fit_bounds(node: Schema) -> None:
    for key in _BOUNDS:  # a type such as int64 or double is bounded by its largest value
        sign = 1 if "max" in key.lower() else -1
        if isinstance(node.get(key), int | float) and node[key] * sign > _LARGEST_BOUND:
            if node[key] * sign > 1e308:
                del node[key]
            else:
                node[key] = _LARGEST_BOUND * sign


def _fit_pattern(node: Schema, source: Source) -> None:
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"], exact = in_rust_syntax(pattern)
        if source.strict and not exact:
            problem = f"The keyword `pattern` cannot be enforced with look-around or back-references: {pattern[:200]}"
            raise RequestError(problem, source.field)


def _fit_keys(node: Schema, root: Schema) -> None:
    """Says which keys an object has in keywords that llguidance knows."""
    if isinstance(union := node.get("discriminator"), dict) and isinstance(union.get("propertyName"), str):
        node.setdefault("required", [union["propertyName"]])  # pydantic needs the tag even where it has a default
    names = resolve(node.get("propertyNames"), root)
    if names == {"type": "string"}:
        del node["propertyNames"]
    elif isinstance(names, dict) and constraints(names) - {"type"} == {"enum"} and "allOf" not in node:
        keys = names["enum"]
        few = isinstance(keys, list) and 0 < len(keys) <= _MOST_KEY_CHARACTERS and set(map(type, keys)) == {str}
        if few and sum(map(len, keys)) <= _MOST_KEY_CHARACTERS:
            only = {f"^(?:{'|'.join(map(literal, keys))})$": True}
            node["allOf"] = [{"patternProperties": only, "additionalProperties": False}]
            del node["propertyNames"]


def _productions(node: Schema, root: Schema) -> Iterator[Production]:
    """What must be able to end for a value of `node` to."""

    def listed(key: str) -> list[Any]:
        return node[key] if isinstance(node.get(key), list) else []

    needed = [target_of(node, root), *listed("allOf")]
    if node.get("type") == "object" and isinstance(properties := node.get("properties"), dict):
        needed += (properties.get(name) for name in listed("required") if isinstance(name, str))
    if node.get("type") == "array" and isinstance(least := node.get("minItems"), int) and least > 0:
        needed += [*listed("prefixItems"), node.get("items")][:least]
    yield id(node), [*map(id, needed), (id(node), "anyOf"), (id(node), "oneOf")]
    for key in ("anyOf", "oneOf"):
        yield from (((id(node), key), [id(option)]) for option in listed(key))
