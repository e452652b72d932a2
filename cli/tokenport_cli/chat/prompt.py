"""The chat as a person has it, at a terminal."""

import os
import shlex
import signal
from contextlib import suppress
from typing import Self

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from tokenport import TokenportError
from tokenport_cli.chat.conversation import Conversation, read_image
from tokenport_cli.screen import harmless, note


def take_turns(conversation: Conversation, model: str) -> None:
    """Until Ctrl-D. Typed lines are remembered for this run only, so that nothing private reaches a disk."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        [("bold", "> ")], key_bindings=keys, output=create_output(always_prefer_tty=True)
    )
    note(f"{model}. Ctrl-C stops an answer, Ctrl-D leaves, and /clear starts again.")
    with _CtrlC() as ctrl_c:
        while True:
            click.echo(err=True)
            try:
                text = session.prompt(handle_sigint=False)  # at the prompt, Ctrl-C is a key and no signal
            except KeyboardInterrupt:
                note("Ctrl-D leaves.")
                continue
            except EOFError:
                return
            if text.strip() == "/clear":
                conversation.clear()
                note("The conversation is forgotten.")
            elif text.split()[:1] == ["/image"]:
                _attach(conversation, text.strip().removeprefix("/image").strip())
            elif text.strip():
                _answer(conversation, text, ctrl_c)


def _attach(conversation: Conversation, path: str) -> None:
    with suppress(ValueError):  # a terminal quotes a file that is dropped on it
        (path,) = [path] if os.path.exists(path) else shlex.split(path)
    try:
        if not path:
            raise ValueError("Name a file, as in /image photo.jpg.")
        conversation.images.append(read_image(os.path.expanduser(path)))
        note("It goes with your next message.")
    except ValueError as error:
        click.secho(harmless(f"Error: {error}"), fg="red", err=True)


class _CtrlC:
    """Interrupts only while armed, and once. A second press would land in the tidying up, and end the chat."""

    armed = False

    def __enter__(self) -> Self:
        self._before = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, self._before)

    def _handle(self, *_: object) -> None:
        if self.armed:
            self.armed = False
            raise KeyboardInterrupt


def _answer(conversation: Conversation, text: str, ctrl_c: _CtrlC) -> None:
    try:
        try:
            ctrl_c.armed = True
            conversation.answer(text)
        finally:
            ctrl_c.armed = False
    except KeyboardInterrupt:
        note("Stopped.")
    except TokenportError as error:
        click.secho(harmless(f"Error: {error}"), fg="red", err=True)
