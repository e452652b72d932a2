"""Markup such as <tool_call>, which one tokenizer has as a control token and another spells out.

Where it is a token, only the token is markup: the same letters written as text stay text. So that parsers can work on
text alone, such a token reaches them as its letters after a flag that decoded text never holds.
"""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cached_property, lru_cache
from itertools import groupby

from tokenport_server.engine.messages import CONTROL
from tokenport_server.text.tokenizer import Tokenizer

FLAG = "\ud800"  # half of a surrogate pair
SPACE = r"[ \t\r\n]{0,8}"  # around markup: it belongs to neither the thought nor the answer

_JSON_SPACE = r"(?: |\n[ \t]{0,20})?"
_TAG = re.compile(r'<[^<>\s«»="]{1,60}>|\[/?[A-Z][A-Z_ ]{2,40}\]')
_ID_MEMBER = re.compile(r',\s*"\w+":\s*"«id»"(?=\s*\})')  # of a JSON call, which a model may leave out
_ATOM = re.compile(rf"{_TAG.pattern}|{_ID_MEMBER.pattern}|«\w+»|\w+|\s+|.")
_HOLES = {"«id»": "[A-Za-z0-9_.:-]{1,40}", "«index»": "[0-9]{1,4}"}


def literal(text: str) -> str:
    """A regular expression for exactly `text`."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(literal, texts))})"


class Markers:
    """Which markers are tokens, and so what a format's markup is to a parser and to a grammar."""

    def __init__(self, tokens: Mapping[str, int], hidden: Set[str] = frozenset(), words: Iterable[str] = ()) -> None:
        self.tokens = tokens
        self.hidden = hidden  # the control tokens among them, which are never shown
        self._words = words  # other added tokens, which markup is never cut inside
        self.atoms = lru_cache(256)(self._atoms)
        self._pattern = lru_cache(256)(self._loosened)

    @classmethod
    def of(cls, tokenizer: Tokenizer, without: Set[str] = frozenset()) -> "Markers":
        """Control tokens, and added ones in brackets. Other added tokens are words, which any text may hold."""
        added = {text: token for token, text in tokenizer.markers.items() if text not in without}
        hidden = {text for text, token in added.items() if token in tokenizer.control_tokens}
        tokens = {text: i for text, i in added.items() if text in hidden or text[0] + text[-1] in ("<>", "[]")}
        return cls(tokens, hidden, [text for text in added.keys() - tokens.keys() if re.search(r"[<>\[\]]", text)])

    def pieces(self, tokenizer: Tokenizer) -> tuple[bytes, ...]:
        """Each token's bytes as grammars see them."""
        pieces = list(tokenizer.pieces)
        for token in self.tokens.values():
            pieces[token] = CONTROL + pieces[token]
        return tuple(pieces)

    def is_marker(self, atom: str) -> bool:
        return atom in self.tokens or bool(_TAG.fullmatch(atom))

    def is_marked(self, markup: str) -> bool:
        """Whether it holds a marker, or the start of a tag such as <function=."""
        return any(map(self.is_marker, self.atoms(markup))) or bool(re.search(r"<\S", markup))

    def tokens_in(self, markup: Iterable[str]) -> dict[str, int]:
        return {atom: self.tokens[atom] for text in markup for atom in self.atoms(text) if atom in self.tokens}

    def runs(self, markup: str) -> list[str]:
        """Its tokens, and the stretches of text between them."""
        groups = groupby(self.atoms(markup), self.tokens.__contains__)
        return [run for is_token, atoms in groups for run in (atoms if is_token else ["".join(atoms)])]

    def flagged(self, text: str) -> str:
        """What a parser reads when a model writes this text with its tokens."""
        return "".join(FLAG + run if run in self.tokens else run for run in self.runs(text))

    def parts(self, markup: str, exact: bool = False, **holes: str) -> list[str | int]:
        """Markup as a grammar reads it: token ids, and regular expressions that Python and Rust read alike.

        Unless it is `exact`, its whitespace may vary. `holes` has an expression for its «name» or «key».
        """
        pattern = self._pattern(markup, exact)
        return [self.tokens[part] if is_token else _filled(part, holes) for is_token, part in pattern]

    def regex(self, markup: str, exact: bool = False, **holes: str) -> str:
        """Markup as a parser reads it."""
        pattern = self._pattern(markup, exact)
        return "".join(FLAG + literal(part) if is_token else _filled(part, holes) for is_token, part in pattern)

    @cached_property
    def _odd_tokens(self) -> list[str]:
        return sorted(
            (text for text in (*self.tokens, *self._words) if not _TAG.fullmatch(text)),
            key=lambda text: (-len(text), text),
        )

    def _atoms(self, text: str) -> Sequence[str]:
        """Its markers, holes, words, runs of whitespace and other characters."""
        odd = "|".join(re.escape(token) for token in self._odd_tokens if token in text)
        stretches = re.split(f"({odd})", text) if odd else [text]
        return tuple(atom for at, each in enumerate(stretches) for atom in ([each] if at % 2 else _ATOM.findall(each)))

    def _loosened(self, markup: str, exact: bool) -> Sequence[tuple[bool, str]]:
        atoms = self.atoms(markup)
        pattern: list[tuple[bool, str]] = []
        for before, atom, after in zip(("", *atoms), atoms, (*atoms[1:], ""), strict=False):
            if atom.isspace() and not exact:
                pattern.append((False, _gap(before, atom, after)))
                continue
            if before.strip() and not exact:
                pattern.append((False, _gap(before, "", atom)))
            if atom[0] == "," and "«id»" in atom:
                inner = re.sub(r"\s+", lambda _: _JSON_SPACE, atom).replace("«id»", _HOLES["«id»"])
                pattern.append((False, f"(?:{inner})?"))
            else:
                pattern.append((True, atom) if atom in self.tokens else (False, _HOLES.get(atom) or literal(atom)))
        groups = groupby((piece for piece in pattern if piece[1]), lambda piece: piece[0])
        runs = ((is_token, [text for _, text in pieces]) for is_token, pieces in groups)
        return tuple((is_token, text) for is_token, texts in runs for text in (texts if is_token else ["".join(texts)]))


def _gap(before: str, space: str, after: str) -> str:
    """What a model may write between two atoms, where the template has `space`."""
    in_json = (before in ("{", "[", ",", ":") and after in ('"', "{", "[")) or after in ("}", "]")
    if in_json or (before.endswith((">", "]")) and after in ("{", "[")):
        gap = SPACE if before.endswith((">", "]")) and len(before) > 1 else _JSON_SPACE
    elif space == " " and before and after:
        return " "
    else:
        gap = SPACE if space or before.startswith("</") or after.startswith("</") else ""
    return gap if re.fullmatch(gap, space) else space


def _filled(pattern: str, holes: Mapping[str, str]) -> str:
    return re.sub("«(name|key)»", lambda hole: holes[hole[1]], pattern) if holes else pattern
