"""A chat to the tokens of its prompt."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Any

from jinja2 import TemplateSyntaxError

from tokenport_server.errors import RequestError, StartupError
from tokenport_server.text.markers import Markers
from tokenport_server.text.reasoning import ThoughtTags
from tokenport_server.text.request import Chat, Message
from tokenport_server.text.tokenizer import Tokenizer
from tokenport_server.text.tools.general import RESULT_TAGS, as_plain_turns
from tokenport_server.text.tools.offer import Tool
from tokenport_server.text.tools.table import detect_style

# For a model that has no template. What it renders begins as any text does, with BOS if the tokenizer adds one.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

# Turns whose texts are easy to find in what a template makes of them.
_RULE = Message("system", "Probe0")
_QUESTION = Message("user", "Probe1")
_ANSWER = Message("assistant", "Probe2")
_FOLLOW_UP = Message("user", "Probe3")


class ChatTemplate:
    """Templates are untrusted code, so all rendering is left to transformers' sandbox."""

    def __init__(self, sources: str | Mapping[str, str], tokenizer: Tokenizer, tool_format: str | None = None) -> None:
        """Of templates by name, as some models have, "tool_use" renders a chat with tools and "default" any other."""
        self.sources = {"default": sources} if isinstance(sources, str) else dict(sources)
        if "default" not in self.sources:
            raise StartupError(
                f"The chat templates are named {', '.join(self.sources)}, and none is the default. "
                "Choose one with --chat-template."
            )
        source = self.source = self.sources["default"]
        self._tool_source = self.sources.get("tool_use", source)
        self._tokenizer = tokenizer
        self._no_tools: list[Any] | None
        # A template that was made for tools may loop over them without asking, and one for images over the content.
        for in_parts, no_tools in product((False, True), (None, [])):
            self._in_parts, self._no_tools = in_parts, no_tools
            if _QUESTION.text in self._probe(_QUESTION) + self._probe(_RULE, _QUESTION):
                break
        else:
            raise StartupError(
                "The chat template cannot render a plain user message. Give another with --chat-template."
            )
        # Some templates refuse a system message by raising. Others drop it, or all but one, without a word.
        self._shows_first_system = _RULE.text in self._probe(_RULE, _QUESTION)
        self._shows_later_system = self._probe(_RULE, _QUESTION, _ANSWER, _RULE, _FOLLOW_UP).count(_RULE.text) > 1
        self.end_tokens, self.end_strings = self._end_of_turn()

        self.tools = detect_style(lambda messages, tools: self._probe(*messages, tools=tools), tool_format)
        # Markup that we write is inside the messages, and so it is text even where the tokenizer has tokens for it.
        ours = set() if self.tools.native else {*self.tools.form.markers, *RESULT_TAGS}
        tokens = Markers.of(tokenizer).tokens
        if ours & tokens.keys():
            added = tokenizer.markers.values()
            tokenizer.pretrained.chat_control_tokens = [text for text in added if text in ours or text in source]
        self.markers = Markers({text: token for text, token in tokens.items() if text not in ours})
        self.thought = ThoughtTags.detect(source, self.markers)
        options = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        self._reserved = {*options, "self", "messages", "conversations"}

    def encode(self, chat: Chat) -> list[int]:
        """Control tokens that the template writes count as such; those in the messages stay text."""
        if taken := self._reserved & chat.variables.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(taken)!r}.", "chat.chat_template_kwargs")
        for messages, tools in self._attempts(chat):
            try:
                ids = self._apply(
                    messages,
                    tools,
                    add_generation_prompt=not chat.continue_final_message,
                    continue_final_message=chat.continue_final_message,
                    sanitize_control_tokens=True,
                    return_dict=False,
                    **{name: self._keys_as_text(value) for name, value in chat.variables.items()},
                )
            except Exception as error:  # a template can raise anything
                refusal = str(error).partition("\n")[0]
            else:
                return self._tokenizer.with_bos(ids) if self.source == PLAIN_TEMPLATE else ids
        raise RequestError(f"The model's chat template refuses these messages: {refusal}", "chat.messages")

    def _attempts(self, chat: Chat) -> Iterator[tuple[Sequence[Message], Sequence[Tool]]]:
        """Templates that know tools still fail on some orders of turns, and on some schemas. We then write those."""
        shown, form = chat.offer.shown if chat.offer else (), self.tools.form
        options = [self.tools.for_template(chat.messages, shown)]
        if self.tools.native and (shown or any(message.calls or message.role == "tool" for message in chat.messages)):
            given = options[0][0]
            options += (as_plain_turns(given, (), form), shown), (as_plain_turns(given, shown, form), ())
        return ((messages, tools) for given, tools in options for messages in self._arrangements(given))

    def _arrangements(self, messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
        """The messages as given, and then in forms that stricter templates accept."""
        leading = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
        if self._shows_first_system or not leading:
            if self._shows_later_system or all(message.role != "system" for message in messages[1:]):
                yield messages
            yield _merged([*messages[:leading], *_without_system(messages[leading:])])
        opening = [Message("user", "")] if messages[0].role == "assistant" else []
        yield _merged([*opening, *_without_system(messages)])

    def _end_of_turn(self) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """What follows an answer: a token, or else a line of plain text such as the next speaker's name."""
        for turns in ((_QUESTION, _ANSWER), (_QUESTION, _ANSWER, _FOLLOW_UP)):
            closing = self._probe(*turns).partition(_ANSWER.text)[2].partition(_FOLLOW_UP.text)[0]
            if line := re.match(r"\s*\S.*", closing):
                markers = self._tokenizer.markers
                tokens = [token for token, text in markers.items() if closing.lstrip().startswith(text)]
                if tokens:
                    return (max(tokens, key=lambda token: len(markers[token])),), ()
                return (), (line[0].rstrip(),)
        return (), ()

    def _probe(self, *messages: Message, tools: Sequence[Tool] = ()) -> str:
        """The rendered text, or nothing if the template refuses."""
        try:
            return self._apply(messages, tools, tokenize=False)
        except TemplateSyntaxError as error:
            raise StartupError(f"Line {error.lineno} of the chat template is not valid: {error.message}") from error
        except Exception:
            return ""

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool], /, **options: Any) -> Any:
        return self._tokenizer.pretrained.apply_chat_template(
            [self._turn(message) for message in messages],
            tools=[self._keys_as_text(tool.definition) for tool in tools] or self._no_tools,
            chat_template=self._tool_source if tools else self.source,
            **options,
        )

    def _turn(self, message: Message) -> dict[str, Any]:
        functions = [{"name": call.name, "arguments": self._keys_as_text(call.arguments)} for call in message.calls]
        calls = [{"id": c.id, "type": "function", "function": f} for c, f in zip(message.calls, functions, strict=True)]
        return {  # transformers leaves out the keys whose value is None
            "role": message.role,
            "content": [{"type": "text", "text": message.text}] if self._in_parts else message.text,
            "name": message.name or None,
            "reasoning_content": message.reasoning or None,
            "tool_calls": calls or None,
            "tool_call_id": message.call_id or None,
        }

    def _keys_as_text(self, value: Any) -> Any:
        """transformers keeps control tokens out of values only."""
        if isinstance(value, dict):
            return {self._tokenizer.as_text(key): self._keys_as_text(inner) for key, inner in value.items()}
        return list(map(self._keys_as_text, value)) if isinstance(value, list) else value


def _without_system(messages: Sequence[Message]) -> list[Message]:
    return [replace(message, role="user") if message.role == "system" else message for message in messages]


def _merged(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        calls = tuple(call for message in run for call in message.calls)
        text = "\n\n".join(message.text for message in run if message.text or not message.calls)
        merged += run if role == "tool" else [replace(run[-1], text=text, calls=calls)]
    return merged
