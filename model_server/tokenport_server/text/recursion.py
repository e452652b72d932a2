"""Finds recursion with no way out. llguidance compiles it, and the answer could then never end."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable

Production = tuple[Hashable, Iterable[Hashable]]  # the head can end if every symbol of the body can

_LARK_TOKEN = re.compile(
    r"""(?://|\#|->)[^\n]*
    | "(?:\\.|[^"\\\n])*" | /(?:\\.|[^/\\\n])+/[a-z]* | <[^<>\s]+>
    | ^[ \t]*[?!]?(?P<rule>[\w-]+)(?:::_)?[ \t]*(?:\[[^\n]{0,200}?\])?[ \t]*:(?!:)
    | (?P<directive>^[ \t]*%)
    | (?P<optional>[?*] | ~[ ]*0\b | \{[ ]*0?[ ]*[,}])
    | (?P<bracket>[()\[\]|])
    | (?P<name>[\w-]+)""",
    re.VERBOSE | re.MULTILINE,
)


def endless(productions: Iterable[Production]) -> set[Hashable]:
    """The heads that cannot end, in linear time. A symbol that heads no production ends by itself."""
    rules = [(head, set(body)) for head, body in productions]
    remaining = {head for head, _ in rules}
    users = defaultdict(list)
    for head, body in rules:
        body &= remaining
        for symbol in body:
            users[symbol].append((head, body))
    ending = [head for head, body in rules if not body]
    while ending:
        symbol = ending.pop()
        remaining.discard(symbol)
        for head, body in users.pop(symbol, ()):
            body.discard(symbol)
            if not body:
                ending.append(head)
    return remaining


def endless_rule(lark: str) -> str | None:
    """The name of a rule that cannot end. What is not well-formed is left for llguidance to refuse."""
    productions: list[tuple[Hashable, list[Hashable]]] = []
    groups: list[tuple[Hashable, list[Hashable]]] = []  # the current alternative of the rule and of each open group

    def begin(head: Hashable) -> None:
        groups.append((head, []))
        productions.append(groups[-1])

    for token in _LARK_TOKEN.finditer(lark):
        if token["rule"] or token["directive"]:
            groups.clear()
            begin(token["rule"] or token.start())
        elif not groups:
            continue
        elif token["optional"]:
            groups[-1][1][-1:] = [None]
        elif token[0] == "|":
            begin(groups.pop()[0])
        elif token[0] in "([":
            groups[-1][1].append(token.start() if token[0] == "(" else None)
            begin(token.start())
        elif token[0] in ")]":
            groups[max(1, len(groups) - 1) :] = []
        else:
            groups[-1][1].append(token["name"])
    return min((head for head in endless(productions) if isinstance(head, str)), default=None)
