"""What one request's answer may be made of. The grammar and the parser both follow from it, so they agree."""

from dataclasses import dataclass

from tokenport_server.engine.messages import CONTROL, ThoughtBudget
from tokenport_server.text.formats.description import NO_WRAPPING, Calls, Thought, Wrapping
from tokenport_server.text.grammar import OutputFormat, build_grammar
from tokenport_server.text.lark import Grammar
from tokenport_server.text.markers import Markers
from tokenport_server.text.tokenizer import Tokenizer
from tokenport_server.text.tools.offer import Offer


@dataclass(frozen=True, slots=True)
class Shape:
    markers: Markers
    form: OutputFormat | None = None
    tools: tuple[Calls, Offer] | None = None
    thought: Thought | None = None
    wrapping: Wrapping = NO_WRAPPING

    def grammar(self) -> Grammar | None:
        return build_grammar(self.markers, self.form, self.tools, self.thought, self.wrapping)

    @property
    def bare_schema(self) -> str:
        """The schema, if the whole answer is one value of it."""
        form = None if self.tools or self.thought or self.wrapping.opens else self.form
        return form.values[0].removeprefix("\ufeff") if form and form.kind == "json_schema" else ""

    def budget(self, tokens: int | None, tokenizer: Tokenizer) -> ThoughtBudget | None:
        if tokens is None or self.thought is None:
            return None
        thought, markers = self.thought, self.markers
        opening, close = (markers.runs(text.strip()) for text in (thought.open, thought.close))
        # Where no call can follow, the answer is opened too, or a model with channels could begin another thought.
        answer = self.wrapping.opens[:1] if thought.ends_message and not self.tools else ()
        closing: list[int] = []
        for run in markers.runs("".join([thought.close.strip(), *answer])):
            closing += [markers.tokens[run]] if run in markers.tokens else tokenizer.encode_text(run, continuing=True)
        start, end = ([CONTROL * (run in markers.tokens) + run.encode() for run in runs] for runs in (opening, close))
        return ThoughtBudget(
            tokens=tokens,
            open=b"" if thought.opened else b"".join(start),
            close=end[0] if close[0] in markers.tokens else b"".join(end),
            closing_tokens=closing,
        )
