"""Markup such as <tool_call>, which one tokenizer has as a control token and another spells out.

Where it is a token, only the token is markup: the same letters written as text stay text. So that parsers can work on
text alone, such a token reaches them as its letters after a flag that decoded text never holds.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tokenport_server.engine.messages import CONTROL
from tokenport_server.text.tokenizer import Tokenizer

FLAG = "\ud800"  # half of a surrogate pair


class Marker(str):
    """The letters of a piece of markup."""


Pattern = tuple[str, ...]  # in a row: markers, and regular expressions that Python and Rust read alike


def literal(text: str) -> str:
    """A regular expression for exactly `text`."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


@dataclass(frozen=True, slots=True)
class Markers:
    """Which markers are tokens."""

    tokens: Mapping[str, int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Markers":
        """Control tokens, and added ones in brackets. Other added tokens are words, which any text may hold."""
        added = tokenizer.markers.items()
        return cls(
            {text: i for i, text in added if i in tokenizer.control_tokens or text[0] + text[-1] in ("<>", "[]")}
        )

    def pieces(self, tokenizer: Tokenizer) -> tuple[bytes, ...]:
        """Each token's bytes as grammars see them."""
        pieces = list(tokenizer.pieces)
        for token in self.tokens.values():
            pieces[token] = CONTROL + pieces[token]
        return tuple(pieces)

    def spelling(self, marker: str) -> str:
        """The marker as a parser reads it."""
        return FLAG + marker if marker in self.tokens else marker

    def regex(self, pattern: Pattern) -> str:
        """The pattern as a parser reads it."""
        return "".join(literal(self.spelling(part)) if isinstance(part, Marker) else part for part in pattern)

    def split(self, pattern: Pattern) -> list[str | int]:
        """The pattern as a grammar reads it: token ids, and one regular expression for each run of text."""
        parts: list[str | int] = []
        for part in pattern:
            if isinstance(part, Marker) and part in self.tokens:
                parts.append(self.tokens[part])
            elif parts and isinstance(parts[-1], str):
                parts[-1] += self.regex((part,))
            else:
                parts.append(self.regex((part,)))
        return parts
