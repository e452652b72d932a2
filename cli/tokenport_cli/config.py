"""The TOML file that lists several models. A model's keys are the model flags."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tokenport_cli.flags import takes_a_path
from tokenport_cli.keywords import as_typed, check_name, keyword, read_keywords

_MODEL = click.Option(["--model"], metavar="MODEL")
_OWN_KEYS = ("default", "models")
_SHAPE = 'Give each model a table, such as [models.small], with model = "org/name" in it.'


def read_config(
    file: Path, flags: Sequence[click.Parameter], top_flags: Sequence[click.Parameter] = ()
) -> list[dict[str, Any]]:
    """Each model's `name`, its `model` and the flags that its table sets; the default first. Raises ValueError."""
    document = _read_document(file)
    for key in document:
        try:
            check_name(key, (*_OWN_KEYS, *map(keyword, top_flags)))
        except ValueError as error:
            raise ValueError(f"At the top, {error} Other settings go in a model's table, or are flags.") from None
    tables = document.get("models")
    if not (tables and isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        raise ValueError(_SHAPE)
    default = document.get("default", next(iter(tables)))
    if not isinstance(default, str) or default not in tables:
        raise ValueError(f"The default, {default!r}, is not one of the models: {', '.join(tables)}.")
    keys = [_MODEL, *(flag for flag in flags if flag.name != "name")]
    names = sorted(tables, key=lambda name: name != default)
    return [_read_table(name, tables[name], keys, file.absolute().parent) for name in names]


def read_settings(file: Path, top_flags: Sequence[click.Parameter]) -> dict[str, Any]:
    """The flags that are set above the tables. Raises ValueError."""
    top = {key: value for key, value in _read_document(file).items() if key not in _OWN_KEYS}
    return _read_flags(top, top_flags, file.absolute().parent)


def _read_document(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"It cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"It is not TOML in UTF-8: {error}.") from None


def _read_flags(table: dict[str, Any], flags: Sequence[click.Parameter], folder: Path) -> dict[str, Any]:
    paths = {keyword(flag): flag for flag in flags if takes_a_path(flag.metavar)}
    placed = {key: _place(paths.get(key.replace("_", "-")), value, folder) for key, value in table.items()}
    return read_keywords(flags, placed)


def _read_table(name: str, table: dict[str, Any], flags: Sequence[click.Parameter], folder: Path) -> dict[str, Any]:
    if not name:
        raise ValueError(f"A model's name is empty. {_SHAPE}")
    for key, value in table.items():
        if isinstance(value, dict) and "model" in value:
            raise ValueError(f'A name with a dot in it needs quotes, as in [models."{name}.{key}"].')
    if "name" in table or "default" in table:
        raise ValueError(f"In [models.{name}]: the heading names the model, and `default` goes above every table.")
    try:
        values = _read_flags(table, flags, folder)
    except ValueError as error:
        raise ValueError(f"In [models.{name}], {error}") from None
    if not values.get("model"):
        raise ValueError(f"[models.{name}] has no model. {_SHAPE}")
    return {**values, "name": name}


def _place(flag: click.Parameter | None, value: Any, folder: Path) -> Any:
    """Make a value's paths start at `folder`."""
    if flag and flag.multiple:
        pairs = (item.partition("=") for item in as_typed(flag, value))
        return [
            f"{name}={_beside(path, folder)}" if is_pair else _beside(name, folder) for name, is_pair, path in pairs
        ]
    return _beside(value, folder) if flag and isinstance(value, str) else value


def _beside(text: str, folder: Path) -> str:
    """A text that does not begin like a path, and names nothing in the folder, may be a hub id or JSON."""
    path = os.path.join(folder, os.path.expanduser(text))
    return path if text.startswith((".", "~")) or (text and os.path.exists(path)) else text
