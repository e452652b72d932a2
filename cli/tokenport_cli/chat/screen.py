"""What the chat prints. Only an answer's text goes to stdout, and the rest only to a person or a log."""

import sys
from typing import Self

import click

from tokenport_cli.screen import harmless, is_watched


class Answering:
    """One answer's pieces. However it ends, it ends its line."""

    def __init__(self) -> None:
        self._in_thought = self._in_line = False

    def show(self, reasoning: str, text: str) -> None:
        if reasoning and is_watched():
            click.secho(harmless(reasoning), dim=True, nl=False, err=True)
            self._in_thought = True
        if text:
            self._end_thought()
            shown = harmless(text) if sys.stdout.isatty() else text
            # A file or a pipe gets the text exactly, in UTF-8 whatever the locale.
            click.echo(shown.encode(sys.stdout.encoding if sys.stdout.isatty() else "utf-8", "replace"), nl=False)
            self._in_line = not text.endswith("\n")

    def _end_thought(self) -> None:
        if self._in_thought:
            click.echo("\n", err=True)
        self._in_thought = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_thought()
        if self._in_line:
            click.echo()
