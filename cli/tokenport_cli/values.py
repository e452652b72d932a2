"""The kinds of value that flags take. Each function is a flag's `type`, and raises ValueError."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tokenport._hosts import host_name
from tokenport._keys import check_key, unquoted

_MOST_SECONDS = 10**6  # timers overflow on far more


class _Seconds(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):  # it passes every range's check
            self.fail(f"{value} is not a number.", param, ctx)
        return seconds


COUNT = click.IntRange(min=1)
PORT = click.IntRange(0, 65535)
WAIT = _Seconds(0, _MOST_SECONDS)
TIMEOUT = _Seconds(0, _MOST_SECONDS, min_open=True)


def byte_size(text: str) -> int:
    """Read a size such as 2GB or 512MiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise ValueError(f"{text!r} is not a size such as 2GB or 512MiB.")


def size_or_zero(text: str) -> int:
    return 0 if str(text).strip() == "0" else byte_size(text)


def size_text(size: int) -> str:
    """What `byte_size` reads as this."""
    units = {"GB": 10**9, "MiB": 2**20, "KiB": 2**10, "": 1}
    return next(f"{size // unit}{name}" for name, unit in units.items() if size % unit == 0)


def named_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise ValueError(f"{text!r} is not NAME=PATH.")
    return name, os.path.expanduser(path)  # not every shell expands it after the sign


def folder(text: str) -> str | None:
    return os.path.abspath(os.path.expanduser(text)) if text else None


def file_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def json_object(text: str) -> dict[str, Any]:
    """Read a JSON object that is given as such, or by the name of its file."""
    try:
        value = json.loads(text if text.lstrip().startswith("{") else file_path(text).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"Give a JSON object, or a file that holds one. {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{text} does not hold a JSON object.")
    return value


def host_and_port(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:50051.")
    return text


def listen_host(text: str) -> str:
    if not text.strip():  # to the system, that means every address
        raise ValueError("It is empty. Give 127.0.0.1 for this machine only, or 0.0.0.0 for every address.")
    return text


def host_pattern(text: str) -> str:
    name = host_name(text)
    if not re.fullmatch(r"\*|(\*\.)?[\w.:-]+", name, re.ASCII) or "," in text:
        raise ValueError(f"{text!r} is not one name, such as llm.example, *.example or *.")
    return name


def fetched_host(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[1-9][0-9]{0,4})?", host := text.strip().lower()):
        raise ValueError(f"{text!r} is not a host. Give one such as images.example or images.example:8080.")
    return host


def split_keys(text: str) -> list[str]:
    """The keys in a variable. No word that was pasted beside them may become a key, since it is easy to guess."""
    keys = []
    for line in unquoted(text).splitlines():
        words = unquoted(line).split()
        if any(word.lower() == "bearer" or word.endswith(",") for word in words[:-1]):
            raise ValueError("Give only the keys, with spaces between them: no commas, and no word Bearer.")
        if any(word.startswith("#") for word in words[1:]):
            raise ValueError("Give only the keys, with spaces between them and no comment.")
        keys += words
    return [check_key(key) for key in keys or [""]]


def first_key(text: str) -> str | None:
    """A caller's key. Its variable may list all of a server's."""
    return split_keys(text)[0] if unquoted(text) else None


def _named_file(text: str) -> str:
    if not text.strip():
        raise ValueError("It is empty. Name a file, or leave it out.")
    return os.path.expanduser(text)


class Guard(click.types.StringParamType):
    """A value that keeps callers out. An empty one is refused: it is a secret that was not filled in."""

    def __init__(self, read: Callable[[str], str]) -> None:
        self._read = read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return self._read(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> list[str]:
        try:
            return split_keys(rv)  # only keys repeat
        except ValueError as error:
            self.fail(str(error))


KEY = Guard(check_key)
FIRST_KEY = Guard(lambda text: split_keys(text)[0])
GUARD_FILE = Guard(_named_file)
