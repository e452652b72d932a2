"""The two clients. They differ only in how they wait: requests, results and errors are shared."""

import asyncio
import inspect
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, Unpack

from google.protobuf.message import Message as Proto

from tokenport import _requests, _results, _typed
from tokenport._keys import key_metadata
from tokenport._options import ChatOptions, GenerateOptions, Message
from tokenport._pool import Blocking, OnLoop, Pool, PoolOptions, finish
from tokenport._results import Answer, Model, RankedDocument
from tokenport._streams import AsyncStream, Stream
from tokenport._tls import Tls
from tokenport.v1.inference_pb2 import (
    GenerateRequest,
    LoadModelRequest,
    SleepModelRequest,
    UnloadModelRequest,
    UpdateWeightsRequest,
    WakeModelRequest,
)

_T = TypeVar("_T")
_Path = str | os.PathLike[str]
_DEFAULT_ADDRESS = "127.0.0.1:50051"


def _addresses(given: str | Sequence[str]) -> Sequence[str]:
    if isinstance(given, str):  # a target in gRPC's own syntax may have commas of its own
        given = [given] if given.startswith(("ipv4:", "ipv6:", "unix:")) else [n.strip() for n in given.split(",")]
    for address in given or [""]:
        if not address or address.startswith(("http://", "https://", "grpc://")):
            raise ValueError(f"The address {address!r} is not HOST:PORT, such as {_DEFAULT_ADDRESS}.")
    return given


def _adapter(name: str, path: _Path, parent: str | None) -> LoadModelRequest:
    return LoadModelRequest(model=name, adapter_path=os.fspath(path), parent=parent, replace=True)


class _Connection:
    """The arguments of both clients."""

    _waiting: type[Blocking | OnLoop]

    def __init__(
        self,
        address: str | Sequence[str] = _DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: Tls | None = None,
        mesh: bool = False,
        resume: bool = True,
    ) -> None:
        metadata, credentials = key_metadata(api_key), tls.credentials() if tls else None
        options = PoolOptions(
            credentials=credentials,
            metadata=lambda: metadata,
            mesh=mesh,
            max_resumes=PoolOptions.max_resumes if resume else 0,
        )
        self._pool = pool = Pool(_addresses(address), options, self._waiting())
        self._timeout = timeout
        weakref.finalize(self, pool.abandon)  # its watches would outlive a client that is never closed


class Client(_Connection):
    """A connection to the model servers at one `HOST:PORT` or several, in a list or joined by commas.

    A DNS name stands for all the replicas behind it, unless `mesh` says that it is a proxy. A call whose replica is
    lost goes on at another, unless `resume` is false. `timeout` is the most seconds that one call may take, a whole
    stream included. `api_key` goes with every call, and `tls` encrypts them. Failures raise `TokenportError`.
    Threads may share a client.
    """

    _waiting = Blocking

    def generate(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> Answer:
        """Continue raw text or token ids."""
        return self._answer(_requests.generate(prompt, options))

    def generate_stream(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> Stream:
        """Like `generate`, piece by piece. A refusal is raised here, before any piece."""
        return self._stream(_requests.generate(prompt, options))

    def chat(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> Answer:
        """Answer a conversation. A string is one turn of the user."""
        return self._answer(_requests.chat(messages, options))

    def chat_stream(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> Stream:
        """Like `chat`, piece by piece. A refusal is raised here, before any piece."""
        return self._stream(_requests.chat(messages, options))

    def parse(self, messages: str | Sequence[Message], schema: type[_T], **options: Unpack[ChatOptions]) -> _T:
        """Answer a conversation with an instance of a pydantic model, or of any other type that pydantic reads."""
        return _typed.instance(schema, self._answer(_requests.typed_chat(messages, schema, options)))

    def call_tools(self, answer: Answer, functions: Sequence[Callable[..., Any]]) -> list[Message]:
        """Make an answer's calls in order, and return their results as turns. A function's exception passes through."""
        if awaited := [function.__name__ for function in functions if inspect.iscoroutinefunction(function)]:
            raise _typed.needs_loop(awaited[0])
        return [_typed.tool_turn(call, _typed.bound(call, functions)()) for call in answer.tool_calls]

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
        return list(map(_results.model, finish(self._pool.models())))

    def update_weights(self, path: _Path, *, model: str | None = None) -> Model:
        """Give a model or a LoRA new weights from a folder on the server, and return once they serve.

        This and the next four reach every replica, and need the admin key as the client's `api_key`.
        """
        return self._tell("UpdateWeights", UpdateWeightsRequest(model=model, path=os.fspath(path)))

    def load_adapter(self, name: str, path: _Path, *, parent: str | None = None) -> Model:
        """Add a LoRA, or replace the one of that name."""
        return self._tell("LoadModel", _adapter(name, path, parent))

    def unload(self, model: str) -> Model:
        """Remove a LoRA, or free a model until its next request."""
        return self._tell("UnloadModel", UnloadModelRequest(model=model))

    def sleep(self, model: str | None = None) -> Model:
        """Free a model's memory, and have its requests refused until `wake`."""
        return self._tell("SleepModel", SleepModelRequest(model=model))

    def wake(self, model: str | None = None) -> Model:
        """Load a model that is asleep."""
        return self._tell("WakeModel", WakeModelRequest(model=model))

    def close(self) -> None:
        """Cancel the open calls and disconnect."""
        finish(self._pool.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: Proto) -> Any:
        return finish(self._pool.call(method, request, self._timeout))

    def _tell(self, method: str, request: Proto) -> Model:
        return _results.model(finish(self._pool.tell_all(method, request, self._timeout)).model)

    def _answer(self, request: GenerateRequest) -> Answer:
        return _results.answer(finish(self._pool.generate(request, self._timeout)))

    def _stream(self, request: GenerateRequest) -> Stream:
        return Stream(finish(self._pool.stream(request, self._timeout)), self)


class AsyncClient(_Connection):
    """`Client` for asyncio: the same methods, awaited. It belongs to the event loop of its first call."""

    _waiting = OnLoop

    async def generate(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> Answer:
        return await self._answer(_requests.generate(prompt, options))

    async def generate_stream(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> AsyncStream:
        return await self._stream(_requests.generate(prompt, options))

    async def chat(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> Answer:
        return await self._answer(_requests.chat(messages, options))

    async def chat_stream(self, messages: str | Sequence[Message], **options: Unpack[ChatOptions]) -> AsyncStream:
        return await self._stream(_requests.chat(messages, options))

    async def parse(self, messages: str | Sequence[Message], schema: type[_T], **options: Unpack[ChatOptions]) -> _T:
        return _typed.instance(schema, await self._answer(_requests.typed_chat(messages, schema, options)))

    async def call_tools(self, answer: Answer, functions: Sequence[Callable[..., Any]]) -> list[Message]:
        """A function that is not async runs in a thread."""
        turns = []
        for call in answer.tool_calls:
            result = await asyncio.to_thread(_typed.bound(call, functions))
            turns.append(_typed.tool_turn(call, await result if inspect.isawaitable(result) else result))
        return turns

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
        return list(map(_results.model, await self._pool.models()))

    async def update_weights(self, path: _Path, *, model: str | None = None) -> Model:
        return await self._tell("UpdateWeights", UpdateWeightsRequest(model=model, path=os.fspath(path)))

    async def load_adapter(self, name: str, path: _Path, *, parent: str | None = None) -> Model:
        return await self._tell("LoadModel", _adapter(name, path, parent))

    async def unload(self, model: str) -> Model:
        return await self._tell("UnloadModel", UnloadModelRequest(model=model))

    async def sleep(self, model: str | None = None) -> Model:
        return await self._tell("SleepModel", SleepModelRequest(model=model))

    async def wake(self, model: str | None = None) -> Model:
        return await self._tell("WakeModel", WakeModelRequest(model=model))

    async def close(self) -> None:
        await self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, request: Proto) -> Any:
        return await self._pool.call(method, request, self._timeout)

    async def _tell(self, method: str, request: Proto) -> Model:
        return _results.model((await self._pool.tell_all(method, request, self._timeout)).model)

    async def _answer(self, request: GenerateRequest) -> Answer:
        return _results.answer(await self._pool.generate(request, self._timeout))

    async def _stream(self, request: GenerateRequest) -> AsyncStream:
        return AsyncStream(await self._pool.stream(request, self._timeout), self)
