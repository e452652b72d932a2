"""Splits a model's thought from its answer."""

from dataclasses import dataclass
from enum import Enum, auto

import regex

from tokenport_server.text.markers import Marker, Markers

_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")]
SPACE = r"[ \t\r\n]{0,8}"  # around markup: it belongs to neither the thought nor the answer


@dataclass(frozen=True, slots=True)
class ThoughtTags:
    open: Marker
    close: Marker
    opened: bool = False  # by the prompt

    @classmethod
    def detect(cls, template: str, markers: Markers) -> "ThoughtTags | None":
        """None for a model that does not think."""
        pairs = (pair for pair in _TAGS if any(tag in template or tag in markers.tokens for tag in pair))
        return next((cls(Marker(start), Marker(end)) for start, end in pairs), None)

    def after(self, prompt_end: str, continuing: bool) -> "ThoughtTags | None":
        """How an answer to this prompt may think. None if the time for that is past."""
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith(self.open):
            return ThoughtTags(self.open, self.close, opened=True)
        return None if continuing or prompt_end.endswith(self.close) else self


class _Place(Enum):
    START = auto()
    THOUGHT = auto()
    ANSWER = auto()


class ThoughtSplitter:
    """Only an answer's very start can open a thought. The result does not depend on how the text is split."""

    def __init__(self, tags: ThoughtTags, markers: Markers) -> None:
        self._open = regex.compile(markers.regex((SPACE, tags.open)))
        self._close = regex.compile(markers.regex((SPACE, tags.close)))
        self._place = _Place.THOUGHT if tags.opened else _Place.START
        self._held = ""
        self._after_tag = tags.opened
        self._pieces = 0
        self.thought_pieces = 0  # how many calls of `feed` it took to get the thought so far, with its tags

    def feed(self, text: str) -> tuple[str, str]:
        """The next of the thought, and the next of the answer."""
        self._held += text
        self._pieces += 1
        thought = ""
        if self._place is _Place.START:
            match = self._open.match(self._held, partial=True)
            if match and match.partial:
                return "", ""
            self._place = _Place.ANSWER
            if match:
                self._pass(match.end(), _Place.THOUGHT)
        if self._place is _Place.THOUGHT:
            self.thought_pieces = self._pieces
            match = self._close.search(self._held, partial=True)
            thought = self._take(match.start() if match else len(self._held))
            if not match or match.partial:
                return thought, ""
            self._pass(match.end() - match.start(), _Place.ANSWER)
        return thought, self._take(len(self._held))

    def finish(self) -> tuple[str, str]:
        """What was held back in case it became a tag."""
        rest = self._take(len(self._held))
        return (rest, "") if self._place is _Place.THOUGHT else ("", rest)

    def _pass(self, tag_end: int, place: _Place) -> None:
        self._held, self._place, self._after_tag = self._held[tag_end:], place, True

    def _take(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        if self._after_tag:
            text = text.lstrip("\r\n" if self._place is _Place.THOUGHT else " \t\r\n")
            self._after_tag = not text
        return text
