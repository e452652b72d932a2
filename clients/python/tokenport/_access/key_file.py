"""The key file: a key to a line, and after it any of `name=`, `models=`, `max-requests=` and `tokens-per-minute=`."""

import re
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenport._keys import KEY_NAME, Key, check_key, digest

_SETTINGS = ("name", "models", "max-requests", "tokens-per-minute")
_SHAPE = f"After the key there may be only these, once each: {', '.join(f'{name}=' for name in _SETTINGS)}."
_HARD_TO_GUESS = 16  # characters of a key


class KeyFile:
    """Raises ValueError, also for a file with no key: a slip must not leave a server open.

    No error quotes the file, since any word in it may be a key.
    """

    def __init__(self, path: str, text: str | None = None) -> None:
        """`text` is given for a pipe, which another process has already read."""
        self.path = path
        self._take(self._read() if text is None else text)

    def reload(self) -> None:
        text = self._read()
        if self._is_cut_short(text):
            raise ValueError(f"{self.path} looks half written. If it is whole, end its last line.")
        self._take(text)

    def _read(self) -> str:
        try:
            return Path(self.path).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise ValueError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _take(self, text: str) -> None:
        keys: dict[bytes, Key] = {}
        secrets = []
        for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
            try:
                if line:
                    secret, key = _read_line(line)
                    if keys.setdefault(key.digest, key) != key:
                        raise ValueError("An earlier line has the same key, with other settings.")
                    secrets.append(secret)
            except ValueError as error:
                shape = "one key to a line, in UTF-8"
                raise ValueError(f"{self.path} must have {shape}: see line {number}. {error}") from None
        if not keys:
            raise ValueError(f"{self.path} holds no key.")
        if any(digest(key.name) in keys for key in keys.values()):
            raise ValueError(f"In {self.path}, a name is also a key. Names are shown in metrics and logs.")
        self.text, self.secrets, self.keys = text, secrets, keys

    def _is_cut_short(self, text: str) -> bool:
        """A cut line may still parse, as a key that is easy to guess or that has lost its limits.

        Many whole files have no last line end either, so the line must also be less than what is in force.
        """
        last, lines = text.rpartition("\n")[2].strip(), [line.strip() for line in self.text.split("\n")]
        if not last or last in lines:
            return False
        shortest = min(map(len, self.secrets))
        if not self.text.endswith("\n"):  # its writer leaves the line end out, so only a far shorter key is a sign
            shortest = min(shortest // 2, _HARD_TO_GUESS)
        return len(last) < shortest or any(line.startswith(last) for line in lines)


def _read_line(line: str) -> tuple[str, Key]:
    if line.startswith("#"):
        raise ValueError("It takes no comments, and one would be a key that is easy to guess.")
    if line.startswith(tuple(f"{name}=" for name in _SETTINGS)):
        raise ValueError("The key comes first, before its name and limits.")
    first, *rest = line.split(maxsplit=1)
    with suppress(ValueError):  # a key in quotes may have spaces around it
        first, rest = check_key(line), []
    secret = check_key(first)
    words = [word.partition("=") for word in shlex.split("".join(rest))]
    given = {name.replace("_", "-"): value for name, _, value in words}
    if len(given) < len(words) or given.keys() - _SETTINGS:
        raise ValueError(_SHAPE)
    key = replace(Key(digest(secret)), **{name.replace("-", "_"): _value(name, text) for name, text in given.items()})
    if key.is_limited and not key.name:
        raise ValueError("A key with limits needs a name=, under which it is counted.")
    return secret, key


def _value(setting: str, text: str) -> Any:
    if setting == "name":
        if not KEY_NAME.fullmatch(text):
            raise ValueError("A name has 1 to 64 letters, digits and the signs . _ - @ /, in ASCII.")
        return text
    if setting == "models":
        if not all(models := tuple(text.split(","))):
            raise ValueError("models= takes names with commas between them, and no spaces.")
        return models
    if not re.fullmatch(r"[1-9][0-9]{0,14}", text):
        raise ValueError(f"{setting}= takes a whole number above 0. For no limit, leave it out.")
    return int(text)
