"""The grammar that one answer is held to: a thought, then tool calls or text of the form asked for."""

from dataclasses import dataclass
from typing import Literal

from tokenport_server.errors import RequestError
from tokenport_server.text import schemas
from tokenport_server.text.formats.call_rules import call_rules, starting
from tokenport_server.text.formats.description import NO_WRAPPING, Calls, Thought, Wrapping
from tokenport_server.text.lark import ANY_TEXT, Grammar, Lark, one_of, string, terminal, without
from tokenport_server.text.markers import SPACE, Markers, literal
from tokenport_server.text.recursion import endless_rule
from tokenport_server.text.tools.offer import Offer


@dataclass(frozen=True, slots=True)
class OutputFormat:
    kind: Literal["json_schema", "regex", "choices", "grammar"]
    values: tuple[str, ...]  # one, unless they are choices
    strict: bool = False


def build_grammar(
    markers: Markers,
    form: OutputFormat | None,
    tools: tuple[Calls, Offer] | None = None,
    thought: Thought | None = None,
    wrapping: Wrapping = NO_WRAPPING,
) -> Grammar | None:
    """None leaves the answer free. Only a trial tells whether llguidance takes the result."""
    if form is None and tools is None:
        return None
    lark = Lark(markers)
    opens = [f"{starting(lark, text)} {lark.parts([SPACE])}" for text in wrapping.opens]
    opened = f"{one_of(opens)}?" if opens else ""
    close = markers.parts(wrapping.close.strip())
    options = []
    if form:
        closed = f"({lark.parts([SPACE, *close, SPACE])})?" if close else ""
        text = f"{_formed(lark, form)} {closed}"
    else:
        text = _free_text(lark, close, tools[0] if tools and not tools[1].callable else None)
    if not (tools and tools[1].required):
        options.append(f"{opened} {text}")
    if tools and tools[1].callable:
        options += call_rules(lark, *tools, None if form else opened)
    return lark.finish(f"{_thinking(lark, thought) if thought else ''} {one_of(options)}")


def _thinking(lark: Lark, thought: Thought) -> str:
    rest, space = lark.reach(ANY_TEXT, lark.markers.parts(thought.close.strip())), lark.parts([SPACE])
    if thought.opened:
        return f"{rest} {space}"
    skipped = "" if thought.ends_message else f"| {starting(lark, thought.close.strip())}"
    return f"(({starting(lark, thought.open)} {rest} {skipped}) {space})?"


def _free_text(lark: Lark, close: list[str | int], forbidden: Calls | None) -> str:
    """With `forbidden`, no call may even seem to begin."""
    markers = lark.markers
    openings = [text.strip() for text in (forbidden.openings if forbidden else ()) if markers.is_marked(text)]
    firsts = ((markers.atoms(text)[0], text) for text in openings)
    tags = "|".join(literal(first if markers.is_marker(first) else text) for first, text in firsts)
    text = lark.lexeme(without(f"(?:{tags})") if tags else terminal(ANY_TEXT))
    return (
        one_of([text, lark.parts([ANY_TEXT, *close, SPACE])]) if any(isinstance(part, int) for part in close) else text
    )


def _formed(lark: Lark, form: OutputFormat) -> str:
    field = f"output_format.{form.kind}"
    if form.kind == "choices":
        if not form.values:
            raise RequestError("Give at least one choice.", field)
        return lark.foreign(f"start: CHOICE\nCHOICE: {' | '.join(map(string, form.values))}", field)
    (text,) = form.values
    if form.kind == "json_schema":
        source = schemas.Source(field, form.strict)
        return lark.json(schemas.enforceable(schemas.read_object(text, field), source), source)
    if form.kind == "regex":
        return lark.foreign(f"start: {terminal(text or '()')}", field)
    text = text.removeprefix("\ufeff")
    if rule := endless_rule(text):
        raise RequestError(f"The rule `{rule[:100]}` is endlessly recursive: no finite text satisfies it.", field)
    return lark.foreign(text, field)
