"""The turns so far, and the next answer."""

import os
from typing import Any

from tokenport import Client, Image, InvalidRequestError, Message, Stream
from tokenport_cli.chat.screen import Answering
from tokenport_cli.screen import note

_MOST_IMAGE_BYTES = 64 * 2**20


def read_image(path: str) -> Image:
    """Raises ValueError."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_IMAGE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > _MOST_IMAGE_BYTES:
        raise ValueError(f"{path} is over {_MOST_IMAGE_BYTES >> 20} MiB, which is too large for an image.")
    return Image(data, name=os.path.basename(path).encode(errors="replace").decode())


class Conversation:
    def __init__(self, client: Client, system: str | None, options: dict[str, Any]) -> None:
        self._client = client
        self._opening = [Message(role="system", content=system)] if system else []
        self._options = options
        self._exchanges: list[tuple[Message, Message]] = []
        self.images: list[Image] = []  # for the next message

    def clear(self) -> None:
        self._exchanges.clear()
        self.images = []

    def answer(self, text: str) -> None:
        """Print the answer as it comes. What has come is remembered, even after KeyboardInterrupt or TokenportError."""
        question, answer, finish_reason = Message(role="user", content=[*self.images, text]), "", None
        self.images = []
        try:
            with self._begin(question) as stream, Answering() as screen:
                for piece in stream:
                    answer, finish_reason = answer + piece.text, piece.finish_reason
                    screen.show(piece.reasoning, piece.text)
        finally:
            if answer:
                self._exchanges.append((question, Message(role="assistant", content=answer)))
        if finish_reason == "length":
            at_limit = stream.usage and stream.usage.completion_tokens == self._options["max_tokens"]
            note("The answer was cut off by " + ("--max-tokens." if at_limit else "the end of the context."))

    def _begin(self, question: Message) -> Stream:
        """A full context loses its older half. Losing only what is over would leave no room for the answer."""
        kept = self._exchanges
        while True:
            messages = [*self._opening, *(turn for exchange in kept for turn in exchange), question]
            try:
                stream = self._client.chat_stream(messages, **self._options)
                break
            except InvalidRequestError as error:
                if error.reason != "CONTEXT_LENGTH_EXCEEDED" or not kept:
                    raise
                kept = kept[(len(kept) + 1) // 2 :]
        if lost := len(self._exchanges) - len(kept):
            note(f"The context is full, so the model no longer sees the oldest {2 * lost} messages.")
        self._exchanges = kept
        return stream
