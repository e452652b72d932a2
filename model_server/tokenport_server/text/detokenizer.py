"""Tokens to text, one token at a time."""

import codecs

from tokenport_server.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of a character until it is whole. Bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool = False, pending: bytes = b"") -> None:
        """`starts_text` is false where the tokens continue a text, whose unfinished character is `pending`."""
        self._pieces = tokenizer.pieces
        self._drop_space = starts_text and tokenizer.adds_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.setstate((pending, 0))

    @property
    def pending(self) -> bytes:
        return self._decoder.getstate()[0]

    def feed(self, token: int) -> str:
        piece = self._pieces[token]
        if self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """Give up on an unfinished character."""
        return self._decoder.decode(b"", final=True)
