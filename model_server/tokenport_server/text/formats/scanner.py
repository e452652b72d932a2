"""Reads a text that comes in pieces as if it were whole.

A reader is a generator: it yields when it needs more text, and is resumed when `held` has grown. Each step waits until
more text could not change its result, so nothing depends on how the text was split.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], None]


class Malformed(Exception):
    """The text is none that the grammar allows."""


class Scanner:
    """No match of a pattern that it is given may be the start of another match."""

    def __init__(self) -> None:
        self.held = ""

    def peek(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        while (match := pattern.match(self.held, partial=True)) and match.partial:
            yield
        return match

    def take(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """The match, if one comes next."""
        if match := (yield from self.peek(pattern)):
            self.held = self.held[match.end() :]
        return match

    def expect(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str]]:
        if match := (yield from self.take(pattern)):
            return match
        raise Malformed

    def until(self, pattern: regex.Pattern[str], sink: Sink) -> Reading[regex.Match[str]]:
        """Takes the first match. The text before it goes to `sink` as soon as it is known to be no part of it."""
        while True:
            held = self.held
            match = pattern.search(held, partial=True)
            end = match.start() if match else len(held)
            if end:
                sink(held[:end])
            if match and not match.partial:
                self.held = held[match.end() :]
                return match
            self.held = held[end:]
            yield

    def skip(self, characters: str) -> Reading[None]:
        while not (held := self.held.lstrip(characters)):
            self.held = ""
            yield
        self.held = held
