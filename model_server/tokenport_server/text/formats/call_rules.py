"""The part of a grammar that holds calls to their format and their schemas."""

import json
import re

from tokenport_server.text.formats.description import NAME, Calls
from tokenport_server.text.formats.pair_rules import PairRules
from tokenport_server.text.json_rules import any_order_json
from tokenport_server.text.lark import ANY_TEXT, Lark, one_of, string
from tokenport_server.text.markers import SPACE, any_of, literal
from tokenport_server.text.schemas import WHITESPACE
from tokenport_server.text.tools.offer import Offer, Tool

_JSON_LEXEME = re.compile(r'"[^"]*"|\S')


def call_rules(lark: Lark, calls: Calls, offer: Offer, before_text: str | None) -> list[str]:
    """Each way for calls to make up the answer, or to end its free text. `before_text` is None if it has a form."""
    markers, names = lark.markers, any_of(tool.name for tool in offer.callable)
    arguments = {tool.name: lark.rule(_arguments(lark, calls, tool)) for tool in offer.callable}
    # All tools can share the namings that end at a token. Any other is one lexeme with the name, to end a free text.
    shared = [
        text for text in calls.namings if len(calls.namings) > 1 and NAME not in text and markers.tokens_in([text])
    ]
    any_naming = shared and lark.rule(one_of([lark.parts(markers.parts(text.rstrip())) for text in shared]))

    def named(lead: str, opening: list[str | int], lazy: bool = True) -> str:
        """One call, from its opening to the end of its arguments."""
        options: list[str] = []
        for name, rule in arguments.items():
            heads = ([*opening, *_head(lark, calls, name, text)] for text in calls.namings if text not in shared)
            options += (f"{lark.reach(lead, head) if lazy else lark.parts(head)} {rule}" for head in heads)
            options += [f"{lark.parts([lead, *opening, literal(name)])} {any_naming} {rule}"] if shared else []
        return lark.rule(one_of(options))

    if calls.name_last:
        naming = [SPACE, *markers.parts(calls.namings[0].lstrip())]
        call = lark.rule(one_of([f"{rule} {lark.parts([*naming, literal(name)])}" for name, rule in arguments.items()]))
    else:
        call = named("", [], lazy=False)
    rest = lark.parts([SPACE, *markers.parts(calls.ending.strip(), name=names), SPACE])
    if offer.parallel and calls.between is not None:
        rest = f"({lark.parts([SPACE, *markers.parts(calls.between.lstrip(), name=names)])} {call})* {rest}"
    rest = lark.rule(rest)

    options = []
    for text, marked in calls.entries(markers, after_text=False):
        if marked and offer.required:
            options.append(f"{lark.parts([SPACE, *markers.parts(text.lstrip())])} {call} {rest}")
        elif marked:
            trigger, remainder = _trigger(lark, text)
            options.append(f"{starting(lark, trigger)} {remainder} {call} {rest}")
        elif before_text is None and not offer.required and _is_json(calls, text):
            options += (_as_json(lark, calls, text, tool) for tool in offer.callable)
        else:
            options.append(f"{named(SPACE, markers.parts(text.lstrip()))} {rest}")
    for text, marked in [] if before_text is None or offer.required else calls.entries(markers, after_text=True):
        if marked:
            trigger, remainder = _trigger(lark, text)
            reached = f"{lark.reach(ANY_TEXT, markers.parts(trigger.strip()))} {remainder} {call}"
        else:
            reached = named(ANY_TEXT, markers.parts(text.lstrip()))
        options.append(f"{before_text} {reached} {rest}")
    return options


def starting(lark: Lark, markup: str) -> str:
    """Markup in a place where an answer could begin too.

    Whitespace before a token could commit the model to that token, so it is allowed only where the template has it.
    """
    parts = lark.markers.parts(markup.strip())
    return lark.reach("" if isinstance(parts[0], int) and not markup[:1].isspace() else SPACE, parts)


def _head(lark: Lark, calls: Calls, tool: str, naming: str) -> list[str | int]:
    name = literal(tool)
    return [
        name,
        *(lark.markers.parts(naming.rstrip(), name=name) or [r"[ \t\r\n]" * bool(naming and not calls.pairs)]),
    ]


def _arguments(lark: Lark, calls: Calls, tool: Tool) -> str:
    if calls.pairs:
        return PairRules(lark, calls.pairs, tool).arguments()
    return f"{lark.parts([WHITESPACE + '?'])} {any_order_json(lark, tool.schema, tool.source)}"


def _trigger(lark: Lark, opening: str) -> tuple[str, str]:
    """The markup that commits a model to a call, and a rule for the rest of the opening.

    A JSON call is begun at its first quote, so that a model that would put the arguments first writes the name there.
    Whitespace at the end is a lexeme of its own, since the trigger's lexeme ends at its first match.
    """
    match = re.search(r'\{\s*"', opening)
    if match and lark.markers.is_marked(opening[: match.end()]):
        return opening[: match.end()], lark.parts(lark.markers.parts(opening[match.end() :]))
    return opening, lark.parts([SPACE]) if opening[-1:].isspace() else ""


def _is_json(calls: Calls, opening: str) -> bool:
    try:
        json.loads(f"{opening}{NAME}{calls.namings[0]}{{}}{calls.ending}")
    except ValueError:
        return False
    return calls.pairs is None


def _as_json(lark: Lark, calls: Calls, opening: str, tool: Tool) -> str:
    """A call that is a JSON value, beside a JSON answer. The lexer never backs up, so both need the same lexemes."""
    around = (opening + tool.name + calls.namings[0], calls.ending)
    before, after = (" ".join(map(string, _JSON_LEXEME.findall(text))) for text in around)
    return any_order_json(lark, tool.schema, tool.source, before=before, after=after)
