"""A loaded model as callers see it: requests in, answer events out."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tokenport_server.backends.contract import Backend, TokenStream
from tokenport_server.engine.messages import Sampling, TokenRequest
from tokenport_server.errors import Reason, RequestError
from tokenport_server.images.layouts import Layout
from tokenport_server.options import EngineInfo
from tokenport_server.text.answer import Answer, AnswerEvent, Delta
from tokenport_server.text.children import Children
from tokenport_server.text.formats.shape import Shape
from tokenport_server.text.images import ImageWriter
from tokenport_server.text.infill import Infill
from tokenport_server.text.lark import Grammar
from tokenport_server.text.request import Chat, Prompt, Request
from tokenport_server.text.resume import Resume
from tokenport_server.text.schema_check import SchemaCheck, Validators
from tokenport_server.text.settings import with_defaults
from tokenport_server.text.template import ChatTemplate
from tokenport_server.text.tokenizer import Tokenizer
from tokenport_server.text.trial import Trials, trial_processes

# In one text: tokenizing takes about a hundred times its size in memory.
MOST_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class Job:
    """A request that this model can answer."""

    request: Request
    tokens: TokenRequest
    answer: Answer
    grammar: Grammar | None  # yet to be tried
    hidden_tokens: frozenset[int]  # the control tokens that the answer's text leaves out
    check: SchemaCheck | None


class Generation:
    """A job that is running. Always close it."""

    def __init__(self, job: Job, stream: TokenStream) -> None:
        self._answer = job.answer
        self._check = job.check
        self._stream = stream
        self._mismatch: RequestError | None = None

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[AnswerEvent]:
        if self._mismatch:
            raise self._mismatch
        if self._answer.done:
            raise StopAsyncIteration
        events = self._answer.fold(await self._stream.read() if self._answer.needs_tokens else [])
        for event in events:
            if isinstance(event, Delta) and event.finish in ("stop", "tool_calls"):
                self._stream.stop(event.index)  # the engine knows nothing of stop strings
        if self._check:
            deltas = [event for event in events if isinstance(event, Delta)]
            try:
                await self._check.follow(deltas)
            except RequestError as error:  # the last text still goes out, and the error takes the place of the end
                self._mismatch = error
                return [replace(delta, finish=None, stop_string="") for delta in deltas]
        return events

    def close(self) -> None:
        self._stream.close()


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """`try_grammar` and `generate` belong to the event loop. The other methods are pure, and may run in any thread."""

    name: str
    backend: Backend
    info: EngineInfo
    tokenizer: Tokenizer
    template: ChatTemplate
    end_tokens: frozenset[int]
    defaults: Mapping[str, Any]  # from `generation_defaults`
    fingerprint: str
    adapter: str = ""  # the digest of its LoRA, where it shares its backend with a parent
    layout: Layout | None = None  # of images, if it takes them
    created: int = field(default_factory=lambda: int(time.time()))
    trial_children: Children = field(default_factory=trial_processes)  # a field, so that its LoRAs share them

    @cached_property
    def _infill(self) -> Infill | None:
        return Infill.detect(self.tokenizer)

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self.template.markers.tokens, self.tokenizer.size, self.trial_children)

    @cached_property
    def _validators(self) -> Validators:
        return Validators()

    @property
    def vocab_size(self) -> int:
        """Ids below this are known to both the model and its tokenizer."""
        return min(self.info.vocab_size, self.tokenizer.size)

    def prepare(self, request: Request) -> Job:
        """Tokenize the prompt, fill in the defaults, and refuse what this model cannot take."""
        _check_ids(request.stop_token_ids, self.vocab_size, "stop_token_ids")
        _check_ids(request.logit_bias, self.vocab_size, "logit_bias")
        resume = request.resume
        images = self._image_writer(request.prompt, resume.prompt if resume else ())
        # A resumed chat is rendered again only to learn the order of its images.
        prompt = self._prompt_ids(request, images) if images or not resume else []
        prompt = self._resumed_prompt(resume) if resume else prompt

        request = with_defaults(request, self.defaults, len(prompt), self.info.context_length)
        settings: dict[str, Any] = dict(request.settings)
        max_tokens = settings.pop("max_tokens")
        is_chat = isinstance(request.prompt, Chat)
        if not 0 < settings.get("top_k", 0) < self.vocab_size:
            settings["top_k"] = 0
        shape = self._shape(request, prompt)
        grammar = shape.grammar()
        end_tokens = self.end_tokens
        if not is_chat and self._infill and self._infill.is_asked_by(prompt):
            end_tokens |= self._infill.end_tokens
        stop_tokens = request.stop_token_ids if request.ignore_eos else request.stop_token_ids | end_tokens
        if request.min_tokens and all(token in stop_tokens for token in range(self.vocab_size)):
            raise RequestError("Every token is a stop token, so min_tokens cannot be reached.", "stop_token_ids")
        score_prompt = request.prompt_logprobs is not None and not (resume and resume.echoed)
        counts = request.logprobs, request.prompt_logprobs if score_prompt else None
        tokens = TokenRequest(
            prompt=prompt,
            images=images.locate(prompt, "resume.prompt_token_ids" if resume else "chat.messages") if images else (),
            max_tokens=max_tokens,
            min_tokens=request.min_tokens,
            sampling=Sampling(seed=request.seed, logit_bias=request.logit_bias, **settings),
            choices=resume.open_choices() if resume else {index: [] for index in range(request.n)},
            stop_tokens=stop_tokens,
            tenant=request.tenant,
            cache_salt=request.tenant + (f":{request.cache_salt}".encode() if request.cache_salt else b""),
            priority=request.priority,
            logprobs=max((count for count in counts if count is not None), default=None),
            score_prompt=score_prompt,
            processed_logprobs=request.processed_logprobs,
            adapter=self.adapter,
            grammar=grammar.text if grammar else "",
            json_schema=shape.bare_schema,
            thought_budget=shape.budget(request.thinking_budget, self.tokenizer),
        )
        end_strings = (*self.defaults.get("stop_strings", ()), *(self.template.end_strings if is_chat else ()))
        answer = Answer(request, prompt, self.tokenizer, () if request.ignore_eos or shape.form else end_strings, shape)
        if resume:
            resume.check_request(request.echo, max_tokens)
            answer.replay(resume, tokens.stop_tokens)
        controls = self.tokenizer.control_tokens
        hidden = controls if request.skip_special_tokens else controls & stop_tokens
        return Job(request, tokens, answer, grammar, hidden, SchemaCheck.of(request, answer.replayed, self._validators))

    async def try_grammar(self, job: Job) -> None:
        """Refuse a job whose grammar the engine could not compile, or whose answer could not be checked."""
        if job.grammar:
            await self._trials.check(job.grammar, "output_format" if job.request.output_format else "chat.tools")
        if job.check:
            await job.check.try_form()

    def generate(self, job: Job) -> Generation:
        return Generation(job, self.backend.generate(job.tokens))

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None = None) -> list[int]:
        """By default a text gets BOS, and a chat has only what its template writes."""
        return self._tokenize(prompt, add_special_tokens, self._image_writer(prompt))

    def detokenize(self, ids: list[int]) -> str:
        _check_ids(ids, self.tokenizer.size, "token_ids")
        return self.tokenizer.decode(ids)

    def _image_writer(self, prompt: Prompt, resumed: Collection[int] = ()) -> ImageWriter | None:
        """A `resumed` prompt may have the tokens of images that this replica has skipped, and must then be refused."""
        if self.layout and isinstance(prompt, Chat) and (prompt.images or self.layout.token in resumed):
            return ImageWriter(self.layout, self.tokenizer, prompt.images)
        return None

    def _tokenize(self, prompt: str | Chat, add_special_tokens: bool | None, images: ImageWriter | None) -> list[int]:
        limit = max(MOST_CHARACTERS, self.info.context_length * self.tokenizer.longest_piece)
        if (size := _characters(prompt) + _optional_characters(prompt)) > limit:
            raise RequestError(f"The text has {size:,} characters; the limit is {limit:,}.", _field(prompt))
        ids = self.template.encode(prompt, images) if isinstance(prompt, Chat) else self.tokenizer.encode(prompt)
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)
        return self.tokenizer.with_bos(ids) if add_special_tokens else ids

    def _shape(self, request: Request, prompt: list[int]) -> Shape:
        if isinstance(request.prompt, Chat):
            return self.template.shape(request.prompt, request.output_format, prompt)
        return Shape(self.template.markers, request.output_format)

    def _resumed_prompt(self, resume: Resume) -> list[int]:
        resume.check_model(self.fingerprint)
        name, context = "resume.prompt_token_ids", self.info.context_length
        if not 0 < len(resume.prompt) <= context:
            raise RequestError(f"{name} has {len(resume.prompt):,} tokens; this model takes 1 to {context:,}.", name)
        _check_ids(resume.prompt, self.vocab_size, name)
        for index, made in enumerate(resume.choices):
            _check_ids(made.tokens, self.vocab_size, f"resume.choices[{index}]")
        return resume.prompt

    def _prompt_ids(self, request: Request, images: ImageWriter | None) -> list[int]:
        prompt, context = request.prompt, self.info.context_length
        if isinstance(prompt, list):
            ids = prompt
        elif (fewest := (_characters(prompt) + len(request.suffix)) // self.tokenizer.longest_piece) > context:
            raise _too_long(f"The prompt has at least {fewest:,} tokens; this model takes {context:,}.", prompt)
        elif request.suffix and isinstance(prompt, str):
            if self._infill is None:
                raise RequestError("suffix needs a model with fill-in-the-middle tokens.", "suffix", Reason.UNSUPPORTED)
            ids = self._infill.encode(prompt, request.suffix, with_bos=request.add_special_tokens is not False)
        else:
            ids = self._tokenize(prompt, request.add_special_tokens, images)
        if len(ids) > context:
            raise _too_long(f"The prompt has {len(ids):,} tokens; this model takes {context:,}.", prompt)
        if len(ids) == context and not request.echo:
            raise _too_long(
                f"The prompt has {len(ids):,} tokens; this model takes {context:,} with the answer.", prompt
            )
        if not ids:
            raise RequestError("The prompt is empty.", _field(prompt))
        _check_ids(ids, self.vocab_size, _field(prompt))
        return ids


def _field(prompt: Prompt) -> str:
    return "chat.messages" if isinstance(prompt, Chat) else "prompt" if isinstance(prompt, str) else "token_ids"


def _characters(prompt: str | Chat) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    calls = (call for message in prompt.messages for call in message.calls)
    return sum(len(message.text) for message in prompt.messages) + sum(len(str(call.arguments)) for call in calls)


def _optional_characters(prompt: str | Chat) -> int:
    """Those that a template may leave out, so that they tell nothing of whether a prompt fits."""
    messages = () if isinstance(prompt, str) else prompt.messages
    calls = sum(len(call.id) + len(call.name) for message in messages for call in message.calls)
    return calls + sum(len(message.reasoning) + len(message.call_id) + len(message.name) for message in messages)


def _too_long(message: str, prompt: Prompt) -> RequestError:
    return RequestError(message, _field(prompt), Reason.CONTEXT_LENGTH_EXCEEDED)


def _check_ids(ids: Collection[int], size: int, name: str) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < size:
            raise RequestError(f"{name} has the token id {token}; this model's ids are 0 to {size - 1}.", name)
