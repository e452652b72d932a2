"""JSON whose keys may come in any order, each once.

llguidance holds an object to the order of its schema, and a model that is used to another order then loses a key, or
puts a value under the wrong one. So objects, and whatever holds them, are written as rules here. Each value that holds
no object is left to llguidance. Both cut JSON into the same lexemes, so their rules can stand side by side.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tokenport_server.errors import RequestError
from tokenport_server.text import schemas
from tokenport_server.text.lark import Lark, Member, one_of, string, terminal
from tokenport_server.text.schemas import Schema, Source

_HEADER = f'%llguidance {{"ignore_once": true}}\n%ignore {terminal(schemas.WHITESPACE)}'
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_CHARACTER = r'[^"\\\x00-\x1f\x7f]|\\["\\bfnrt]'
# In a key, only a control character is written with \u. So a listed key cannot come again in another spelling.
_KEY = terminal(rf'"(?:{_CHARACTER}|\\u00(?:[01][0-9a-fA-F]|7[fF]))*"')
_LEXEMES = {
    "string": terminal(rf'"(?:{_CHARACTER}|\\/|{schemas.UNICODE_ESCAPE})*"'),
    "integer": terminal(_INTEGER),
    "number": terminal(_INTEGER + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"),
    "boolean": '("true" | "false")',
    "null": '"null"',
}
_MOST_LEXEMES = 32  # for one enum; llguidance makes one lexeme of a longer one
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_UNIONS = ("anyOf", "oneOf")
_STRUCTURE = {"properties", "required", "additionalProperties", "items", "prefixItems", "$ref", "allOf"}
_FOR_LLGUIDANCE = {"enum", "const", "patternProperties", "additionalItems"}
_STEPS_A_NODE = 40  # unions inside `allOf` multiply, so the work is bounded by the schema's size

Parts = list[Schema]  # schemas that a value must all satisfy, with `$ref` and `allOf` opened


class _Unwieldy(Exception):
    """The schema is malformed, or its unions multiply too far."""


def any_order_json(lark: Lark, schema: Schema, source: Source, before: str = "", after: str = "") -> str:
    """As `lark.json`, for a schema that `schemas.enforceable` made. `before` and `after` are lexemes around it."""
    rules = Lark(lark.markers)
    try:
        value = _Rules(rules, schema, source).value()
    except (_Unwieldy, RequestError):
        rules = Lark(lark.markers)
        value = _inline(rules, schema, source)
    if source.strict:
        lark.json(schema, source)  # no rule uses it, but its trial refuses each keyword that is passed over here
    return lark.foreign(f"{_HEADER}\n{rules.text(f'{before} {value} {after}')}", source.field)


def _inline(lark: Lark, schema: Schema, source: Source) -> str:
    return lark.rule(f"%json {json.dumps(schemas.with_options(schema, source), ensure_ascii=False)}")


class _Rules:
    def __init__(self, lark: Lark, root: Schema, source: Source) -> None:
        self._lark = lark
        self._root = root
        self._source = Source(source.field)
        self._names: dict[tuple[int, ...], str] = {}
        self._waiting: list[tuple[str, Parts]] = []  # a list, since references nest deeper than Python's calls may
        self._steps = 1000 + _STEPS_A_NODE * sum(1 for _ in schemas.subschemas(root))

    def value(self) -> str:
        start = self._value([self._root])
        while self._waiting:
            name, parts = self._waiting.pop()
            options = [option for case in self._cases(parts) for option in self._options(case)]
            self._lark.define(name, " | ".join(dict.fromkeys(options)) or self._leaf(parts, unions=True))
        if start is None:
            raise _Unwieldy
        return start

    def _value(self, nodes: Sequence[Any]) -> str | None:
        """A rule for what satisfies all of the nodes, or None where plainly nothing does."""
        parts = self._opened([], nodes)
        if parts is None:
            return None
        if not any(map(_has_structure, parts)):
            return self._leaf(parts, unions=True)
        key = tuple(map(id, parts))
        if key not in self._names:
            self._names[key] = self._lark.declare()
            self._waiting.append((self._names[key], parts))
        return self._names[key]

    def _opened(self, parts: Parts, nodes: Sequence[Any]) -> Parts | None:
        found = {id(part): part for part in parts}
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            self._spend(1)
            if node is False:
                return None
            if node is not True and id(node) not in found:
                found[id(_checked(node, dict))] = node
                waiting += _checked(node.get("allOf", []), list)
                waiting += [schemas.target_of(node, self._root)] if "$ref" in node else []
        opened = [part for part in found.values() if schemas.constraints(part) - {"$ref", "allOf"}]
        return opened if _types(opened) else None

    def _cases(self, parts: Parts) -> Iterator[Parts]:
        """Each way to choose one option of every union."""
        waiting: list[tuple[Parts, set[tuple[int, str]]]] = [(parts, set())]
        while waiting:
            parts, chosen = waiting.pop()
            unions = ((part, key) for part in parts for key in _UNIONS if key in part and (id(part), key) not in chosen)
            if union := next(unions, None):
                part, key = union
                for option in _checked(part[key], list):
                    self._spend(len(parts))
                    if (more := self._opened(parts, [option])) is not None:
                        waiting.append((more, chosen | {(id(part), key)}))
            else:
                yield parts

    def _options(self, parts: Parts) -> list[str]:
        types = _types(parts)
        lists_keys = any(part.keys() & {"properties", "required", "additionalProperties"} for part in parts)
        lists_items = any(part.keys() & {"items", "prefixItems"} for part in parts)
        if any(part.keys() & _FOR_LLGUIDANCE or isinstance(part.get("items"), list) for part in parts):
            return [self._leaf(parts)]
        ours = {"object": self._object} if lists_keys else {}
        ours |= {"array": self._array} if lists_items else {}
        options = [write(parts) for kind, write in ours.items() if kind in types]
        if others := [kind for kind in types if kind not in ours]:
            plain = [{key: part[key] for key in part if key not in _STRUCTURE} for part in parts]
            if any(schemas.constraints(part) - {"type", *_UNIONS} for part in plain):
                options.append(self._leaf([*plain, {"type": others}]))
            else:
                options += (self._leaf([{"type": kind}]) for kind in others)
        return [option for option in options if option]

    def _object(self, parts: Parts) -> str | None:
        listed = [_checked(part.get("properties", {}), dict) for part in parts]
        required = dict.fromkeys(
            _checked(key, str) for part in parts for key in _checked(part.get("required", []), list)
        )
        keys = {key: _quoted(key) for names in (*listed, required) for key in names}
        unlisted = [part.get("additionalProperties", True) for part in parts]
        members = []
        for key, spelled in keys.items():
            if value := self._value([own.get(key, other) for own, other in zip(listed, unlisted, strict=True)]):
                members.append(Member(f'{spelled} ":" {value}', key in required))
            elif key in required:
                return None
        least, most = _range(parts, "minProperties", "maxProperties")
        counted = least > len(required) or most is not None
        if counted and (len(members) in (0, len(required)) or least > len(members) or len(members) > 64):
            return self._leaf([*parts, {"type": "object"}])  # the count is of keys that no bit stands for
        if most is not None and most < max(least, len(required), 1):
            return self._leaf([*parts, {"type": "object"}])
        other = None if counted else self._value(unlisted)
        if other:
            name = self._lark.lexeme(_KEY + (f" & ~{one_of(list(keys.values()))}" if keys else ""))
            other = f'{name} ":" {other}'
        return f'"{{" {self._lark.any_order(members, string(","), other, least, most)} "}}"'

    def _array(self, parts: Parts) -> str | None:
        least, most = _range(parts, "minItems", "maxItems")
        prefixes = [_checked(part.get("prefixItems", []), list) for part in parts]
        items: list[str] = []  # the last stands for all that follow, too
        for at in range(max(1, *map(len, prefixes)) + 1):
            own = zip(parts, prefixes, strict=True)
            item = self._value([prefix[at] if at < len(prefix) else part.get("items", True) for part, prefix in own])
            if item is None or at == most:
                most = at if most is None else min(at, most)
                break
            items.append(item)
        if most is not None and least > most:
            return None
        rest = ""
        for at, item in reversed(list(enumerate(items))):
            step = f'"," {item} {rest}' if at else f"{item} {rest}"
            if at == len(items) - 1 and most != len(items):
                rest = f"({step}){{{max(least - at, 0)},{'' if most is None else most - at}}}"
            else:
                rest = self._lark.rule(step) + "?" * (at >= least)
        return f'"[" {rest} "]"'

    def _leaf(self, parts: Parts, unions: bool = False) -> str:
        """Leaves a value to llguidance. Without their notes, most leaves are the same few."""
        opened = {"$ref", "allOf", "$id", *(() if unions else _UNIONS)}
        bare = [{key: part[key] for key in sorted(schemas.constraints(part) - opened)} for part in parts]
        bare = [part for part in bare if part]
        schema = schemas.embedding(bare[0] if len(bare) == 1 else {"allOf": bare} if bare else {}, self._root)
        spelled = _spelled(schema)
        return self._lark.rule(spelled) if spelled else _inline(self._lark, schema, self._source)

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _Unwieldy


def _spelled(schema: Schema) -> str | None:
    """The commonest leaves as lexemes, which compile several times as fast as a schema does."""
    kind, values = schema.get("type", "string"), schema.get("enum")
    if schema.keys() == {"type"} and isinstance(kind, str):
        return _LEXEMES.get(kind)
    if (
        schema.keys() <= {"type", "enum"}
        and kind == "string"
        and isinstance(values, list)
        and set(map(type, values)) == {str}
    ):
        return one_of([_quoted(value) for value in values]) if len(values) <= _MOST_LEXEMES else None
    return None


def _quoted(text: str) -> str:
    return string(json.dumps(text, ensure_ascii=False))


def _has_structure(node: Any) -> bool:
    if not isinstance(node, dict):
        return False
    options = (option for key in _UNIONS for option in _checked(node.get(key, []), list))
    return bool(node.keys() & _STRUCTURE) or any(map(_has_structure, options))


def _types(parts: Parts) -> list[str]:
    types = set(_TYPES)
    for part in parts:
        given = part.get("type", list(_TYPES))
        names = {_checked(name, str) for name in (given if isinstance(given, list) else [given])}
        if not names <= set(_TYPES):
            raise _Unwieldy
        types &= names | {"integer"} if "number" in names else names
    return [kind for kind in _TYPES if kind in types]


def _range(parts: Parts, low: str, high: str) -> tuple[int, int | None]:
    least = max((_checked(part.get(low, 0), int) for part in parts), default=0)
    return least, min((_checked(part[high], int) for part in parts if high in part), default=None)


def _checked(value: Any, kind: type) -> Any:
    """llguidance has better words for what is malformed, so it gets the whole schema."""
    if type(value) is not kind:
        raise _Unwieldy
    return value
