"""The regular expression for a tool's one input, from its Lark grammar.

A call holds the input as a string, which most formats escape. llguidance can hold an escaped string to a regular
expression, but not to a grammar. So each rule is written out in place. A rule that repeats itself at its start or its
end becomes a loop; any other recursion is followed only a few levels deep.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from tokenport_server.errors import RequestError
from tokenport_server.text.markers import literal

_MOST_CHARACTERS = 50_000  # of the expression
_MOST_STEPS = 50_000
_DEEPEST = 8

_TOKEN = re.compile(
    r"""(?P<skip>[ \t\r]+ | (?://|\#)[^\n]* | ->[ \t]*[\w-]+ | \n\s*(?=\|))
    | (?P<head>(?<![^\n])[ \t]*[?!]?[\w-]+(?:\.-?\d+)?[ \t]*:)
    | (?P<range>"(?:\\.|[^"\\\n])+"\.\."(?:\\.|[^"\\\n])+")
    | (?P<string>"(?:\\.|[^"\\\n])*"i?)
    | (?P<regex>/(?:\\.|[^/\\\n])+/[ims]*)
    | (?P<repeat>[?*+] | ~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)? | \{[ ]*\d*[ ]*(?:,[ ]*\d*[ ]*)?\})
    | (?P<import>%import[ \t]+common[^\n/\#]*)
    | (?P<ignore>%ignore\b)
    | (?P<name>[A-Za-z_][\w-]*)
    | (?P<mark>[()\[\]|\n])
    | (?P<other>.)""",
    re.VERBOSE,
)
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


@dataclass(frozen=True, slots=True)
class _Item:
    """A regular expression, a rule's name or a group, and how often it comes."""

    regex: str | None = None
    name: str = ""
    options: "_Options" = ()
    repeat: str = ""


_Options = tuple[tuple[_Item, ...], ...]


class _TooLarge(Exception):
    pass


def whole_match(regex: str) -> str:
    """A schema's `pattern` may match anywhere, unless it says otherwise."""
    return f"^(?:{_unanchored(regex)})$"


def lark_pattern(lark: str, field: str) -> str:
    """As a schema's `pattern`. It matches only texts of the grammar."""
    try:
        rules, ignored = _Parser(lark).grammar()
        found = None
        with suppress(_TooLarge):
            for depth in range(1, _DEEPEST + 1):
                writer = _Writer(rules, ignored, depth)
                found = writer.start()
                if not writer.cut:
                    break
    except RecursionError:
        raise RequestError(f"`{field}` is nested too deeply.", field) from None
    except ValueError as error:
        raise RequestError(f"`{field}` cannot be enforced: {error}", field) from None
    if found is None:
        raise RequestError(f"`{field}` is too large, or endlessly recursive.", field)
    return f"^(?:{found})$"


class _Parser:
    def __init__(self, text: str) -> None:
        lines = "\n".join(line.lstrip(" \t") for line in text.removeprefix("\ufeff").split("\n"))
        lines = re.sub(r"(?m)^(?://|#).*\n", "", lines)  # so that none parts a rule from its next option
        tokens = [(str(match.lastgroup), match[0]) for match in _TOKEN.finditer(lines + "\n")]
        self._tokens = [token for token in reversed(tokens) if token[0] != "skip"]

    def grammar(self) -> tuple[dict[str, _Options], _Options]:
        """The rules, and what may stand between their terminals."""
        rules: dict[str, _Options] = {}
        ignored: _Options = ()
        while self._tokens:
            kind, text = self._tokens.pop()
            if kind == "head":
                name = re.split(r"[.:\s]", text.lstrip("?!"))[0]
                if name in rules:
                    raise ValueError(f"`{name[:100]}` is defined twice.")
                rules[name] = _looped(name, self._options("\n"))
            elif kind == "ignore":
                ignored += self._options("\n")
            elif kind == "import":
                for name, alias in re.findall(r"(\w+)(?:\s*->\s*(\w+))?", text.partition("common")[2]):
                    if name not in _COMMON:
                        raise ValueError(f"`common` has no `{name[:100]}`.")
                    rules[alias or name] = ((_Item(_COMMON[name]),),)
            elif text != "\n":
                raise self._unexpected(text)
        return rules, ignored

    def _options(self, end: str) -> _Options:
        options: list[list[_Item]] = [[]]
        while True:
            kind, text = self._tokens.pop() if self._tokens else ("mark", "\n")
            if text == end:
                return tuple(map(tuple, options))
            if text == "|":
                options.append([])
            elif text in ("(", "["):
                group = self._options(")" if text == "(" else "]")
                options[-1].append(_Item(options=group, repeat="" if text == "(" else "?"))
            elif kind == "repeat" and options[-1]:
                options[-1][-1] = _Item(options=((options[-1][-1],),), repeat=_repeat(text))
            elif kind == "name":
                options[-1].append(_Item(name=text))
            elif kind in ("string", "range", "regex"):
                options[-1].append(_Item(_terminal(kind, text)))
            else:
                raise self._unexpected(text)

    def _unexpected(self, text: str) -> ValueError:
        rest = "".join(text for _, text in self._tokens[:-6:-1]).partition("\n")[0]
        return ValueError(f"unexpected {(text + rest)[:60]!r}. Only Lark's own syntax is read here.")


class _Writer:
    """None stands for what matches nothing within the depth."""

    def __init__(self, rules: dict[str, _Options], ignored: _Options, depth: int) -> None:
        self._rules = rules
        self._depth = depth
        self._open: Counter[str] = Counter()
        self._steps = 0
        self.cut = False  # some recursion went deeper
        self._gap = ""
        self._gap = f"(?:{self._options(ignored, in_terminal=True)})*" if ignored else ""

    def start(self) -> str | None:
        found = self._item(_Item(name="start"), in_terminal=False)
        return None if found is None else self._gap + found

    def _options(self, options: _Options, in_terminal: bool) -> str | None:
        written = []
        for option in options:
            parts = [self._item(item, in_terminal) for item in option]
            if None not in parts:
                written.append("".join(map(str, parts)))
        if sum(map(len, written)) > _MOST_CHARACTERS:
            raise _TooLarge
        return f"(?:{'|'.join(written)})" if len(written) > 1 else written[0] if written else None

    def _item(self, item: _Item, in_terminal: bool) -> str | None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _TooLarge
        gap = "" if in_terminal else self._gap
        if item.regex is not None:
            return f"(?:{item.regex}){gap}"
        if item.name:
            is_terminal = item.name.isupper()
            found = self._rule(item.name, in_terminal or is_terminal)
            return found + gap if found is not None and is_terminal else found
        found = self._options(item.options, in_terminal)
        if found is None:
            return "" if item.repeat.startswith(("?", "*", "{0,", "{0}")) else None
        return f"(?:{found}){item.repeat}" if item.repeat else found

    def _rule(self, name: str, in_terminal: bool) -> str | None:
        if name not in self._rules:
            raise ValueError(f"`{name[:100]}` is not defined.")
        if self._open[name] == self._depth:
            self.cut = True
            return None
        self._open[name] += 1
        found = self._options(self._rules[name], in_terminal)
        self._open[name] -= 1
        return found


def _looped(name: str, options: _Options) -> _Options:
    """`a: x a | a z | y` is `a: x* y z*`."""
    itself = _Item(name=name)
    after = tuple(option[1:] for option in options if option[:1] == (itself,))
    before = tuple(option[:-1] for option in options if option[:1] != (itself,) and option[-1:] == (itself,))
    if not after and not before:
        return options
    middle = _Item(options=tuple(option for option in options if itself not in (*option[:1], *option[-1:])))
    # In `a: a "+" a | y`, the loop covers all that the second `a` could add.
    after = tuple((*option[:-1], *_loop(before), middle) if option[-1:] == (itself,) else option for option in after)
    return ((*_loop(before), middle, *_loop(after)),)


def _loop(options: _Options) -> tuple[_Item, ...]:
    return (_Item(options=options, repeat="*"),) if options else ()


def _repeat(text: str) -> str:
    counts = text.replace(" ", "").strip("~{}").replace("..", ",")
    return text if text in "?*+" else f"{{{'0' * counts.startswith(',')}{counts}}}"


def _terminal(kind: str, text: str) -> str:
    if kind == "range":
        first, _, last = text.partition('".."')
        ends = (_unquoted(first + '"'), _unquoted('"' + last))
        if set(map(len, ends)) != {1}:
            raise ValueError(f"a range is between two single characters, unlike {text[:60]}.")
        return rf"[\x{{{ord(ends[0]):x}}}-\x{{{ord(ends[1]):x}}}]"
    body, mark, flags = text.rpartition(text[0])
    regex = literal(_unquoted(body + mark)) if kind == "string" else _unanchored(body[1:])
    return f"(?{flags}:{regex})" if flags else regex


def _unquoted(text: str) -> str:
    as_json = re.sub(r"\\(.)", lambda match: {"x": r"\u00", "'": "'"}.get(match[1], match[0]), text)
    try:
        return str(json.loads(as_json, strict=False)).encode().decode()
    except ValueError:
        raise ValueError(f"the string {text[:60]} has a bad escape.") from None


def _unanchored(regex: str) -> str:
    regex = regex.removeprefix("^")
    escapes = len(regex[:-1]) - len(regex[:-1].rstrip("\\"))
    return regex[:-1] if regex.endswith("$") and escapes % 2 == 0 else regex
