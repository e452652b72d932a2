"""What a tool format states. Its grammar, its parser and its detection all follow from that."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Protocol

from tokenport_server.text.json_rules import any_order_json
from tokenport_server.text.lark import Lark
from tokenport_server.text.markers import Marker, Pattern
from tokenport_server.text.schemas import WHITESPACE
from tokenport_server.text.tools.offer import Tool

GAP = WHITESPACE + "?"
NAME_KEY = rf'\{{{GAP}"name"{GAP}:{GAP}"'  # a JSON call up to its name

_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


@dataclass(frozen=True, slots=True)
class Call:
    """A call that was made earlier in the conversation."""

    id: str
    name: str
    arguments: dict[str, Any]


class ArgumentReader(Protocol):
    def feed(self, text: str) -> tuple[str, str | None]:
        """The next of the arguments as JSON and, once they have ended, the text that is left over."""


class JsonReader:
    """Passes one JSON object through."""

    def __init__(self, tool: Tool) -> None:
        self._depth = 0
        self._in_string = self._escaping = False

    def feed(self, text: str) -> tuple[str, str | None]:
        if not self._depth:
            text = "".join(text.partition("{")[1:])
        if not text:
            return "", None
        skipped, self._escaping = self._escaping, False
        for match in _JSON_STRUCTURE.finditer(text, skipped):
            self._escaping = match[0] == "\\"
            if match[0] == '"':
                self._in_string = not self._in_string
            elif match[0] in "{}" and not self._in_string:
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    return text[: match.end()], text[match.end() :]
        return text, None


def json_arguments(lark: Lark, tool: Tool) -> str:
    return f"{lark.pattern((GAP,))} {any_order_json(lark, tool.schema, tool.source)}"


def arguments_key(key: str) -> str:
    """A JSON call from its name to its arguments."""
    return rf'"{GAP},{GAP}"{key}"{GAP}:'


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """Calls are: opening NAME naming ARGUMENTS closing (between NAME naming ARGUMENTS closing)* ending.

    `opening` begins with a marker. It, `naming` and `between` end with fixed text, so that a match of them is final.
    """

    opening: Pattern
    naming: Pattern
    closing: Pattern = ()
    between: Pattern | None  # None where a turn holds one call
    ending: Pattern = ()
    write: Callable[[Sequence[Call]], str]  # as the family's templates do
    arguments: Callable[[Lark, Tool], str] = json_arguments
    reader: Callable[[Tool], ArgumentReader] = JsonReader
    bare_key: str | None = None  # set where a JSON call may open the answer with no marker: its arguments' key
    short_ids: bool = False  # templates insist on nine letters or digits

    @property
    def markers(self) -> set[str]:
        parts = (*self.opening, *self.naming, *self.closing, *(self.between or ()), *self.ending)
        return {part for part in parts if isinstance(part, Marker)}

    def call_id(self, request_id: str, choice: int, index: int) -> str:
        """The same on every replica."""
        digest = sha256(f"{choice} {index} {request_id}".encode()).hexdigest()
        return digest[:9] if self.short_ids else f"call_{digest[:24]}"

    def template_id(self, call_id: str) -> str:
        """Any caller's id as one that the template takes."""
        if not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return self.call_id(call_id, 0, 0)
