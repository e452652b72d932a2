"""What to load, with what, and what one request shows."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


class LoadError(Exception):
    """A request failed, or the load cannot begin. The message is one line."""


@dataclass(frozen=True)
class Target:
    """`url` is http(s)://, with or without /v1, or grpc://HOST:PORT. `extra_body` overrides each request's fields."""

    url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    extra_body: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Workload:
    """`streams` callers, each of which sends its next request when its last one ends."""

    streams: int = 1
    requests: int | None = None  # by default 4 for each stream
    input_tokens: int = 128
    output_tokens: int = 128
    vocab_size: int = 10_000


@dataclass(frozen=True)
class Received:
    """One whole answer: when each of its pieces came, and how many tokens the server counted."""

    arrivals: list[float]
    output_tokens: int


# Streams the answer to one prompt, or raises LoadError.
Ask = Callable[[list[int]], Awaitable[Received]]
