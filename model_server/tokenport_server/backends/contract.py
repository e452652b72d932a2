"""What the text layer needs of whatever runs a model."""

from typing import Protocol, runtime_checkable

from tokenport_server.engine.encoding import Encoded, EncodeRequest
from tokenport_server.engine.messages import EngineStats, TokenEvent, TokenRequest, Vocabulary
from tokenport_server.options import EngineInfo


class TokenStream(Protocol):
    """One request's events. Reading slowly holds up no other request."""

    async def read(self) -> list[TokenEvent]:
        """Wait until events are due, and return the next of them. Raises RequestError if the engine is lost."""

    def stop(self, choice: int) -> None:
        """End one choice. Tokens of it that are already on their way may still be read."""

    def close(self) -> None:
        """End whatever still runs. Always call it, once or more."""


class Backend(Protocol):
    async def start(self) -> None:
        """Begin to load the model and return at once, so that the tokenizer can load meanwhile."""

    async def ready(self, vocabulary: Vocabulary) -> EngineInfo:
        """Wait until requests can be taken. Raises StartupError."""

    def generate(self, request: TokenRequest) -> TokenStream:
        """Queue a request. Raises RequestError if the engine is lost."""

    async def lost(self) -> None:
        """Return when the engine has died."""

    async def close(self) -> None:
        """Stop the engine and free its memory."""


@runtime_checkable
class AdapterBackend(Protocol):
    """A backend that can also hold LoRAs."""

    async def load_adapter(self, path: str) -> str:
        """The digest that requests name it by. Raises StartupError."""

    def unload_adapter(self, digest: str) -> None:
        """Undo one `load_adapter`, once its requests are closed."""


@runtime_checkable
class ReportingBackend(Protocol):
    """A backend that can see into its engine."""

    def stats(self) -> EngineStats | None:
        """As of the engine's last message, if there has been one."""


class EncodedStream(Protocol):
    """As a TokenStream, with one event for each input, in any order."""

    async def read(self) -> list[Encoded]: ...

    def close(self) -> None: ...


@runtime_checkable
class EncodingBackend(Backend, Protocol):
    """A backend that can also run embedders and rerankers."""

    def encode(self, request: EncodeRequest) -> EncodedStream:
        """Queue a request. Raises RequestError if the engine is lost."""
