"""The tool formats, and which of them a model speaks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tokenport_server.errors import StartupError
from tokenport_server.text.request import Message
from tokenport_server.text.tools.format import Call, ToolFormat
from tokenport_server.text.tools.general import as_plain_turns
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

Render = Callable[[Sequence[Message], Sequence[Tool]], str]  # empty where the template refuses

_PROBE = Call("a1b2c3d4e", "find_pier", {"harbour": "Kotka"})
_PROBE_SCHEMA = '{"type": "object", "properties": {"harbour": {"type": "string", "description": "Its name."}}}'


@dataclass(frozen=True, slots=True)
class ToolStyle:
    """How one model is told of tools, and how it calls them."""

    name: str
    form: ToolFormat
    native: bool  # the template renders tools; if not, we do, and markers are plain text

    def for_template(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], Sequence[Tool]]:
        """The messages and tools to render."""
        if not self.native:
            return as_plain_turns(messages, tools, self.form), ()
        names = {call.id: call.name for message in messages for call in message.calls}
        fitted = [self._fitted(message, names) for message in messages]
        return fitted if self.form.between else _one_call_a_turn(fitted), tools

    def _fitted(self, message: Message, names: dict[str, str]) -> Message:
        if message.role == "tool":
            name = message.name or names.get(message.call_id, "")
            return replace(message, name=name, call_id=self.form.template_id(message.call_id))
        return replace(message, calls=tuple(replace(call, id=self.form.template_id(call.id)) for call in message.calls))


def detect_style(render: Render, chosen: str | None = None) -> ToolStyle:
    """Renders a call, and sees which format the template wrote it in. `chosen` overrides that."""
    if chosen not in (None, GENERAL, *FORMATS):
        raise StartupError(f"--tool-format takes {', '.join(FORMATS)} or {GENERAL}, not {chosen!r}.")
    offer = read_offer([ToolText(_PROBE.name, "Looks up a mooring.", _PROBE_SCHEMA)])
    assert offer is not None
    result = Message("tool", "North", _PROBE.name, call_id=_PROBE.id)
    messages = [Message("user", "Hi"), Message("assistant", "", calls=(_PROBE,)), result]
    text = "".join(render(messages, offer.shown).split())
    written = (name for name, form in FORMATS.items() if "".join(form.write([_PROBE]).split()) in text)
    shows_tools = "mooring" in text
    name = chosen or (next(written, GENERAL) if shows_tools else GENERAL)
    return ToolStyle(name, FORMATS.get(name, HERMES), native=shows_tools and name != GENERAL)


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Another model may have made several calls at once. Each becomes a turn, followed by its result."""
    out = []
    waiting = messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(message.calls) < 2:
            out.append(message)
            continue
        results: dict[str, list[Message]] = {}
        while waiting and waiting[-1].role == "tool":
            results.setdefault(waiting[-1].call_id, []).append(waiting.pop())
        for call in message.calls:
            out += [replace(message, calls=(call,)), *results.pop(call.id, ())]
        out += (result for unmatched in results.values() for result in unmatched)
    return out
