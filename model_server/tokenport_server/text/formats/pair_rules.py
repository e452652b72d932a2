"""The rules that hold arguments written as pairs to a tool's schema. Keys come in any order, each once."""

import json
from typing import Any

import regex

from tokenport_server.errors import RequestError
from tokenport_server.text import schemas
from tokenport_server.text.formats import values
from tokenport_server.text.formats.arguments import ANY_KEY
from tokenport_server.text.formats.description import Pairs, to_json, type_of
from tokenport_server.text.formats.values import WORDS, Bare
from tokenport_server.text.json_rules import any_order_json
from tokenport_server.text.lark import Lark, Member, one_of, string, terminal, without
from tokenport_server.text.markers import SPACE, literal
from tokenport_server.text.schemas import Schema
from tokenport_server.text.tools.offer import Tool

_GAP = schemas.WHITESPACE + "?"
_ESCAPE = r"""\\['"\\/bfnrt]|\\x[0-9a-fA-F]{2}|""" + schemas.UNICODE_ESCAPE
_ENFORCED = {
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}


class PairRules:
    def __init__(self, lark: Lark, pairs: Pairs, tool: Tool) -> None:
        self._lark, self._pairs, self._root, self._source = lark, pairs, tool.schema, tool.source
        self._gap = lark.parts([_GAP])
        self._names: dict[str, str] = {}
        self._waiting: list[tuple[str, Any]] = []  # a list, since references nest deeper than Python's calls may

    def arguments(self) -> str:
        if self._source.strict:
            self._lark.json(self._root, self._source)  # no rule uses it, but its trial finds what is malformed
        objects = [self._object(choice) for choice in self._options(self._root) if choice["type"] == "object"]
        while self._waiting:
            name, node = self._waiting.pop()
            self._lark.define(name, " | ".join(dict.fromkeys(map(self._literal, self._options(node)))) or '"null"')
        return f"{self._gap if self._separator() else ''} {one_of(objects)}"

    def _options(self, node: Any) -> list[Schema]:
        return values.options(node, self._root)

    def _object(self, node: Schema) -> str:
        self._check(node)
        keys, required, other = values.members(node)
        members = [
            Member(self._lark.rule(pair), key in required)
            for key, value in keys.items()
            if key and (pair := self._pair(literal(key), value))
        ]
        any_pair = self._pair(ANY_KEY, other) if other is not False and not keys else None
        return self._lark.any_order(members, self._separator(), any_pair)

    def _separator(self) -> str:
        text = self._pairs.separator.strip()
        return self._lark.parts([*self._lark.markers.parts(text), _GAP]) if text else ""

    def _pair(self, key: str, node: Any) -> str | None:
        """`key` is a regular expression. None if no value fits."""
        lark, pairs, choices = self._lark, self._pairs, self._options(node)
        if not choices:
            return None
        after = lark.markers.parts(pairs.after, exact=True, key=key)
        strings = [choice for choice in choices if choice["type"] == "string"]
        others = [choice for choice in choices if choice["type"] != "string"]
        how = values.bare(choices, self._source.strict)
        written: dict[str, list[str]] = {}

        def add(value: str, before: str = pairs.before) -> None:
            written.setdefault(before, []).append(value)

        if pairs.quote:
            add(f"{self._named(node)} {lark.parts(after)}")
        elif pairs.typed or pairs.item:
            if strings:
                add(self._text(strings, [], after))
            for choice in others:
                value = self._named(choice) if pairs.nesting != "json" else self._json(choice, [choice])
                space = SPACE if pairs.item and choice["type"] in ("array", "object") else ""
                add(f"{value} {lark.parts([space, *after])}", pairs.typed.get(choice["type"], pairs.before))
        elif how is Bare.LITERAL:
            add(f"{self._json(node, choices) if pairs.nesting == 'json' else self._named(node)} {lark.parts(after)}")
        else:
            add(self._text(strings, values.null_words(choices), after))
        lead = "" if pairs.separator.strip() else SPACE
        starts = {before: lark.markers.parts(before, exact=True, key=key) for before in written}
        return one_of([f"{lark.parts([lead, *starts[before]])} {one_of(each)}" for before, each in written.items()])

    def _json(self, node: Any, choices: list[Schema]) -> str:
        whole = any_order_json(self._lark, schemas.embedding({"allOf": [node]}, self._root), self._source)
        words = [word for choice in choices for word in _words(choice) if word in WORDS]
        return one_of([whole, *map(string, words)])

    def _text(self, strings: list[Schema], words: list[str], end: list[str | int]) -> str:
        """A string as it is, and then `end`."""
        lark = self._lark
        texts = one_of([*map(self._characters, strings), *map(string, words)])
        if isinstance(end[0], int):
            return f"{lark.lexeme(texts)} {lark.parts(end)}"
        if len(end) > 1:  # the token that follows is what ends it
            return f"{lark.lexeme(f'{texts} {terminal(end[0])}')} {lark.parts(end[1:])}"
        return lark.shortest(f"({texts} & {without(end[0])}) {terminal(end[0])}")

    def _characters(self, node: Schema) -> str:
        if "const" in node:
            return string(node["const"])
        pattern = values.text_pattern(node)
        self._check(node, unable=("pattern",) if pattern is None else ())
        length = terminal(f"(?s:.{_count(node, 'minLength', 'maxLength')})")
        return f"({length} & {terminal(pattern)})" if pattern and "pattern" in node else length

    def _named(self, node: Any) -> str:
        """A rule for a value that is no bare string."""
        text = json.dumps(node)
        if text not in self._names:
            self._names[text] = self._lark.declare()
            self._waiting.append((self._names[text], node))
        return self._names[text]

    def _literal(self, node: Schema) -> str:
        lark, pairs, kind = self._lark, self._pairs, node["type"]
        if "const" in node and kind in ("array", "object"):
            node = _exactly(node["const"])
        if kind in ("boolean", "null"):
            return one_of([*map(string, _words(node)), *['""'] * (bool(pairs.item) and kind == "null")])
        if kind in ("integer", "number"):
            return lark.json(node, self._source) if "const" not in node else string(to_json(node["const"]))
        if kind == "string":
            return self._string(node)
        if kind == "array":
            return self._array(node)
        if pairs.item:
            return self._object(node)
        self._check(node)
        keys, required, other = values.members(node)
        colon = lark.lexeme(terminal(f":{_GAP}"))
        members = [
            Member(f"{self._key(key)} {colon} {self._named(value)}", key in required)
            for key, value in keys.items()
            if value is not False
        ]
        any_key = lark.lexeme(terminal(ANY_KEY)) if pairs.nesting == "pairs" else self._string({})
        any_member = f"{any_key} {colon} {self._named(other)}" if other is not False and not keys else None
        return f'"{{" {self._gap} {lark.any_order(members, self._comma(), any_member)} {self._gap} "}}"'

    def _comma(self) -> str:
        return self._lark.lexeme(terminal(f",{_GAP}"))

    def _key(self, key: str) -> str:
        is_bare = self._pairs.nesting == "pairs" and regex.fullmatch(ANY_KEY, key)
        return string(key) if is_bare else self._string({"const": key})

    def _array(self, node: Schema) -> str:
        self._check(node)
        least, most = _bounds(node, "minItems", "maxItems")
        items = node.get("items", True)
        if self._pairs.item:
            item, comma, ends = self._pair(literal(self._pairs.item), items), self._separator(), ('""', "")
        else:
            item = None if items is False else self._named(items)
            comma, ends = self._comma(), (f'"[" {self._gap}', f'{self._gap} "]"')
        if item is None or most == 0:
            return " ".join(ends)
        more = f"({comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}" if most != 1 else ""
        return f"{ends[0]} ({item} {more}){'' if least else '?'} {ends[1]}"

    def _string(self, node: Schema) -> str:
        """A string in quotes."""
        lark, quote = self._lark, self._pairs.quote
        if self._pairs.nesting == "pairs":
            parts = lark.markers.parts(quote, exact=True)
            return f"{lark.parts(parts)} {self._text([node], [], parts)}"
        if "const" in node:
            inner = to_json(node["const"])[1:-1]
            single = inner.replace('\\"', '"').replace("'", "\\'")
            return one_of([string(f'"{inner}"'), string(f"'{single}'")])
        count = _count(node, "minLength", "maxLength")
        double, single = (terminal(rf"{mark}(?:[^\\{mark}]|{_ESCAPE}){count}{mark}") for mark in "\"'")
        if not node.keys() & {"pattern", "format"}:
            return lark.lexeme(f"{double} | {single}")
        as_json = lark.json(node, self._source)
        if "format" in node or (pattern := values.text_pattern(node)) is None:
            return as_json
        unescaped = terminal(r"'[^\\']*'")
        return one_of([as_json, lark.lexeme(f"{single} & {unescaped} & {terminal(chr(39) + pattern + chr(39))}")])

    def _check(self, node: Schema, unable: tuple[str, ...] = ()) -> None:
        """Under `strict`, refuses a keyword that these rules would pass over."""
        if not self._source.strict or "type" not in node:
            return
        others = {word for kind, words in _ENFORCED.items() if kind != node["type"] for word in words}
        known = {"type", "const", *_ENFORCED[node["type"]], *others} - set(unable)
        if unknown := {word for word in schemas.constraints(node) - known if not word.startswith(("x-", "$"))}:
            raise RequestError(f"This model's tool format cannot enforce `{min(unknown)}`.", self._source.field)


def _words(node: Schema) -> list[str]:
    """A boolean or null, as JSON and as Python write it."""
    found = {"boolean": [node["const"]] if "const" in node else [True, False], "null": [None]}.get(node["type"], [])
    return [word for value in found for word in (to_json(value), str(value))]


def _exactly(value: Any) -> Schema:
    if isinstance(value, dict):
        keys = {key: {"const": inner} for key, inner in value.items()}
        return {"type": "object", "properties": keys, "required": list(value), "additionalProperties": False}
    return {"type": type_of(value), "items": {"enum": value}, "minItems": len(value), "maxItems": len(value)}


def _bounds(node: Schema, low: str, high: str) -> tuple[int, int | None]:
    least, most = node.get(low), node.get(high)
    least = least if type(least) is int and least > 0 else 0
    return least, most if type(most) is int and most >= least else None


def _count(node: Schema, low: str, high: str) -> str:
    least, most = _bounds(node, low, high)
    return f"{{{least},{'' if most is None else most}}}"
