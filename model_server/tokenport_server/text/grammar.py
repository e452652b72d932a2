"""The grammar that one answer is held to: a thought, then tool calls or text of the form asked for."""

from dataclasses import dataclass
from typing import Literal

from tokenport_server.errors import RequestError
from tokenport_server.text import schemas
from tokenport_server.text.lark import Grammar, Lark, string, terminal
from tokenport_server.text.markers import Markers
from tokenport_server.text.reasoning import SPACE, ThoughtTags
from tokenport_server.text.recursion import endless_rule
from tokenport_server.text.tools.format import ToolFormat
from tokenport_server.text.tools.grammar import answer_with_tools
from tokenport_server.text.tools.offer import Offer


@dataclass(frozen=True, slots=True)
class OutputFormat:
    kind: Literal["json_schema", "regex", "choices", "grammar"]
    values: tuple[str, ...]  # one, unless they are choices
    strict: bool = False


def build_grammar(
    markers: Markers,
    form: OutputFormat | None,
    tools: tuple[ToolFormat, Offer] | None = None,
    thought: ThoughtTags | None = None,
) -> Grammar | None:
    """None leaves the answer free. Only a trial tells whether llguidance takes the result."""
    if form is None and tools is None:
        return None
    lark = Lark(markers)
    answer = _formed(lark, form) if form else None
    if tools:
        answer = answer_with_tools(lark, *tools, answer)
    assert answer is not None
    if thought is None:
        return lark.finish(answer)
    thinking = f"{lark.text_until((thought.close,))} {lark.pattern((SPACE,))}"
    if not thought.opened:
        opening = markers.split((thought.open,))[0]
        tag = lark.pattern((thought.open,)) if isinstance(opening, int) else lark.shortest(terminal(SPACE + opening))
        thinking = f"({tag} {thinking})?"
    return lark.finish(f"{thinking} {answer}")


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
