"""Finding stop strings in a text that comes in pieces."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import compress


class StopMatcher:
    """Releases text as soon as it cannot be the start of a stop string.

    The stop string that ends first wins, and of those the longest, so the result does not depend on the pieces.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops) - {""})
        self._first_characters = frozenset(stop[0] for stop in self._stops)
        self._held = ""
        self._shown = b""  # for each held character, whether it belongs in the answer
        self.matched: str | None = None

    def feed(self, text: str, hidden: bool = False, may_stop: bool = True) -> str:
        """Return the text that is now safe to send. Once `matched` is set, there is no more.

        Hidden text, such as a control token's name, can match but is never released.
        """
        if self.matched is not None:
            return ""
        if not self._held and self._first_characters.isdisjoint(text):
            return "" if hidden else text
        searched = len(self._held)
        self._held += text
        self._shown += bytes([not hidden]) * len(text)
        if may_stop and (match := self._first_match(searched)):
            _, start, self.matched = match
            self._held = self._held[:start]
            return self.flush()
        return self._release(self._open_start())

    def flush(self) -> str:
        """Return what is held, since the text has ended."""
        return self._release(len(self._held))

    def _first_match(self, searched: int) -> tuple[int, int, str] | None:
        """The end, start and text of the winner among the matches that end after `searched` characters."""
        starts = ((self._held.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)

    def _open_start(self) -> int:
        """Where the longest ending begins that some stop string starts with."""
        for start, character in enumerate(self._held):
            if character in self._first_characters:
                ending = self._held[start:]
                at = bisect_left(self._stops, ending)
                if at < len(self._stops) and self._stops[at].startswith(ending):
                    return start
        return len(self._held)

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return text
