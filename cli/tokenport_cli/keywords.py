"""Flags given by name, as in a TOML table or a Python call. Each is read by the flag itself."""

import copy
import difflib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import click

from tokenport_cli.values import Guard


def keyword(flag: click.Parameter) -> str:
    """The flag's name without its leading dashes."""
    return max(flag.opts, key=len).lstrip("-")


def check_name(name: str, known: Collection[str]) -> None:
    """Raises ValueError. Underscores and dashes are the same."""
    spelled = name.replace("_", "-")
    if spelled not in known:
        (nearest,) = difflib.get_close_matches(spelled.lower(), known, n=1, cutoff=0)
        raise ValueError(f"{name!r} is unknown. Did you mean {nearest.replace('-', '_')!r}?")


def read_keywords(flags: Sequence[click.Parameter], given: Mapping[str, Any]) -> dict[str, Any]:
    """What a command would get for the flags in `given`. Raises ValueError."""
    by_keyword = {keyword(flag): flag for flag in flags}
    context = click.Context(click.Command(None))
    values = {}
    for name, value in given.items():
        check_name(name, by_keyword)
        flag = by_keyword[name.replace("_", "-")]
        if value is None:
            continue
        try:
            values[str(flag.name)] = flag.process_value(context, as_typed(flag, value))
        except click.BadParameter as error:
            raise ValueError(f"{name!r} is wrong: {error.message}") from None
    return values


def defaults(flags: Sequence[click.Parameter]) -> dict[str, Any]:
    """What a command would get with no flag given and no variable set."""
    copies = [copy.copy(flag) for flag in flags]
    for flag in copies:
        flag.envvar = None
    return click.Command(None, params=copies).make_context(None, []).params


def as_typed(flag: click.Parameter, value: Any) -> str | list[str]:
    """A value as it would be typed after the flag: once, or for a flag that repeats, a list of times."""
    if isinstance(flag.type, Guard):
        items = value if isinstance(value, list | tuple) else [value]
        if not items:
            raise click.BadParameter("it is empty. Give it a value, or leave it out.")
        if any(item is None or isinstance(item, bool | bytes | Mapping | set) for item in items):
            raise click.BadParameter("it must be text.")  # or the key would be a word such as None
    if not flag.multiple:
        if isinstance(value, list | tuple):
            raise click.BadParameter("it takes one value, not a list.")
        return json.dumps(dict(value), default=str) if isinstance(value, Mapping) else str(value)
    if isinstance(value, Mapping):
        return [f"{name}={item}" for name, item in value.items()]
    return [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]
