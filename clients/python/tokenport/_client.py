"""The two clients. They differ only in how they wait: requests, results and errors are shared."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

import grpc
from google.protobuf.message import Message as Proto

from tokenport import _requests, _results
from tokenport._errors import typed_errors
from tokenport._options import ChatOptions, GenerateOptions, Message
from tokenport._pool import CHANNEL_OPTIONS
from tokenport._results import Answer, Model, RankedDocument
from tokenport._streams import AsyncStream, Stream
from tokenport.v1.inference_pb2 import ListModelsRequest
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

_DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """A connection to the model server at `HOST:PORT`, which threads may share.

    `timeout` is the most seconds that one call may take, a whole stream included. Failures raise `TokenportError`.
    """

    def __init__(self, address: str = _DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = InferenceServiceStub(self._channel)
        self._timeout = timeout

    def generate(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> Answer:
        """Continue raw text or token ids."""
        return _results.answer(self._call("Generate", _requests.generate(prompt, options)))

    def generate_stream(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> Stream:
        """Like `generate`, piece by piece. A refusal is raised here, before any piece."""
        return self._stream(_requests.generate(prompt, options))

    def chat(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> Answer:
        """Answer a conversation. A string is one turn of the user."""
        return _results.answer(self._call("Generate", _requests.chat(messages, options)))

    def chat_stream(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> Stream:
        """Like `chat`, piece by piece. A refusal is raised here, before any piece."""
        return self._stream(_requests.chat(messages, options))

    def tokenize(
        self, prompt: str | Sequence[Message], *, model: str | None = None, add_special_tokens: bool | None = None
    ) -> list[int]:
        """Return the token ids of raw text, or of a conversation as `chat` renders it."""
        return list(self._call("Tokenize", _requests.tokenize(prompt, model, add_special_tokens)).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str | None = None) -> str:
        """Return the text of token ids, with control tokens spelled out."""
        return self._call("Detokenize", _requests.detokenize(token_ids, model)).text

    def embed(
        self, texts: Sequence[str], *, model: str | None = None, dimensions: int | None = None, truncate: bool = False
    ) -> list[list[float]]:
        """Return a vector for each text. One that is too long is refused, unless `truncate` is set."""
        return _results.vectors(self._call("Embed", _requests.embed(texts, model, dimensions, truncate)))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str | None = None,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[RankedDocument]:
        """Order documents by their relevance to a query, best first."""
        return _results.ranking(self._call("Rerank", _requests.rerank(query, documents, model, top_n, truncate)))

    def models(self) -> list[Model]:
        """Describe the served models, the default one first."""
        return _results.models(self._call("ListModels", ListModelsRequest()))

    def close(self) -> None:
        """Cancel the open calls and disconnect."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: Proto) -> Any:
        with typed_errors():
            return getattr(self._stub, method)(request, timeout=self._timeout)

    def _stream(self, request: Proto) -> Stream:
        stream = Stream(self._stub.GenerateStream(request, timeout=self._timeout))
        stream._read()
        return stream


class AsyncClient:
    """`Client` for asyncio: the same methods, awaited. It belongs to the event loop of its first call."""

    def __init__(self, address: str = _DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._address = address
        self._timeout = timeout
        self._connection: tuple[grpc.aio.Channel, InferenceServiceStub] | None = None

    async def generate(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> Answer:
        return _results.answer(await self._call("Generate", _requests.generate(prompt, options)))

    async def generate_stream(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> AsyncStream:
        return await self._stream(_requests.generate(prompt, options))

    async def chat(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> Answer:
        return _results.answer(await self._call("Generate", _requests.chat(messages, options)))

    async def chat_stream(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> AsyncStream:
        return await self._stream(_requests.chat(messages, options))

    async def tokenize(
        self, prompt: str | Sequence[Message], *, model: str | None = None, add_special_tokens: bool | None = None
    ) -> list[int]:
        return list((await self._call("Tokenize", _requests.tokenize(prompt, model, add_special_tokens))).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str | None = None) -> str:
        return (await self._call("Detokenize", _requests.detokenize(token_ids, model))).text

    async def embed(
        self, texts: Sequence[str], *, model: str | None = None, dimensions: int | None = None, truncate: bool = False
    ) -> list[list[float]]:
        return _results.vectors(await self._call("Embed", _requests.embed(texts, model, dimensions, truncate)))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str | None = None,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[RankedDocument]:
        return _results.ranking(await self._call("Rerank", _requests.rerank(query, documents, model, top_n, truncate)))

    async def models(self) -> list[Model]:
        return _results.models(await self._call("ListModels", ListModelsRequest()))

    async def close(self) -> None:
        if self._connection:
            await self._connection[0].close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _stub(self) -> InferenceServiceStub:
        # A channel binds to the running loop, and a client is often made before there is one.
        if self._connection is None:
            channel = grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS)
            self._connection = channel, InferenceServiceStub(channel)
        return self._connection[1]

    async def _call(self, method: str, request: Proto) -> Any:
        with typed_errors():
            return await getattr(self._stub(), method)(request, timeout=self._timeout)

    async def _stream(self, request: Proto) -> AsyncStream:
        stream = AsyncStream(self._stub().GenerateStream(request, timeout=self._timeout))
        await stream._read()
        return stream
