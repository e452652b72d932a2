"""Settings: a class's annotated fields, each of which is a flag, a variable, a key in the config file and a keyword.

The field is the one declaration. Its type, or the `kind` in its `Flag`, says how a value is read.
"""

import dataclasses
import difflib
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
import msgspec

from tokenport_cli import values
from tokenport_cli.flags import Command, option, section, stacked
from tokenport_cli.other_servers import advice
from tokenport_server.options import Flag


@dataclass(frozen=True)
class Kind:
    read: Any  # a click type, or a function of the text that raises ValueError
    metavar: str | None = None
    # In a config file, it starts at the file if it begins like a path or is there. Else it may be a hub id, or JSON.
    is_path: bool = False


_KINDS: dict[object, Kind] = {
    bool: Kind(click.BOOL),
    int: Kind(values.COUNT, "N"),
    float: Kind(values.TIMEOUT, "SECONDS"),
    str: Kind(click.STRING),
    "dtype": Kind(click.Choice(["bfloat16", "float16", "float32"])),
    "wait": Kind(values.WAIT, "SECONDS"),
    "size": Kind(values.byte_size, "SIZE"),
    "size or 0": Kind(values.size_or_zero, "SIZE"),
    "host": Kind(values.listen_host, "HOST"),
    "host pattern": Kind(values.host_pattern, "NAME"),
    "host and port": Kind(values.fetched_host, "HOST[:PORT]"),
    "port": Kind(values.PORT, "N"),
    "key": Kind(values.KEY, "KEY"),
    "caller's key": Kind(values.first_key, "KEY"),
    "file": Kind(os.path.expanduser, "FILE", True),
    "secret file": Kind(values.GUARD_FILE, "FILE", True),
    "folder": Kind(values.folder, "FOLDER", True),
    "model": Kind(os.path.expanduser, "MODEL", True),
    "named model": Kind(values.named_path, "NAME=PATH", True),
    "json": Kind(values.json_object, "JSON|FILE", True),
}


@dataclass(frozen=True)
class Setting:
    field: str
    key: str  # the flag without its leading dashes
    kind: Kind
    repeats: bool
    default: Any
    flag: Flag

    def read(self, value: Any, folder: Path | None = None) -> Any:
        """From a value in TOML or Python, as if it had been typed after the flag. Raises click.BadParameter."""
        items = list(value) if isinstance(value, list | tuple) else [value]
        if isinstance(self.kind.read, values.Guard):
            if not items:
                raise click.BadParameter("it is empty. Give it a value, or leave it out.")
            if any(item is None or isinstance(item, bool | bytes | Mapping | set) for item in items):
                raise click.BadParameter("it must be text.")  # or the key would be a word such as None
        if isinstance(value, list | tuple) and not self.repeats:
            raise click.BadParameter("it takes one value, not a list.")
        if isinstance(value, Mapping):
            items = [f"{k}={v}" for k, v in value.items()] if self.repeats else [json.dumps(dict(value), default=str)]
        convert = click.types.convert_type(self.kind.read)
        read = tuple(convert(self._placed(str(item), folder)) for item in items)
        return read if self.repeats else read[0]

    def _placed(self, text: str, folder: Path | None) -> str:
        name, sign, path = text.partition("=") if self.kind.read is values.named_path else ("", "", text)
        if not (folder and path and self.kind.is_path):
            return text
        beside = os.path.join(folder, os.path.expanduser(path))
        return name + sign + beside if path.startswith((".", "~")) or os.path.exists(beside) else text

    def option(self) -> Callable[[Command], Command]:
        name, shown = f"--{self.key}", self.flag.default or True
        settings: dict[str, Any] = {"help": self.flag.help, "show_default": shown}
        if self.kind.read is click.BOOL:
            name, settings["is_flag"] = f"{name}/--no-{self.key}" if self.default else name, True
        else:
            settings |= {
                "type": self.kind.read,
                "metavar": self.flag.metavar or self.kind.metavar,
                "multiple": self.repeats,
            }
        if self.default:
            settings["default"] = values.size_text(self.default) if self.kind.metavar == "SIZE" else self.default
        return section(self.flag.section, option(name, self.field, **settings))


def settings_of(*classes: type, heading: str = "Options") -> list[Setting]:
    """Of dataclasses or Structs. A plain text in place of a `Flag` is its help."""
    found = {}
    for cls in classes:
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else msgspec.structs.fields(cls):
            if get_origin(field.type) is Annotated:
                hint, flag = get_args(field.type)
                if isinstance(flag, str):
                    flag = Flag(flag, kind="size" if field.name.endswith("_size") else "", section="Limits")
                default = None if field.default in (dataclasses.MISSING, msgspec.NODEFAULT) else field.default
                found[field.name] = _setting(field.name, hint, default, flag._replace(section=flag.section or heading))
    return list(found.values())


def _setting(field: str, hint: Any, default: Any, flag: Flag) -> Setting:
    if get_origin(hint) in (Union, UnionType):  # with None
        hint = get_args(hint)[0]
    if repeats := get_origin(hint) in (tuple, Sequence):
        hint = get_args(hint)[0]
    kind = Kind(click.Choice(get_args(hint))) if get_origin(hint) is Literal else _KINDS[flag.kind or hint]
    return Setting(field, (flag.name or field).replace("_", "-"), kind, repeats, default, flag)


def flags_for(settings: Iterable[Setting]) -> Callable[[Command], Command]:
    return stacked(*(setting.option() for setting in settings))


def pick(settings: Iterable[Setting], field: str, help: str = "") -> Setting:
    """One of them, perhaps in the words of another command."""
    setting = next(each for each in settings if each.field == field)
    return dataclasses.replace(setting, flag=setting.flag._replace(help=help or setting.flag.help))


def find(settings: Iterable[Setting], name: str) -> Setting | None:
    """Underscores and dashes are the same."""
    return next((setting for setting in settings if setting.key == name.replace("_", "-")), None)


def unknown(name: str, known: Collection[str]) -> str:
    if instead := advice(f"--{name}"):
        return f"{name!r} is another server's setting. {instead}"
    (nearest,) = difflib.get_close_matches(name.lower().replace("_", "-"), known, n=1, cutoff=0)
    return f"{name!r} is unknown. Did you mean {nearest.replace('-', '_')!r}?"


def read_values(settings: Sequence[Setting], given: Mapping[str, Any], folder: Path | None = None) -> dict[str, Any]:
    """By field. None is the same as no value. Raises ValueError."""
    read = {}
    for name, value in given.items():
        if not (setting := find(settings, name)):
            raise ValueError(unknown(name, [each.key for each in settings]))
        try:
            if value is not None:
                read[setting.field] = setting.read(value, folder)
        except click.BadParameter as error:
            raise ValueError(f"{name!r} is wrong: {error.message}") from None
    return read
