"""The one way to declare a flag, so that each reads its environment variable."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def option(*names: str, **settings: Any) -> Callable[[Command], Command]:
    """A `click.option` that also reads TOKENPORT_<FLAG>, and shows that name and its default in the help."""
    flag = next(name for name in names if name.startswith("--")).split("/")[0]
    variable = "TOKENPORT_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(*names, **{"envvar": variable, "show_envvar": True, "show_default": True, **settings})


def stacked(*flags: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several flags as one decorator."""
    return lambda command: reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


def admin_key_option(allows: str) -> Callable[[Command], Command]:
    return option("--admin-key", type=_key, metavar="KEY", help=allows, show_default="these are off")


def _key(text: str) -> str:
    if not all("!" <= character <= "~" for character in text):
        raise ValueError("A key travels in a header, so it must be printable ASCII without spaces.")
    return text
