"""The part of a grammar that holds calls to their format and their schemas."""

from tokenport_server.text.json_rules import any_order_json
from tokenport_server.text.lark import ANY_TEXT, Lark, one_of, string, terminal, without
from tokenport_server.text.markers import literal
from tokenport_server.text.reasoning import SPACE
from tokenport_server.text.tools.format import ToolFormat, to_json
from tokenport_server.text.tools.offer import Offer, Tool


def answer_with_tools(lark: Lark, form: ToolFormat, offer: Offer, formed: str | None) -> str:
    """Calls, or else `formed` if the answer has a form, or else free text. Calls end the answer."""
    if not offer.callable:
        return formed or lark.lexeme(without(literal(form.opening[0])))
    rests = {tool.name: f"{form.arguments(lark, tool)} {lark.pattern(form.closing)}" for tool in offer.callable}
    call = lark.rule(one_of([f"{lark.pattern((literal(name), *form.naming))} {rest}" for name, rest in rests.items()]))
    more = f"({lark.pattern(form.between)} {call})*" if offer.parallel and form.between else ""
    calls = f"{call} {more} {lark.pattern(form.ending)}"

    if offer.required:
        options = [f"{lark.pattern((SPACE, *form.opening))} {calls}"]
    elif formed:
        options = [formed, f"{lark.pattern(form.opening)} {calls}"]
    else:
        options = [lark.lexeme(terminal(ANY_TEXT)), f"{lark.text_until(form.opening)} {calls}"]
    if form.bare_key and formed and not offer.required:
        options += (_as_json(lark, tool, form.bare_key) for tool in offer.callable)
    elif form.bare_key:
        for name, rest in rests.items():
            head = lark.markers.regex((*form.opening[1:], literal(name), *form.naming))
            options.append(f"{lark.shortest(terminal(head))} {rest}")
    return one_of(options)


def _as_json(lark: Lark, tool: Tool, key: str) -> str:
    """A bare call beside a JSON answer. The lexer never backs up, so both must be cut into the same lexemes."""
    head = " ".join(
        string(to_json(text)) + f" {string(mark)}" for text, mark in (("name", ":"), (tool.name, ","), (key, ":"))
    )
    return any_order_json(lark, tool.schema, tool.source, before=f'"{{" {head}', after='"}"')
