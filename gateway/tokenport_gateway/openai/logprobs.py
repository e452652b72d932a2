"""Logprobs in OpenAI's two shapes, and a prompt's in vLLM's."""

import codecs
from collections.abc import Iterable, Sequence

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import JsonObject
from tokenport_gateway.core.pacing import encoded, slices

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def token_entries(entries: Iterable[pb.TokenLogprob]) -> list[JsonObject]:
    """The shape of chat completions."""
    return [_entry(entry) | {"top_logprobs": [_entry(other) for other in entry.alternatives]} for entry in entries]


async def all_token_entries(entries: Sequence[pb.TokenLogprob]) -> list[object]:
    """`token_entries` for any number of tokens."""
    return [encoded(token_entries(some)) async for some in slices(entries)]


async def prompt_entries(entries: Sequence[pb.TokenLogprob]) -> list[object]:
    """For each token but the first: it and its alternatives, by their ids."""
    return [encoded(list(map(_by_id, some))) async for some in slices(entries)]


class LegacyLogprobs:
    """The shape of completions, for one choice. Offsets count the characters of its text, across chunks."""

    def __init__(self, echo: pb.Echo) -> None:
        # A prompt's tokens can spell more than its text: BOS, and the space that SentencePiece puts before a text.
        spelled, _ = codecs.utf_8_decode(b"".join(entry.token for entry in echo.logprobs), "replace")
        self._offset = len(echo.text) - len(spelled)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def copy(self) -> "LegacyLogprobs":
        """For another choice that goes on from here."""
        other = LegacyLogprobs(pb.Echo())
        other._offset = self._offset
        other._decoder.setstate(self._decoder.getstate())
        return other

    async def all_columns(self, entries: Sequence[pb.TokenLogprob]) -> JsonObject:
        """`columns` for any number of tokens. The lists of two calls may be joined."""
        columns = self.columns(())
        async for some in slices(entries):
            for name, values in self.columns(some).items():
                columns[name].append(encoded(values))
        return columns

    def columns(self, entries: Iterable[pb.TokenLogprob]) -> JsonObject:
        columns: JsonObject = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            scored = entry.HasField("logprob")
            columns["tokens"].append(_spell(entry.token))
            columns["token_logprobs"].append(_finite(entry) if scored else None)
            columns["top_logprobs"].append(_likeliest(entry) if scored else None)
            columns["text_offset"].append(max(self._offset, 0))
            # A control token is left out of the text, but it does end an unfinished character.
            self._offset += len(self._decoder.decode(b"" if entry.control else entry.token, final=entry.control))
        return columns


def _by_id(entry: pb.TokenLogprob) -> JsonObject | None:
    if not entry.HasField("logprob"):
        return None
    return {
        str(each.token_id): {"logprob": _finite(each), "rank": rank, "decoded_token": _spell(each.token)}
        for rank, each in ((entry.rank, entry), *enumerate(entry.alternatives, 1))
    }


def _likeliest(entry: pb.TokenLogprob) -> dict[str, float]:
    """The alternatives, and the token itself. Of two tokens that are spelled alike, the likelier stays."""
    likeliest: dict[str, float] = {}
    for each in (*entry.alternatives, entry):
        likeliest.setdefault(_spell(each.token), _finite(each))
    return likeliest


def _entry(entry: pb.TokenLogprob) -> JsonObject:
    known: JsonObject = {"token": _spell(entry.token), "logprob": _finite(entry), "bytes": list(entry.token)}
    return known | {"control": True} if entry.control else known


def _finite(entry: pb.TokenLogprob) -> float:
    return max(_IMPOSSIBLE, entry.logprob)


def _spell(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
