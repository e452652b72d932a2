"""Turns a call's arguments into a JSON object as they come, however the format writes them."""

import ast
import html
import json
import re
from contextlib import suppress
from typing import Any

import regex

from tokenport_server.text import schemas
from tokenport_server.text.formats import values
from tokenport_server.text.formats.description import Pairs, to_json, type_of
from tokenport_server.text.formats.scanner import Malformed, Reading, Scanner, Sink
from tokenport_server.text.formats.values import WORDS, Bare
from tokenport_server.text.markers import FLAG, SPACE, Markers, literal
from tokenport_server.text.schemas import Schema
from tokenport_server.text.tools.offer import Tool

ANY_KEY = r"[A-Za-z0-9_$@][A-Za-z0-9_$@.-]{0,199}"  # one that the schema does not list

_BLANK = " \t\r\n"
_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_VALUE = regex.compile(r"""[\[{"']|[\w.+-]++(?=[^\w])""")
_COMMA, _COLON, _KEY = regex.compile(","), regex.compile(":"), regex.compile(rf"(?>{ANY_KEY})(?=\s*:)")
_CLOSERS = {"[": regex.compile(r"\]"), "{": regex.compile(r"\}")}
_ENTITY = r"&(?:lt|gt|amp|quot|apos|#[0-9]{1,7}|#x[0-9a-fA-F]{1,6});"
_IN_QUOTES = {quote: regex.compile(rf"([^\\{quote}]+)|\\(u.{{4}}|x..|[^ux])|{quote}") for quote in "'\""}


def read_json(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Passes one JSON object through."""
    while "{" not in scanner.held:
        yield
    scanner.held = scanner.held[scanner.held.index("{") :]
    depth, in_string, escaping = 0, False, False
    while True:
        if text := scanner.held:
            skipped, escaping = escaping, False
            for match in _JSON_STRUCTURE.finditer(text, skipped):
                escaping = match[0] == "\\"
                if match[0] == '"':
                    in_string = not in_string
                elif match[0] in "{}" and not in_string:
                    depth += 1 if match[0] == "{" else -1
                    if not depth:
                        scanner.held = text[match.end() :]
                        return sink(text[: match.end()])
            scanner.held = ""
            sink(text)
        yield


class PairReader:
    def __init__(self, scanner: Scanner, sink: Sink, pairs: Pairs, tool: Tool, markers: Markers) -> None:
        self._scanner, self._sink, self._pairs, self._tool, self._markers = scanner, sink, pairs, tool, markers
        raw = pairs.quote and pairs.nesting == "pairs"
        self._raw_quote = regex.compile(markers.regex(pairs.quote, exact=True)) if raw else None

    def read(self) -> Reading[None]:
        return self._object(values.options(self._tool.schema, self._tool.schema), 0)

    def _object(self, choices: list[Schema], depth: int) -> Reading[None]:
        objects = [values.members(choice) for choice in choices if choice["type"] == "object"]
        names = [literal(key) for keys, _, _ in objects for key in keys if key]
        others = [other for _, _, other in objects if other is not False]
        pair = self._pair_start("|".join([*names, *[ANY_KEY] * bool(others)]) or "(?!)")
        lead = "{"
        while match := (yield from self._scanner.take(pair)):
            key = match["key"]
            self._sink(f"{lead}{to_json(key)}: ")
            nodes = [keys[key] for keys, _, _ in objects if key in keys] or others
            yield from self._value({"anyOf": nodes}, match, depth)
            lead = ", "
        self._sink("{}" if lead == "{" else "}")

    def _list(self, choices: list[Schema], depth: int) -> Reading[None]:
        items = {"anyOf": [choice.get("items", True) for choice in choices if choice["type"] == "array"]}
        pair, lead = self._pair_start(literal(self._pairs.item)), "["
        while match := (yield from self._scanner.take(pair)):
            self._sink(lead)
            yield from self._value(items, match, depth)
            lead = ", "
        self._sink("]")

    def _pair_start(self, keys: str) -> regex.Pattern[str]:
        pairs, markers = self._pairs, self._markers
        befores = dict.fromkeys([pairs.before, *pairs.typed.values()])
        first, *others = (markers.regex(before, exact=True, key=f"(?P<key>{keys})") for before in befores)
        separator = markers.regex(pairs.separator.strip())
        return regex.compile(f"{SPACE}(?:{separator}{SPACE})?(?:{'|'.join([f'(?P<string>{first})', *others])})")

    def _value(self, node: Any, start: regex.Match[str], depth: int) -> Reading[None]:
        if depth > schemas.MAX_DEPTH:
            raise Malformed
        pairs, scanner = self._pairs, self._scanner
        choices = values.options(node, self._tool.schema)
        types = {choice["type"] for choice in choices}
        after = regex.compile(self._markers.regex(pairs.after, exact=True, key=literal(start["key"])))
        how = Bare.LITERAL if pairs.quote else values.bare(choices, self._tool.source.strict)
        if pairs.typed:
            how = Bare.LITERAL if start["string"] is None else Bare.TEXT
        if pairs.item and "array" in types and (yield from scanner.peek(self._pair_start(literal(pairs.item)))):
            yield from self._list(choices, depth + 1)
        elif pairs.item and "object" in types and (yield from scanner.peek(self._pair_start("[^/<>\n][^<>\n]*"))):
            yield from self._object(choices, depth + 1)
        elif how is Bare.TEXT:
            nulls = [] if pairs.typed else values.null_words(choices)
            return (yield from self._text(after, [*nulls, ""] if nulls and pairs.item else nulls))
        elif how is Bare.EITHER or pairs.item:
            pieces: list[str] = []
            yield from self._unescaped(after, pieces.append)
            return self._sink(to_json(_guess("".join(pieces).replace(FLAG, ""), types, bool(pairs.item))))
        else:
            yield from self._literal(depth)
        if pairs.after:
            yield from scanner.until(after, lambda blank: None)

    def _text(self, after: regex.Pattern[str], nulls: list[str]) -> Reading[None]:
        if nulls and (yield from self._scanner.take(regex.compile(f"(?:{'|'.join(nulls)}){after.pattern}"))):
            return self._sink("null")
        if (shield := self._pairs.shield) and (yield from self._scanner.take(regex.compile(literal(shield[0])))):
            after = regex.compile(f"(?:{literal(shield[1])})?{after.pattern}")
        self._sink('"')
        yield from self._unescaped(after, self._in_string)
        self._sink('"')

    def _unescaped(self, after: regex.Pattern[str], sink: Sink) -> Reading[None]:
        """Passes on a bare string, and takes what comes after it."""
        if self._pairs.escaped:
            after = regex.compile(f"(?P<entity>{_ENTITY})|{after.pattern}")
        while entity := (yield from self._scanner.until(after, sink)).groupdict().get("entity"):
            sink(html.unescape(entity))

    def _in_string(self, text: str) -> None:
        self._sink(to_json(text)[1:-1])

    def _literal(self, depth: int) -> Reading[None]:
        """JSON, a Python literal, or either with bare keys and quotes of the format's own."""
        if depth > schemas.MAX_DEPTH:
            raise Malformed
        scanner = self._scanner
        yield from scanner.skip(_BLANK)
        if self._raw_quote and (yield from scanner.take(self._raw_quote)):
            return (yield from self._text(self._raw_quote, []))
        first = (yield from scanner.expect(_VALUE))[0]
        if first in _IN_QUOTES:
            return (yield from self._quoted(first))
        self._sink(WORDS.get(first, first))
        if first not in _CLOSERS:
            return
        yield from scanner.skip(_BLANK)
        while not (closer := (yield from scanner.take(_CLOSERS[first]))):
            if (yield from scanner.take(_COMMA)):
                self._sink(", ")
                yield from scanner.skip(_BLANK)
            if first == "{":
                yield from self._key(depth)
            yield from self._literal(depth + 1)
            yield from scanner.skip(_BLANK)
        self._sink(closer[0])

    def _key(self, depth: int) -> Reading[None]:
        if key := (yield from self._scanner.take(_KEY)):
            self._sink(to_json(key[0]))
        else:
            yield from self._literal(depth + 1)
        yield from self._scanner.skip(_BLANK)
        yield from self._scanner.expect(_COLON)
        self._sink(": ")

    def _quoted(self, quote: str) -> Reading[None]:
        self._sink('"')
        while (match := (yield from self._scanner.expect(_IN_QUOTES[quote])))[0] != quote:
            if match[1]:
                self._in_string(match[1])
            else:
                self._sink("'" if match[2] == "'" else f"\\u00{match[2][1:]}" if match[2][0] == "x" else match[0])
        self._sink('"')


def _guess(text: str, types: set[str], may_be_empty: bool) -> Any:
    """Bare text as a value of one of `types`."""
    if may_be_empty and not text.strip() and "string" not in types:
        return [] if "array" in types else {} if "object" in types else None
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(read(text), allow_nan=False, ensure_ascii=False).encode())
            kinds = {type_of(value), *["number"] * (type(value) is int)}
            if kinds != {"string"} and (kinds & types or "string" not in types):
                return value
    return text
