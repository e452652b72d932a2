"""Puts one llguidance grammar together from rules, schemas and callers' own grammars."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from llguidance import regex_to_lark

from tokenport_server.errors import RequestError
from tokenport_server.text.markers import Markers
from tokenport_server.text.schemas import Schema, Source, with_options

ANY_TEXT = "(?s:.*)"  # which leaves control tokens out

# Forcing would spell out all that a grammar leaves no choice in, within one step: seconds, for /(a{9999}){9999}/.
_MOST_CHARACTERS = 1_500_000
_OPTIONS = '%llguidance {"no_forcing": true}'
_STATE_BITS = 64  # in the parameter of an llguidance rule


@dataclass(frozen=True, slots=True)
class Member:
    """One key of an object with its value, as an expression."""

    rule: str
    required: bool


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str  # for llguidance
    fields: tuple[str, ...]  # the request's field that each of its subgrammars came from, in order


def terminal(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'd')}/"


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def without(regex: str) -> str:
    """A terminal for any text that holds no match."""
    return f"{terminal(ANY_TEXT)} & ~{terminal(ANY_TEXT + regex + ANY_TEXT)}"


def _runs(parts: Sequence[str | int]) -> list[str | int]:
    runs: list[str | int] = []
    for part in parts:
        if isinstance(part, str) and runs and isinstance(runs[-1], str):
            runs[-1] += part
        elif part != "":
            runs.append(part)
    return runs


class Lark:
    """Each method adds what it must, and returns an expression to use in a rule."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._rules: dict[str, str] = {}  # each definition's name
        self._named: list[str] = []  # rules that had a name before they had a body
        self._names = count()
        self._subgrammars: list[dict[str, Any]] = []
        self._fields: list[str] = []
        self._characters = 0

    def rule(self, body: str) -> str:
        return self._define("r", f": {body}")

    def declare(self) -> str:
        """A name for a rule that may refer to itself. `define` gives it its body."""
        return f"n{next(self._names)}"

    def define(self, name: str, body: str) -> None:
        self._grow(body)
        self._named.append(f"{name}: {body}")

    def any_order(
        self,
        members: Sequence[Member],
        separator: str = "",
        other: str | None = None,
        least: int = 0,
        most: int | None = None,
    ) -> str:
        """Each member at most once, in any order, among any number of `other`. `least` and `most` count members.

        A rule's parameter has a bit for each member that was written, and required members get theirs first. Where
        the bits run out, a required member comes last, in order, and an optional one is like `other`.
        """
        ranked = sorted(members, key=lambda member: not member.required)
        tracked, untracked = ranked[:_STATE_BITS], ranked[_STATE_BITS:]
        last = " ".join(f"{separator} {member.rule}" for member in untracked if member.required)
        free = [member.rule for member in untracked if not member.required] + ([other] if other else [])
        needed = sum(member.required for member in tracked)
        optional_bits = f"[{needed}:{len(tracked)}]"
        complete = f"is_ones([0:{needed}])" if needed else "true"
        may_end, may_add = complete, "true"
        if needed < len(tracked) and least > needed:
            may_end = f"and({complete}, bit_count_ge({optional_bits}, {min(least, len(tracked)) - needed}))"
        if needed < len(tracked) and most is not None and most < len(tracked):
            may_add = f"bit_count_lt({optional_bits}, {max(most - needed, 0)})"

        member, rest = self.declare(), self.declare()
        options = [
            f"{each.rule} {rest}::set_bit({bit}) %if "
            + (f"bit_clear({bit})" if each.required else f"and(bit_clear({bit}), {may_add})")
            for bit, each in enumerate(tracked)
        ]
        if free:
            options.append(f"{self.rule(' | '.join(free))} {rest}::_")
        if not options:
            return '""'
        # A separator that no member could follow would leave the model with no token to draw.
        more = "true" if free else f"and(not(is_ones([0:{len(tracked)}])), or(not({complete}), {may_add}))"
        self.define(f"{member}::_", " | ".join(options))
        self.define(f"{rest}::_", f'"" %if {may_end} | {separator} {member}::_ %if {more}')
        some = self.rule(f"{member}::0 {last}")
        return some if needed or least else f"{some}?"

    def lexeme(self, body: str) -> str:
        return self._define("T", f": {body}")

    def shortest(self, body: str) -> str:
        """A terminal that ends at its first match, and then wins over any that could go on."""
        return self._define("r", f"[lazy]: {self.lexeme(body)}")

    def parts(self, parts: Sequence[str | int]) -> str:
        """Token ids and regular expressions in a row. The lexer never backs up, so each run of text is one lexeme."""
        return " ".join(f"<[{run}]>" if isinstance(run, int) else self.lexeme(terminal(run)) for run in _runs(parts))

    def reach(self, lead: str, parts: Sequence[str | int]) -> str:
        """Text that matches `lead`, up to the first match of the parts."""
        first, *rest = _runs([lead, *parts])
        return self.parts([first, *rest]) if rest or isinstance(first, int) else self.shortest(terminal(first))

    def json(self, schema: Schema, source: Source) -> str:
        return self._subgrammar(source.field, json_schema=with_options(schema, source))

    def foreign(self, lark: str, field: str) -> str:
        """A grammar whose names and errors are its own."""
        return self._subgrammar(field, lark_grammar=lark)

    def finish(self, start: str) -> Grammar:
        text = json.dumps({"grammars": [{"lark_grammar": f"{_OPTIONS}\n{self.text(start)}"}, *self._subgrammars]})
        return Grammar(text, tuple(self._fields))

    def text(self, start: str) -> str:
        """The rules, without the subgrammars."""
        rules = (name + definition for definition, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules, *self._named])

    def _define(self, prefix: str, definition: str) -> str:
        self._grow(definition)
        return self._rules.setdefault(f" {definition}" if prefix == "T" else definition, f"{prefix}{len(self._rules)}")

    def _grow(self, text: str) -> None:
        """A tool format may repeat what its schemas share, so small schemas can make a vast grammar."""
        self._characters += len(text)
        if self._characters > _MOST_CHARACTERS:
            raise RequestError("The tools' grammar is too large. Offer fewer tools, or simpler ones.", "chat.tools")

    def _subgrammar(self, field: str, **content: Any) -> str:
        self._grow(json.dumps(content, ensure_ascii=False))
        name = f"g{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, **content})
        self._fields.append(field)
        return self.rule(f"@{name}")
