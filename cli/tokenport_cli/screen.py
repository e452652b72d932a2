"""Printing to a terminal that must not act on what a user, a model or a server wrote."""

import re
import sys

import click

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Spell out what a terminal would act on. Each character stands alone, so no sequence survives being split."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))


def is_watched() -> bool:
    """Whether notes reach a terminal."""
    return sys.stderr is not None and sys.stderr.isatty()


def note(text: str) -> None:
    click.secho(harmless(text), dim=True, err=True)
