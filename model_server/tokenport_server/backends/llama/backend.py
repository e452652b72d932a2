"""A backend whose engine is a llama-server: one that it starts, or one that is running."""

import asyncio
import logging
from contextlib import aclosing, suppress
from typing import Any

import aiohttp
from msgspec.structs import fields

from tokenport_server.backends.contract import TokenStream
from tokenport_server.backends.llama.choice import Choice
from tokenport_server.backends.llama.client import Completions, Connection, LlamaError
from tokenport_server.backends.llama.gaps import Gaps
from tokenport_server.backends.llama.server import LlamaServer
from tokenport_server.backends.streams import Streams
from tokenport_server.backends.wire import Add, Cancel, Stepped
from tokenport_server.engine.constraint import Grammars
from tokenport_server.engine.messages import PromptRead, TokenMade, TokenRequest, Vocabulary
from tokenport_server.errors import Reason, RequestError, StartupError
from tokenport_server.files.locating import is_gguf
from tokenport_server.options import EngineInfo, EngineOptions

log = logging.getLogger(__name__)

_FOR_BOTH = {"path", "engine", "context_length", "trust_remote_code"}
_FOR_RUNNING = _FOR_BOTH | {"llama_url", "llama_key"}
_FOR_OWN = _FOR_BOTH | {"llama_args", "device", "max_sequences", "step_tokens", "speculation", "threads"}
_LOADING = 503
_ANSWER_SECONDS = 10
_POLL_SECONDS = 0.5
_MISSED_POLLS = 3


class LlamaBackend:
    _connection: Connection
    _vocabulary: Vocabulary
    _grammars: Grammars
    _gaps: Gaps

    def __init__(self, options: EngineOptions) -> None:
        _check(options)
        self._options = options
        self._server: LlamaServer | None = None
        self._streams = Streams(self._obey)
        self._choices: dict[int, dict[int, asyncio.Task[None]]] = {}  # by request, then by index
        self._unread: set[int] = set()  # requests that have had no event yet
        self._watcher: asyncio.Task[None] | None = None
        self._lost = asyncio.Event()

    async def start(self) -> None:
        if url := self._options.llama_url:
            self._connection = Connection(url, self._options.llama_key)
        else:
            self._server = LlamaServer(self._options)
            self._connection = Connection(self._server.url, self._server.key)

    async def ready(self, vocabulary: Vocabulary) -> EngineInfo:
        self._vocabulary, self._gaps = vocabulary, Gaps(vocabulary.pieces)
        self._grammars = await asyncio.to_thread(Grammars, vocabulary.pieces, vocabulary.end_tokens)
        where = f"The llama-server at {self._connection.url}"
        try:
            await self._loaded()
            context = (await self._ask("/props"))["default_generation_settings"]["n_ctx"]
            size = (await self._ask("/v1/models"))["data"][0]["meta"]["n_vocab"]
        except LlamaError as error:
            if error.status == 401:
                raise StartupError(f"{where} wants its key. Give it with --llama-key.") from error
            raise StartupError(f"{where} cannot be used: {error}") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise StartupError(f"{where} does not answer. Start it, or correct --llama-url. {error}") from error
        except (LookupError, TypeError, ValueError) as error:
            raise StartupError(f"{where} does not answer as a llama-server with one model does.") from error
        if size != vocabulary.size:
            raise StartupError(
                f"{where} runs a model with {size:,} tokens, and {self._options.path} has {vocabulary.size:,}."
                " Name the file that it runs."
            )
        asked = self._options.context_length or context
        if asked > context:
            raise StartupError(f"--context-length is {asked:,}, but llama-server takes at most {context:,} tokens.")
        self._watcher = asyncio.create_task(self._watch())
        return EngineInfo(
            device=self._options.device or "chosen by llama.cpp",
            dtype="as in the file",
            runner="llama.cpp",
            context_length=asked,
            vocab_size=size,
            kv_cache_tokens=context,
            kv_cache_bytes=0,  # it does not tell
        )

    def generate(self, request: TokenRequest) -> TokenStream:
        if request.score_prompt:
            message = "llama.cpp cannot score a prompt, so this model takes no `prompt_logprobs`, nor `echo` with "
            raise RequestError(message + "`logprobs`.", "echo", Reason.UNSUPPORTED)
        if request.processed_logprobs:
            message = "This model runs on llama.cpp, and takes no `processed_logprobs`."
            raise RequestError(message, "processed_logprobs", Reason.UNSUPPORTED)
        for name in ("presence_penalty", "frequency_penalty"):
            if getattr(request.sampling, name):
                message = f"llama.cpp would count the prompt in `{name}`. Use `repetition_penalty` on this model."
                raise RequestError(message, name, Reason.UNSUPPORTED)
        return self._streams.open(request)

    async def lost(self) -> None:
        await self._lost.wait()

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._lose()
        if hasattr(self, "_connection"):
            await self._connection.close()
        if self._server:
            await self._server.stop()

    async def _ask(self, route: str) -> Any:
        return await asyncio.wait_for(self._connection.call(route), _ANSWER_SECONDS)

    async def _loaded(self) -> None:
        while not (self._server and self._server.exited.is_set()):
            try:
                return await self._ask("/health")
            except LlamaError as error:
                if error.status != _LOADING:
                    raise
            except (aiohttp.ClientError, TimeoutError):
                if not self._server:
                    raise
            await asyncio.sleep(0.05)
        raise StartupError(self._server.cause_of_exit)

    async def _watch(self) -> None:
        if self._server:
            await self._server.exited.wait()
            log.error(self._server.cause_of_exit)
        missed = 0
        while not self._server and missed < _MISSED_POLLS:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._ask("/health")
                missed = 0
            except (aiohttp.ClientError, LlamaError, ValueError):
                missed += 1
            except TimeoutError:
                continue  # when it is busy, a poll waits behind the requests
        self._lose()

    def _lose(self) -> None:
        self._streams.lose()
        self._lost.set()
        for request_id in list(self._choices):
            self._obey(Cancel(request_id, None))

    def _obey(self, command: Add | Cancel) -> None:
        match command:
            case Add(request_id, TokenRequest() as request):
                self._unread.add(request_id)
                runs = {index: asyncio.create_task(self._run(request_id, request, index)) for index in request.choices}
                self._choices[request_id] = runs
            case Cancel(request_id, None):
                self._unread.discard(request_id)
                for task in self._choices.pop(request_id).values():
                    task.cancel()
            case Cancel(request_id, int(index)):
                self._choices[request_id][index].cancel()

    async def _run(self, request_id: int, request: TokenRequest, index: int) -> None:
        calls = Completions(self._connection, self._vocabulary.pieces, self._gaps, request, index)
        try:
            constraint = None
            if request.grammar or request.thought_budget:
                compiling = request.grammar and asyncio.wrap_future(self._grammars.compile(request.grammar))
                compiled = await asyncio.shield(compiling) if compiling else None  # other requests may share it
                constraint = self._grammars.constraint(compiled, request.thought_budget)
            async with aclosing(Choice(index, request, calls, constraint, self._vocabulary.size).events()) as events:
                async for event in events:
                    if request_id in self._unread:
                        self._unread.remove(request_id)
                        self._streams.deliver(Stepped([(request_id, PromptRead(calls.cached_tokens or 0))]))
                    self._streams.deliver(Stepped([(request_id, event)]))
        except Exception as error:
            if isinstance(error, aiohttp.ClientError):  # if the server has died, that cancels this task
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._lost.wait(), _POLL_SECONDS * (_MISSED_POLLS + 2))
            failed = TokenMade(index, None, finish="error", error=f"llama-server: {error!r}")
            self._streams.deliver(Stepped([(request_id, failed)]))


def _check(options: EngineOptions) -> None:
    mode, known = ("--llama-url", _FOR_RUNNING) if options.llama_url else ("--engine llama.cpp", _FOR_OWN)
    if not is_gguf(options.path):
        raise StartupError(f"{mode} needs a GGUF file as the model, for its tokenizer and template.")
    defaults = EngineOptions(path=options.path)
    for name in (field.name for field in fields(options) if field.name not in known):
        if (value := getattr(options, name)) and value != getattr(defaults, name):
            flag = name.replace("_bytes", "_size").replace("llama_args", "llama_arg").replace("_", "-")
            raise StartupError(f"--{flag} does not go with {mode}. Leave it out.")
