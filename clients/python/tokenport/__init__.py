"""The Python client of tokenport. The generated stubs are in `tokenport.v1`.

>>> with Client("127.0.0.1:50051") as client:
...     print(client.chat("Name three rivers.", max_tokens=40).text)
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "ChatOptions",
    "Choice",
    "Client",
    "DeadlineExceededError",
    "Echo",
    "GenerateOptions",
    "Image",
    "InvalidAnswerError",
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
    from tokenport._client import AsyncClient, Client
    from tokenport._errors import (
        AuthenticationError,
        DeadlineExceededError,
        InvalidAnswerError,
        InvalidRequestError,
        ModelNotFoundError,
        OverloadedError,
        TokenportError,
        UnavailableError,
    )
    from tokenport._options import ChatOptions, GenerateOptions, Image, Message, Tool, ToolCall
    from tokenport._results import Answer, Choice, Echo, Model, RankedDocument, TokenLogprob, ToolCallPart, Usage
    from tokenport._streams import AsyncStream, Stream
    from tokenport._tls import Tls
    from tokenport_cli.embedded import Server as Server
else:

    def __getattr__(name):
        """Names are imported on first use: they bring gRPC, which the commands' --help has no time for."""
        if name in __all__:
            for home in ("_errors", "_options", "_results", "_streams", "_tls", "_client"):
                if name in vars(module := _import_module(f"tokenport.{home}")):
                    return vars(module)[name]
        if name != "Server":  # which brings torch, and is not part of tokenport-client: so it is not in `__all__`
            raise AttributeError(f"module 'tokenport' has no attribute {name!r}")
        if not _find_spec("tokenport_cli"):
            raise ImportError("Server needs the tokenport package. Install it in place of tokenport-client.")
        from tokenport_cli.embedded import Server

        return Server

    def __dir__():
        return __all__
