"""What a format states. Its markup is plain text with holes: «name», «id», «index» and «key»."""

import html
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, Literal

from tokenport_server.text.markers import Markers

NAME, ID, INDEX, KEY = "«name»", "«id»", "«index»", "«key»"
_JSON_START = re.compile(r'[\s\[]*(?:[{"]|$)')


@dataclass(frozen=True, slots=True)
class Call:
    """A call that was made earlier in the conversation."""

    id: str
    name: str
    arguments: dict[str, Any] = field(hash=False)


@dataclass(frozen=True, slots=True)
class Thought:
    """A thought is: open TEXT close. Only the start of a turn can hold one."""

    open: str
    close: str
    follows: str = ""  # the last word or marker of a turn's header
    opened: bool = False  # by the prompt

    @property
    def ends_message(self) -> bool:
        """Each part of a turn is a message of its own, so `close` ends with the next one's header."""
        return bool(self.follows) and self.close.rstrip().endswith(self.follows)

    def after(self, prompt_end: str, continuing: bool) -> "Thought | None":
        """How an answer to this prompt may think. None if the time for that is past."""
        before, found, thought = prompt_end.rpartition(self.open.strip())
        prefilled = continuing and before.rstrip().endswith(self.follows) and self.close.strip() not in thought
        if found and (prefilled or not thought.strip()):
            return replace(self, opened=True)
        closed = prompt_end.rstrip().endswith(self.close.strip()) and not self.ends_message
        return None if continuing or closed else self


@dataclass(frozen=True, slots=True)
class Wrapping:
    """What may stand around an answer's text."""

    opens: tuple[str, ...] = ()  # the template's own comes first
    close: str = ""


NO_WRAPPING = Wrapping()


@dataclass(frozen=True, slots=True, kw_only=True)
class Pairs:
    """Arguments that are not one JSON object: before VALUE after (separator before VALUE after)*"""

    before: str  # it holds the key
    after: str = ""
    separator: str = ""
    quote: str = ""  # around a string. With none, only the schema or `typed` tells a string from another value.
    typed: Mapping[str, str] = field(default_factory=dict)  # `before` for each other JSON type, if it names the type
    # A list or an object is JSON, a Python literal, or pairs again: in braces if strings have quotes.
    nesting: Literal["json", "python", "pairs"] = "json"
    shield: tuple[str, str] | None = None  # around a bare string that holds markup
    escaped: bool = False  # a bare string is escaped as in XML
    item: str = ""  # the key of each of a list's items, where lists are pairs too

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(self._pair(key, value) for key, value in arguments.items())

    def _pair(self, key: str, value: Any) -> str:
        if self.item and isinstance(value, list):
            text = self.separator.join(self._pair(self.item, item) for item in value)
        elif self.item and isinstance(value, dict):
            text = self.write(value)
        elif isinstance(value, str) and not self.quote:
            text = html.escape(value) if self.escaped else value
        else:
            text = self._literal(value)
        return self.typed.get(type_of(value), self.before).replace(KEY, key) + text + self.after.replace(KEY, key)

    def _literal(self, value: Any) -> str:
        if self.nesting == "python" and (value is None or isinstance(value, bool)):
            return str(value)
        if self.quote == "'" and isinstance(value, str):
            return repr(value)
        if self.nesting == "pairs" and isinstance(value, str):
            return self.quote + value + self.quote
        if self.nesting == "pairs" and isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        if self.nesting == "pairs" and isinstance(value, list):
            return f"[{self.separator.join(map(self._literal, value))}]"
        return to_json(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Calls:
    """Calls are: opening NAME naming ARGUMENTS (between NAME naming ARGUMENTS)* ending."""

    openings: tuple[str, ...]  # any of them; the template's own comes first
    namings: tuple[str, ...]  # likewise
    pairs: Pairs | None = None  # None where the arguments are a JSON object
    name_last: bool = False  # NAME and ARGUMENTS change places
    between: str | None  # None where a turn holds one call
    ending: str = ""
    bridge: str = ""  # from an answer's text to the opening
    short_ids: bool = False  # the template insists on nine letters or digits
    history_id: str = ""  # the id that the template expects of a past call, if it is made of the name and the index

    def write(self, calls: Sequence[Call]) -> str:
        if self.between is None and len(calls) > 1:
            return "\n".join(self.write([call]) for call in calls)
        text = ""
        for index, call in enumerate(calls):
            arguments = self.pairs.write(call.arguments) if self.pairs else to_json(call.arguments)
            first, second = (arguments, call.name) if self.name_last else (call.name, arguments)
            opening = "" if index else self.openings[0]
            closing = self.ending if index == len(calls) - 1 else self.between or ""
            opening, naming, closing = (filled(markup, call, index) for markup in (opening, self.namings[0], closing))
            text += opening + first + naming + second + closing
        return text

    def entries(self, markers: Markers, after_text: bool) -> list[tuple[str, bool]]:
        """Each markup that leads to the first call's name, and whether it holds a marker.

        Markup with none could be part of an answer. It begins a call only where a tool's name and a naming follow it,
        and after text only if it is more than the start of a JSON value.
        """
        texts = [self.bridge * after_text + opening for opening in self.openings]
        found = [(text, markers.is_marked(text)) for text in texts]
        return [(text, marked) for text, marked in found if marked or not after_text or not _JSON_START.match(text)]

    def call_id(self, request_id: str, choice: int, index: int) -> str:
        """The same on every replica. An id that the model writes is dropped, since it may repeat."""
        digest = sha256(f"{choice} {index} {request_id}".encode()).hexdigest()
        return digest[:9] if self.short_ids else f"call_{digest[:24]}"

    def template_id(self, call_id: str) -> str:
        """Any caller's id as one that the template takes."""
        if not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return self.call_id(call_id, 0, 0)

    def markup(self) -> Iterator[str]:
        yield from (*self.openings, *self.namings, self.between or "", self.ending, self.bridge)
        if self.pairs:
            yield from (self.pairs.before, self.pairs.after, self.pairs.separator, self.pairs.quote)
            yield from self.pairs.typed.values()


@dataclass(frozen=True, slots=True, kw_only=True)
class Format:
    """A turn is: thought? text? calls? and then one of `ends`."""

    name: str  # where its calls' format came from
    calls: Calls
    thought: Thought | None = None
    wrapping: Wrapping = NO_WRAPPING
    ends: tuple[str, ...] = ()  # tokens, or else text such as the next speaker's name


def markup_of(thought: Thought | None, wrapping: Wrapping, calls: Calls | None) -> list[str]:
    around_thought = (thought.open, thought.close) if thought else ()
    return [*around_thought, *wrapping.opens, wrapping.close, *(calls.markup() if calls else ())]


def filled(markup: str, call: Call, index: int) -> str:
    return markup.replace(INDEX, str(index)).replace(NAME, call.name).replace(ID, call.id)


def type_of(value: Any) -> str:
    """A value's type, as JSON Schema names it."""
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
