"""The tokens that llama-server leaves out of a stream.

It sends no event for a token that ends inside a character. The event that completes the character has only its own
id, but the text of them all, and their count.
"""

from collections.abc import Sequence


class Gaps:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._tokens = {piece: token for token, piece in enumerate(pieces) if piece}
        self._longest = max(map(len, pieces))

    def fill(self, text: str, count: int, last_piece: bytes) -> list[int]:
        """The `count` tokens that spell `text` together with `last_piece`. Of several ways, one is taken.

        Bytes that were no UTF-8 reach us as U+FFFD. They come back as 0xFF, which reads the same.
        """
        data = text.encode()
        if data.endswith(last_piece) and (tokens := self._cut(data, len(data) - len(last_piece), count)):
            return tokens
        data = text.removesuffix(last_piece.decode(errors="replace")).encode().replace("\ufffd".encode(), b"\xff")
        return [self._tokens[piece] for byte in data if (piece := bytes([byte])) in self._tokens]

    def _cut(self, data: bytes, end: int, count: int) -> list[int] | None:
        ways: dict[int, list[int]] = {0: []}  # one way to reach each place inside a character
        for _ in range(count):
            ways = {
                stop: [*tokens, self._tokens[data[start:stop]]]
                for start, tokens in ways.items()
                for stop in range(start + 1, min(start + self._longest, end) + 1)
                if data[start:stop] in self._tokens and b"\x80" <= data[stop : stop + 1] < b"\xc0"
            }
        return ways.get(end)
