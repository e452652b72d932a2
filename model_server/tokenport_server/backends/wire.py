"""What a backend and its engine say to each other, and how it is framed on a pipe."""

from collections.abc import Iterator
from typing import IO, Any

from msgspec import Struct, msgpack

from tokenport_server.engine.encoding import Encoded, EncodeRequest
from tokenport_server.engine.messages import EngineStats, TokenEvent, TokenRequest, Vocabulary
from tokenport_server.options import EngineInfo, EngineOptions

# The child's first words. Whatever comes before them was printed while Python started.
GREETING = b"tokenport engine\n"


class Load(Struct, array_like=True, tag=0):
    options: EngineOptions


class UseVocabulary(Struct, array_like=True, tag=1):
    vocabulary: Vocabulary


class Add(Struct, array_like=True, tag=2):
    request_id: int
    request: TokenRequest | EncodeRequest


class Cancel(Struct, array_like=True, tag=3):
    request_id: int
    choice: int | None = None  # None is all of them


class Ping(Struct, array_like=True, tag=4):
    """Is answered between two steps, by a step without events."""


class LoadAdapter(Struct, array_like=True, tag=10):
    path: str


class UnloadAdapter(Struct, array_like=True, tag=11):
    digest: str


class SwapWeights(Struct, array_like=True, tag=12):
    """Is carried out once every request that came before it has ended. Until it is answered, send no other."""

    path: str = ""
    checkpoint: Any = None  # in place of a path, for an engine in this process: a `LentCheckpoint`


class Ready(Struct, array_like=True, tag=0):
    info: EngineInfo


class Refused(Struct, array_like=True, tag=1):
    """The model cannot be served."""

    message: str
    for_memory: bool = False


class Stepped(Struct, array_like=True, tag=2):
    """One step's events, each with its request's id."""

    events: list[tuple[int, TokenEvent | Encoded]]
    stats: EngineStats | None = None


class AdapterLoaded(Struct, array_like=True, tag=10):
    """Answers each LoadAdapter in turn, with a digest or an error."""

    digest: str
    error: str = ""


class WeightsSwapped(Struct, array_like=True, tag=12):
    info: EngineInfo
    error: str = ""  # the old weights go on serving


Order = Add | Cancel | Ping | LoadAdapter | UnloadAdapter | SwapWeights  # for an engine that is running
Command = Load | UseVocabulary | Order
Reply = Ready | Refused | Stepped | AdapterLoaded | WeightsSwapped


def frame(message: Command | Reply) -> bytes:
    body = msgpack.encode(message)
    return len(body).to_bytes(4, "little") + body


def read_frames(pipe: IO[bytes]) -> Iterator[bytes]:
    """The bodies of the messages on a buffered pipe, until its other end closes."""
    while len(header := pipe.read(4)) == 4:
        size = int.from_bytes(header, "little")
        body = pipe.read(size)
        if len(body) < size:
            return
        yield body
