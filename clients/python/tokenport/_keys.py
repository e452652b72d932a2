"""How both tiers read a key from a request."""

import hashlib
import hmac
import re
from collections.abc import Iterable, Mapping

_QUOTED = re.compile("|".join(f"{quote}[^{quote}]*{quote}" for quote in "\"'`"))


class Keys:
    """The keys that open a port. Digests are compared, and all of them, so the time taken tells nothing of a key."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys if key]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def identify(self, headers: Mapping[str, str]) -> bytes | None:
        """The digest of a known key in HTTP headers or gRPC metadata. An SDK may fill both of its places."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = map(unquoted, (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")))
        found = [known for each in map(_digest, offered) for known in self._digests if hmac.compare_digest(each, known)]
        return found[0] if found else None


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


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
