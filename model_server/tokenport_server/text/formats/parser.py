"""Takes one choice apart as it streams. It recognizes a part exactly where the grammar begins one."""

from dataclasses import dataclass

import regex

from tokenport_server.text.formats.arguments import PairReader, read_json
from tokenport_server.text.formats.description import Calls, markup_of
from tokenport_server.text.formats.scanner import Malformed, Reading, Scanner
from tokenport_server.text.formats.shape import Shape
from tokenport_server.text.markers import FLAG, SPACE, any_of

_NEVER = regex.compile("(?!)")
_AFTER_NAME = r"(?=[^\w.:/-])"
_UNWRITTEN = FLAG + "\0"  # a pattern that ends with it stays a partial match, so its text is held back to the end


@dataclass(frozen=True, slots=True)
class CallPiece:
    index: int
    name: str  # only in a call's first piece
    arguments: str


class TurnParser:
    """Lets the answer's own text through, and collects the thought and the calls until they are taken."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._markers = shape, shape.markers
        calls, offer = shape.tools or (None, None)
        self._calls = calls if offer and offer.callable else None
        self._tools = {tool.name: tool for tool in offer.callable} if offer else {}
        self._names = any_of(self._tools)
        tokens = shape.markers.tokens_in(markup_of(shape.thought, shape.wrapping, calls))
        self.markup = {token: FLAG + name for name, token in tokens.items()}  # how those tokens are to be fed
        self._hidden = [FLAG + name for name in tokens if name in shape.markers.hidden]
        self._scanner = Scanner()
        self._text = self._thought = ""
        self._pieces: list[CallPiece] = []
        self._count = self._fed = 0
        self._thinking = False
        self.in_text = True  # the last token was no part of a thought
        self.thought_tokens = 0  # with its markup
        self.in_calls = False  # they have begun, and nothing else can follow
        self.called = False  # the last call so far is whole
        is_plain = not (shape.thought or self._calls or self.markup or shape.wrapping.opens or shape.wrapping.close)
        self._reading = None if is_plain else self._turn()

    @property
    def calling(self) -> bool:
        """A piece of a call is yet to be taken."""
        return bool(self._pieces)

    def feed(self, text: str) -> str:
        """Call it once for each token."""
        if self._reading is None:
            return text
        self._fed += 1
        self._scanner.held += text
        next(self._reading)
        if self._thinking:
            self.thought_tokens = self._fed
        self.in_text = self.thought_tokens < self._fed
        text, self._text = self._text, ""
        return self._shown(text) if FLAG in text else text

    def finish(self, text: str, cut: bool) -> str:
        """`text` is what the last token left unfinished. What was held back comes out, unless it is cut markup."""
        if text:
            self._fed -= 1
            text = self.feed(text)
        held, self._scanner.held = self._scanner.held, ""
        if (
            FLAG in held
            or self.in_calls
            or (self._shape.tools and self._shape.tools[1].required and not self._thinking)
        ):
            return text
        if self._thinking:
            self._thought += held
            return text
        is_close = held.strip() and held.strip() == self._shape.wrapping.close.strip()
        return text if is_close or (cut and self._calls and len(held.strip()) > 1) else text + held

    def take(self) -> tuple[str, list[CallPiece]]:
        taken = self._shown(self._thought) if FLAG in self._thought else self._thought, self._pieces
        self._thought, self._pieces = "", []
        return taken

    def _turn(self) -> Reading[None]:
        if self._shape.thought:
            yield from self._read_thought()
        yield from self._read_text()
        self.in_calls = True
        try:
            if self._calls:
                yield from self._read_calls(self._calls)
        except Malformed:
            self.called = False
        yield from self._scanner.until(_NEVER, lambda rest: None)

    def _read_thought(self) -> Reading[None]:
        scanner, thought = self._scanner, self._shape.thought
        assert thought is not None
        opening, close = (self._markers.regex(text.strip()) for text in (thought.open, thought.close))
        # Some models close a thought that they never opened, to say that they have none.
        start = thought.opened or (yield from scanner.take(regex.compile(f"{SPACE}(?:({opening})|{close})")))
        while start:
            if start is True or start[1] is not None:
                self._thinking = True
                yield from scanner.skip("\r\n")
                yield from scanner.until(regex.compile(SPACE + close), self._think)
                self._thinking = False
            self.thought_tokens = self._fed
            yield from scanner.skip(" \t\r\n")
            if start := thought.ends_message and (yield from scanner.take(regex.compile(f"({opening})"))):
                self._think("\n\n")

    def _read_text(self) -> Reading[None]:
        """Returns at the name of a call. With a form, no call comes after text."""
        scanner, markers, wrapping = self._scanner, self._markers, self._shape.wrapping
        at_start, after_text = self._entries(after_text=False), [] if self._shape.form else self._entries(True)
        opens = [markers.regex(text.strip()) for text in wrapping.opens]
        if at_start or opens:
            start = f"{SPACE}(?:(?P<call>{'|'.join(at_start) or '(?!)'})|{'|'.join(opens) or '(?!)'})"
            if match := (yield from scanner.take(regex.compile(start))):
                if match["call"] is not None:
                    return
                yield from scanner.skip(" \t\r\n")
        ends = [*after_text, *([markers.regex(wrapping.close.strip()) + SPACE + _UNWRITTEN] if wrapping.close else [])]
        yield from scanner.until(regex.compile(f"{SPACE}(?:{'|'.join(ends)})") if ends else _NEVER, self._say)

    def _entries(self, after_text: bool) -> list[str]:
        """What leads up to a call's name."""
        if self._calls is None:
            return []
        return [
            self._markers.regex(text.lstrip())
            + (_call_ahead(self._calls) if marked else f"(?={self._head(self._calls)})")
            for text, marked in self._calls.entries(self._markers, after_text)
        ]

    def _head(self, calls: Calls) -> str:
        """A call's name with its naming. Where no markup follows, the name ends at a character that it cannot hold."""
        if calls.name_last:
            return f"{SPACE}{self._markers.regex(calls.namings[0].strip())}{SPACE}(?P<name>{self._names}){_AFTER_NAME}"
        namings = (
            self._markers.regex(naming.rstrip(), name=self._names)
            or (r"\s" if naming and not calls.pairs else _AFTER_NAME)
            for naming in calls.namings
        )
        return f"(?P<name>{self._names})(?:{'|'.join(namings)})"

    def _read_calls(self, calls: Calls) -> Reading[None]:
        scanner, head = self._scanner, regex.compile(self._head(calls))
        between = self._markers.regex((calls.between or "").strip(), name=self._names)
        while True:
            self.called = False
            yield from scanner.skip(" \t\r\n")
            early: list[str] = []  # arguments that come before the name are held back until it is known
            if calls.name_last:
                yield from read_json(scanner, early.append)
            name = (yield from scanner.expect(head))["name"]
            self._count += 1
            self._pieces.append(CallPiece(self._count - 1, name, ""))
            if calls.name_last:
                self._argue("".join(early))
            elif calls.pairs:
                yield from PairReader(scanner, self._argue, calls.pairs, self._tools[name], self._markers).read()
            else:
                yield from read_json(scanner, self._argue)
            self.called = True
            if calls.between is None:
                return
            yield from scanner.until(regex.compile(between + _call_ahead(calls)), lambda markup: None)

    def _say(self, text: str) -> None:
        self._text += text

    def _think(self, text: str) -> None:
        self._thought += text

    def _argue(self, text: str) -> None:
        self._pieces.append(CallPiece(self._count - 1, "", text.replace(FLAG, "")))

    def _shown(self, text: str) -> str:
        """Out of its place, a control token is left out, and any other marker is text."""
        for name in self._hidden:
            text = text.replace(name, "")
        return text.replace(FLAG, "")


def _call_ahead(calls: Calls) -> str:
    """Markup that leads to a call may also lead to the answer, or to the end of the turn."""
    return r"(?=\s*\{)" if calls.name_last else r"(?=\s*[\w.:/-])"
