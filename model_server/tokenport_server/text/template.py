"""A chat to the tokens of its prompt."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from jinja2 import TemplateSyntaxError

from tokenport_server.errors import RequestError, StartupError
from tokenport_server.text.request import Chat, Message
from tokenport_server.text.tokenizer import Tokenizer

# For a model that has no template.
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

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        if _QUESTION.text not in self._probe(_QUESTION) + self._probe(_RULE, _QUESTION):
            raise StartupError(
                "The chat template cannot render a plain user message. Give another with --chat-template."
            )
        # Some templates refuse a system message by raising. Others drop it, or all but one, without a word.
        self._shows_first_system = _RULE.text in self._probe(_RULE, _QUESTION)
        self._shows_later_system = self._probe(_RULE, _QUESTION, _ANSWER, _RULE, _FOLLOW_UP).count(_RULE.text) > 1
        self.end_tokens, self.end_strings = self._end_of_turn()

    def encode(self, chat: Chat) -> list[int]:
        """Control tokens that the template writes count as such; those in the messages stay text."""
        for messages in self._arrangements(chat.messages):
            try:
                ids = self._apply(
                    messages,
                    add_generation_prompt=not chat.continue_final_message,
                    continue_final_message=chat.continue_final_message,
                    sanitize_control_tokens=True,
                    return_dict=False,
                )
            except Exception as error:  # a template can raise anything
                refusal = str(error).partition("\n")[0]
            else:
                return self._tokenizer.with_bos(ids)
        raise RequestError(f"The model's chat template refuses these messages: {refusal}", "chat.messages")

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

    def _probe(self, *messages: Message) -> str:
        """The rendered text, or nothing if the template refuses."""
        try:
            return self._apply(messages, tokenize=False)
        except TemplateSyntaxError as error:
            raise StartupError(f"Line {error.lineno} of the chat template is not valid: {error.message}") from error
        except Exception:
            return ""

    def _apply(self, messages: Sequence[Message], **options: bool) -> Any:
        turns = [
            # transformers leaves out the keys whose value is None.
            {"role": m.role, "content": m.text, "name": m.name or None, "reasoning_content": m.reasoning or None}
            for m in messages
        ]
        return self._tokenizer.pretrained.apply_chat_template(turns, chat_template=self.source, **options)


def _without_system(messages: Sequence[Message]) -> list[Message]:
    return [replace(message, role="user") if message.role == "system" else message for message in messages]


def _merged(messages: Sequence[Message]) -> list[Message]:
    runs = (list(run) for _, run in groupby(messages, key=lambda message: message.role))
    return [replace(run[-1], text="\n\n".join(message.text for message in run)) for run in runs]
