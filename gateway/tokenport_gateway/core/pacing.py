"""Makes and sends a large reply a few milliseconds at a time, so that the event loop serves everyone else meanwhile.

A thread would not do as well: it holds the interpreter lock for as long as it encodes.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

T = TypeVar("T")
_SLICE = 128  # tokens, each with up to 20 alternatives
_PIECE_BYTES = 2**16
_MOST_BYTES_HELD = 2**20  # a larger reply is sent as it is made, with no Content-Length


async def slices(items: Sequence[T]) -> AsyncIterator[Sequence[T]]:
    """Other tasks run between two slices."""
    for start in range(0, len(items), _SLICE):
        if start:
            await asyncio.sleep(0)
        yield items[start : start + _SLICE]


def encoded(items: Sequence[object]) -> msgspec.Raw:
    """JSON that stands for one or more items of a list. Encoding it again is only a copy."""
    return msgspec.Raw(msgspec.json.encode(items)[1:-1])


async def json_response(reply: object) -> ASGIApp:
    """In a dict, a value that is an async iterator stands for a list, whose items are made as the caller reads."""
    if not (isinstance(reply, dict) and any(isinstance(value, AsyncIterator) for value in reply.values())):
        return Response(msgspec.json.encode(reply), media_type="application/json")
    pieces, start = _pieces(reply), bytearray()
    async for piece in pieces:
        start += piece
        if len(start) > _MOST_BYTES_HELD:
            break
    else:
        return Response(bytes(start), media_type="application/json")

    async def send_in_pieces(scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        await send({"type": "http.response.body", "body": bytes(start), "more_body": True})
        async for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})

    return send_in_pieces


async def _pieces(reply: dict[str, object]) -> AsyncIterator[bytes]:
    text, encoder = bytearray(), msgspec.json.Encoder()
    for index, (key, value) in enumerate(reply.items()):
        text += b"%b%b:" % (b"," if index else b"{", encoder.encode(key))
        if not isinstance(value, AsyncIterator):
            encoder.encode_into(value, text, -1)
            continue
        text += b"["
        separator = b""
        async for item in value:
            text += separator
            encoder.encode_into(item, text, -1)
            separator = b","
            if len(text) > _PIECE_BYTES:
                yield bytes(text)
                text.clear()
                await asyncio.sleep(0)
        text += b"]"
    yield bytes(text + b"}")
