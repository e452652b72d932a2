"""The Python client of tokenport. The generated stubs are in `tokenport.v1`.

>>> with Client("127.0.0.1:50051") as client:
...     print(client.chat("Name three rivers.", max_tokens=40).text)
"""

from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

from tokenport._client import AsyncClient, Client
from tokenport._errors import (
    DeadlineExceededError,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    TokenportError,
    UnavailableError,
)
from tokenport._options import ChatOptions, GenerateOptions, Message, Tool, ToolCall
from tokenport._results import Answer, Choice, Echo, Model, RankedDocument, TokenLogprob, ToolCallPart, Usage
from tokenport._streams import AsyncStream, Stream
from tokenport._tls import Tls

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "ChatOptions",
    "Choice",
    "Client",
    "DeadlineExceededError",
    "Echo",
    "GenerateOptions",
    "InvalidRequestError",
    "Message",
    "Model",
    "ModelNotFoundError",
    "OverloadedError",
    "RankedDocument",
    "Stream",
    "Tls",
    "TokenLogprob",
    "TokenportError",
    "Tool",
    "ToolCall",
    "ToolCallPart",
    "UnavailableError",
    "Usage",
]

if TYPE_CHECKING:
    from tokenport_cli.embedded import Server as Server
else:

    def __getattr__(name):
        """`Server` brings torch, and is not part of tokenport-client. So it is left out of `__all__` too."""
        if name != "Server":
            raise AttributeError(f"module 'tokenport' has no attribute {name!r}")
        if not _find_spec("tokenport_cli"):
            raise ImportError("Server needs the tokenport package. Install it in place of tokenport-client.")
        from tokenport_cli.embedded import Server

        return Server
