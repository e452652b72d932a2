"""An answer as a row of blocks, each a thought, a text or a call: how Responses and Messages both see it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import JsonObject
from tokenport_gateway.core.relay import Encoder

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


def blocks_of(choice: pb.Choice) -> list[Block]:
    """A whole answer's blocks. There is always one, since callers read the first without looking."""
    parts = list(_parts(choice)) or [("text", "", "", "")]
    return [Block(index, kind, call_id, name, [text]) for index, (kind, call_id, name, text) in enumerate(parts)]


def named_event(data: JsonObject) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))


class BlockEncoder(Encoder):
    """Streams one choice. A block closes before the next opens."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.ending = pb.Choice()  # the piece with the finish reason, once it has come

    @abstractmethod
    def open(self, block: Block) -> bytes: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def close(self, block: Block) -> bytes: ...

    def delta(self, prompt: int, piece: pb.Choice) -> bytes:
        events = b""
        for kind, call_id, name, text in _parts(piece):
            if call_id or not self.blocks or self.blocks[-1].kind != kind:
                events += self._next(Block(len(self.blocks), kind, call_id, name))
            if text:
                self.blocks[-1].pieces.append(text)
                events += self.grow(self.blocks[-1], text)
        if piece.finish_reason:
            self.ending = piece
            if not self.blocks:
                events += self._next(Block(0, "text"))
            events += self.close(self.blocks[-1])
        return events

    def _next(self, block: Block) -> bytes:
        closing = self.close(self.blocks[-1]) if self.blocks else b""
        self.blocks.append(block)
        return closing + self.open(block)


def _parts(choice: pb.Choice) -> Iterator[tuple[Kind, str, str, str]]:
    """Yield (kind, call id, name, text) in the order made: the rest of an open call comes before anything new."""
    calls = list(choice.tool_calls)
    while calls and not calls[0].id:
        yield "call", "", "", calls.pop(0).arguments
    if choice.reasoning:
        yield "reasoning", "", "", choice.reasoning
    if choice.text:
        yield "text", "", "", choice.text
    for call in calls:
        yield "call", call.id, call.name, call.arguments
