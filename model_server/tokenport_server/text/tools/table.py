"""The tool formats, and which of them a model speaks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenport_server.text.tools.format import Call, ToolFormat
from tokenport_server.text.tools.general import Turn, as_plain_turns
from tokenport_server.text.tools.hermes import HERMES
from tokenport_server.text.tools.llama3 import LLAMA3
from tokenport_server.text.tools.mistral import MISTRAL, MISTRAL_ARGS, MISTRAL_IDS
from tokenport_server.text.tools.offer import Tool, ToolText, read_offer
from tokenport_server.text.tools.qwen3_coder import QWEN3_CODER

FORMATS = {
    "hermes": HERMES,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "mistral-args": MISTRAL_ARGS,
    "mistral-ids": MISTRAL_IDS,
    "qwen3-coder": QWEN3_CODER,
}
GENERAL = "general"

Definitions = list[dict[str, Any]] | None
Render = Callable[[list[Turn], Definitions], str]  # empty where the template refuses

_PROBE = Call("a1b2c3d4e", "find_pier", {"harbour": "Kotka"})
_PROBE_SCHEMA = '{"type": "object", "properties": {"harbour": {"type": "string", "description": "Its name."}}}'


@dataclass(frozen=True, slots=True)
class ToolStyle:
    """How one model is told of tools, and how it calls them."""

    name: str
    form: ToolFormat
    native: bool  # the template renders tools; if not, we do, and markers are plain text

    def for_template(self, turns: Sequence[Turn], tools: Sequence[Tool]) -> tuple[list[Turn], Definitions]:
        """The messages and tools to render."""
        if not self.native:
            return as_plain_turns(turns, tools, self.form), None
        turns = [_with_ids(turn, self.form) for turn in turns]
        return turns if self.form.between else _one_call_a_turn(turns), [tool.definition for tool in tools] or None


def call_turn(content: str, calls: Sequence[Call]) -> Turn:
    """An assistant's calls as templates want them, with the arguments as objects."""
    made = [{"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    return {"role": "assistant", "content": content, "tool_calls": made}


def detect_style(render: Render, chosen: str | None = None) -> ToolStyle:
    """Renders a call, and sees which format the template wrote it in. `chosen` overrides that."""
    offer = read_offer([ToolText(_PROBE.name, "Looks up a mooring.", _PROBE_SCHEMA)])
    assert offer is not None
    result = {"role": "tool", "content": "North", "tool_call_id": _PROBE.id, "name": _PROBE.name}
    turns = [{"role": "user", "content": "Hi"}, call_turn("", [_PROBE]), result]
    text = "".join(render(turns, [offer.shown[0].definition]).split())
    written = (name for name, form in FORMATS.items() if "".join(form.write([_PROBE]).split()) in text)
    shows_tools = "mooring" in text
    name = chosen or (next(written, GENERAL) if shows_tools else GENERAL)
    return ToolStyle(name, FORMATS.get(name, HERMES), native=shows_tools and name != GENERAL)


def _with_ids(turn: Turn, form: ToolFormat) -> Turn:
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": form.template_id(call["id"])} for call in turn["tool_calls"]]}
    return turn | {"tool_call_id": form.template_id(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Another model may have made several calls at once. Each becomes a turn, followed by its result."""
    out = []
    waiting = turns[::-1]
    while waiting:
        turn = waiting.pop()
        if len(turn.get("tool_calls", ())) < 2:
            out.append(turn)
            continue
        results: dict[str, list[Turn]] = {}
        while waiting and waiting[-1]["role"] == "tool":
            results.setdefault(waiting[-1]["tool_call_id"], []).append(waiting.pop())
        for call in turn["tool_calls"]:
            out += [turn | {"tool_calls": [call]}, *results.pop(call["id"], ())]
        out += (result for unmatched in results.values() for result in unmatched)
    return out
