"""Messages to the text that a chat template makes of them, and that text to tokens.

Templates are untrusted code, so all rendering is left to transformers' sandbox.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from jinja2 import TemplateSyntaxError

from tokenport_server.errors import StartupError
from tokenport_server.files.templates import Source
from tokenport_server.text.formats.description import Call, to_json
from tokenport_server.text.formats.history import Habits
from tokenport_server.text.request import IMAGE_MARK, Message
from tokenport_server.text.tokenizer import Tokenizer
from tokenport_server.text.tools.offer import Tool

_RULE, _QUESTION = Message("system", "Probe0"), Message("user", "Probe1")
_APPEND = re.compile(r"(\{%-?)\s*(?:set \w+ =|do) (\w+\.\w+)\.append\(([^%]+?)\)\s*(-?%\})")
_POP = re.compile(r"(\{%-?)\s*set (\w+) = (\w+\.\w+)\.pop\(0\)\s*(-?%\})")


class Renderer:
    def __init__(self, sources: Mapping[str, str], tokenizer: Tokenizer) -> None:
        """Of `sources`, "tool_use" renders a chat with tools and "default" any other."""
        self._pretrained = tokenizer.pretrained
        self._source = _without_mutation(sources["default"])
        self._tool_source = _without_mutation(sources.get("tool_use", sources["default"]))
        for name in sources.keys() & {"default", "tool_use"}:
            self._check_syntax(sources[name])
        self._no_tools: list[Any] | None
        # A template that was made for tools may loop over them without asking, and one for images over the content.
        nothing: tuple[list[Any] | None, ...] = (None, [])
        for in_parts, no_tools in product((False, True), nothing):
            self._in_parts, self._no_tools = in_parts, no_tools
            if any(_QUESTION.text in self.probe(turns, (), Habits()) for turns in ([_QUESTION], [_RULE, _QUESTION])):
                return
        raise StartupError("The chat template cannot render a plain user message. Give another with --chat-template.")

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], habits: Habits, /, **options: Any) -> str:
        """Raises whatever the template does."""
        return self._pretrained.apply_chat_template(
            [self._turn(message, habits) for message in messages],
            tools=[tool.definition for tool in tools] or self._no_tools,
            chat_template=self._tool_source if tools else self._source,
            tokenize=False,
            **options,
        )

    def probe(self, messages: Sequence[Message], tools: Sequence[Tool], habits: Habits, /, **options: Any) -> str:
        """The rendered text, or nothing if the template refuses."""
        try:
            return self.render(messages, tools, habits, **options)
        except Exception:
            return ""

    def _check_syntax(self, source: str) -> None:
        try:
            self._pretrained.apply_chat_template(
                [{"role": "user", "content": ""}], chat_template=source, tokenize=False
            )
        except TemplateSyntaxError as error:
            where = f" in {source.file}" if isinstance(source, Source) else ""
            raise StartupError(
                f"Line {error.lineno} of the chat template{where} is not valid: {error.message}"
            ) from error
        except Exception:  # it parses, and only refuses this chat
            return

    def _turn(self, message: Message, habits: Habits) -> dict[str, Any]:
        parts = [{"type": "text", "text": message.text}]
        if has_images := habits.image_parts and message.role == "user" and IMAGE_MARK.search(message.text):
            pieces = enumerate(IMAGE_MARK.split(message.text))
            parts = [{"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in pieces if text]
        if as_part := habits.thought_as_part and message.reasoning:
            parts.insert(0, {"type": "thinking", "thinking": message.reasoning})
        text = None if habits.no_empty_text and message.calls and not message.text else message.text
        return {  # transformers leaves out the keys whose value is None, and adds the thought's other usual names
            "role": message.role,
            "content": parts if self._in_parts or as_part or has_images else text,
            "name": message.name or None,
            "reasoning": message.reasoning or ("" if habits.empty_thought and message.role == "assistant" else None),
            "tool_calls": [_call(call, habits) for call in message.calls] or None,
            "tool_call_id": message.call_id or None,
        }


def _without_mutation(source: str) -> str:
    """The sandbox lets no list be changed, so a template that keeps a queue in a namespace makes new lists instead."""
    source = _APPEND.sub(r"\1 set \2 = \2 + [\3] \4", source)
    return _POP.sub(r"\1 set \2 = \3[0] %}{% set \3 = \3[1:] \4", source)


def _call(call: Call, habits: Habits) -> dict[str, Any]:
    arguments = to_json(call.arguments) if habits.arguments_as_text else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class Guard:
    """Keeps control tokens that a caller typed as text, with the marks that transformers has for that.

    transformers would mark all that it is given, our own markup too, and would skip the keys of objects.
    """

    def __init__(self, tokenizer: Tokenizer, controls: Iterable[str]) -> None:
        from transformers.utils.chat_template_utils import mark_control_tokens

        self._pretrained, self._mark = tokenizer.pretrained, mark_control_tokens
        self._controls = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._start, _, self._end = mark_control_tokens("-", re.compile("-"))
        self._escapes = [(escape(self._start)[1:-1], escape(self._end)[1:-1]) for escape in (repr, json.dumps)]

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.value(key): self.value(inner) for key, inner in value.items()}
        return list(map(self.value, value)) if isinstance(value, list) else self._mark(value, self._controls)

    def message(self, message: Message) -> Message:
        texts = {name: self.value(getattr(message, name)) for name in ("text", "name", "reasoning", "call_id")}
        calls = (Call(*self.value([call.id, call.name, call.arguments])) for call in message.calls)
        return replace(message, calls=tuple(calls), **texts)

    def tool(self, tool: Tool) -> Tool:
        return replace(tool, definition=self.value(tool.definition))

    @property
    def mark(self) -> str:
        """What comes before a control token that is only text."""
        return self._start

    def unescaped(self, text: str) -> str:
        for start, end in self._escapes:  # a template that prints a list or an object may have escaped the marks
            if start in text:
                escaped = f"{re.escape(start)}({self._controls.pattern}){re.escape(end)}"
                text = re.sub(escaped, lambda match: self._start + match[1] + self._end, text)
        return text

    def encode(self, text: str) -> list[int]:
        return self._pretrained(self.unescaped(text), add_special_tokens=False, sanitize_control_tokens=True)[
            "input_ids"
        ]
