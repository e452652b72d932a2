"""Tells an answer's text from its calls, as it streams. It recognizes a call exactly where the grammar begins one."""

from dataclasses import dataclass
from enum import Enum, auto

import regex

from tokenport_server.text.markers import FLAG, Markers, literal
from tokenport_server.text.reasoning import SPACE
from tokenport_server.text.tools.format import ArgumentReader, ToolFormat
from tokenport_server.text.tools.offer import Offer


@dataclass(frozen=True, slots=True)
class CallPiece:
    index: int
    name: str  # only in a call's first piece
    arguments: str


class _Place(Enum):
    START = auto()
    TEXT = auto()
    NAME = auto()
    ARGUMENTS = auto()
    BETWEEN = auto()


class CallParser:
    """The result does not depend on how the text is split. With `formed`, no call comes after text."""

    def __init__(self, form: ToolFormat, offer: Offer, markers: Markers, formed: bool = False) -> None:
        self._form, self._required, self._formed = form, offer.required, formed
        self._tools = {tool.name: tool for tool in offer.callable}
        head = f"({'|'.join(map(literal, self._tools))}){markers.regex(form.naming)}"
        self._head = regex.compile(head)
        self._opening = regex.compile(markers.regex((SPACE, *form.opening)))
        self._bare = regex.compile(SPACE + markers.regex(form.opening[1:]) + head) if form.bare_key else None
        self._between = regex.compile(markers.regex(form.between)) if form.between else None
        self._place = _Place.START
        self._held = ""
        self._reader: ArgumentReader | None = None
        self._count = 0

    @property
    def called(self) -> bool:
        """There are calls, and the last is whole."""
        return self._place is _Place.BETWEEN

    def feed(self, text: str) -> tuple[str, list[CallPiece]]:
        self._held += text
        if self._place is _Place.START:
            self._start()
        text = self._text() if self._place is _Place.TEXT else ""
        pieces = []
        while piece := self._piece():
            pieces.append(piece)
        return text, pieces

    def finish(self, cut: bool) -> str:
        """What was held back in case it became a call, unless it was `cut` on its way to one."""
        if self._required or self._place not in (_Place.START, _Place.TEXT):
            return ""
        held, self._held = self._held, ""
        return "" if FLAG in held or (cut and len(held.strip()) > 1) else held

    def _start(self) -> None:
        bare = self._bare and self._bare.match(self._held, partial=True)
        marked = self._opening.match(self._held, partial=True)
        if bare and not bare.partial:
            self._held, self._place = self._held[bare.start(1) :], _Place.NAME
        elif marked and not marked.partial:
            self._held, self._place = self._held[marked.end() :], _Place.NAME
        elif not bare and not marked:
            self._place = _Place.TEXT

    def _text(self) -> str:
        match = None if self._formed else self._opening.search(self._held, partial=True)
        end = match.start() if match else len(self._held)
        text, self._held = self._held[:end], self._held[end:]
        if match and not match.partial:
            self._held, self._place = self._held[len(match[0]) :], _Place.NAME
        return text

    def _piece(self) -> CallPiece | None:
        if self._place is _Place.BETWEEN and self._between and (match := self._between.search(self._held)):
            self._held, self._place = self._held[match.end() :], _Place.NAME
        name = ""
        if self._place is _Place.NAME and (match := self._head.match(self._held)):
            name = match[1]
            self._held, self._place = self._held[match.end() :], _Place.ARGUMENTS
            self._reader = self._form.reader(self._tools[name])
            self._count += 1
        if self._place is not _Place.ARGUMENTS or self._reader is None:
            return None
        arguments, rest = self._reader.feed(self._held)
        self._held = rest or ""
        if rest is not None:
            self._place = _Place.BETWEEN
        return CallPiece(self._count - 1, name, arguments) if name or arguments else None
