"""How both tiers read a key from a request."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

KEY_NAME = re.compile(r"[\w.@/-]{1,64}", re.ASCII)  # it goes into metadata, labels and logs as it is
ADMIN_NAME = "admin"
NAME_METADATA = "x-key-name"  # how a gateway tells a model server whose request it relays
_QUOTED = re.compile("|".join(f"{quote}[^{quote}]*{quote}" for quote in "\"'`"))


class ModelNotAllowed(Exception):
    pass


@dataclass(frozen=True)
class Key:
    """What a key may do. The default stands for any caller of a port that asks for none."""

    digest: bytes = b""
    name: str = ""
    models: tuple[str, ...] = ()  # any, if there are none
    max_requests: int | None = None
    tokens_per_minute: int | None = None

    @property
    def is_limited(self) -> bool:
        return bool(self.max_requests or self.tokens_per_minute)

    def model_for(self, asked: str) -> str:
        """A request that names no model gets the key's first, since the server's default may be another's."""
        if self.models and asked and asked not in self.models:
            raise ModelNotAllowed(f"This key may not use {asked[:100]!r}. Its models are: {', '.join(self.models)}.")
        return asked or next(iter(self.models), "")

    def not_found(self, message: str) -> str:
        """A server's message for a missing model lists all that it has, which a key with its own list may not see."""
        if not self.models:
            return message
        return f"That model is not served. This key's models are: {', '.join(self.models)}."

    def among(self, served: Iterable[Any]) -> list[Any]:
        """Those whose `name` it may use, its default first."""
        by_name = {model.name: model for model in served}
        return [by_name[name] for name in dict.fromkeys(self.models or by_name) if name in by_name]


ANYONE = Key()


class KeySource(Protocol):
    keys: dict[bytes, Key]  # by digest; never empty, and may be replaced at any time


class Keys:
    """The keys that open a port. They are looked up by digest, so the time taken tells nothing of a key."""

    def __init__(self, keys: Iterable[str], file: KeySource | None = None, admin_key: str | None = None) -> None:
        """The admin key opens a port that others guard, and does not guard one by itself."""
        self._file = file
        self._given = {each: Key(each) for each in (digest(check_key(key)) for key in keys if key)}
        if admin_key and self:
            self._given[digest(admin_key)] = Key(digest(admin_key), ADMIN_NAME)

    def __bool__(self) -> bool:
        return bool(self._given or self._file)

    def identify(self, headers: Mapping[str, str]) -> Key | None:
        """A known key in HTTP headers or gRPC metadata. An SDK may fill both of its places."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            sought = digest(unquoted(offered))
            if key := (self._file and self._file.keys.get(sought)) or self._given.get(sought):
                return key
        return None


def bears_key(authorization: str, key: str) -> bool:
    """Whether a header is `Bearer KEY`."""
    return Keys([key]).identify({"authorization": authorization}) is not None


def unquoted(text: str) -> str:
    """Without the spaces, line ends and quotes that come along when a key is pasted."""
    while _QUOTED.fullmatch(text := text.strip()):
        text = text[1:-1]
    return text


def check_key(pasted: str) -> str:
    """The key itself. Raises ValueError, without showing it."""
    key = unquoted(pasted)
    if not key or not all("!" <= character <= "~" for character in key):
        raise ValueError("A key travels in a header, so it must be printable ASCII without spaces, and not empty.")
    return key


def key_metadata(key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {check_key(key)}"),) if key else ()


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
