"""What a caller gets back, and how it is read from protobuf."""

from dataclasses import dataclass, field
from typing import Literal

from tokenport._options import Message, ToolCall
from tokenport.v1 import inference_pb2 as pb

FinishReason = Literal["stop", "length", "tool_calls"]
FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_STATES = {number: name.removeprefix("MODEL_STATE_").lower() for name, number in pb.ModelState.items() if number}
_KINDS: dict[int, str] = {
    pb.MODEL_KIND_GENERATION: "generation",
    pb.MODEL_KIND_EMBEDDING: "embedding",
    pb.MODEL_KIND_RERANKING: "reranking",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenLogprob:
    """A token's bytes and how likely the model found it. A prompt's first token has no logprob."""

    token_id: int
    token: bytes
    logprob: float | None
    alternatives: list["TokenLogprob"]


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCallPart:
    """A tool call, or in a stream its next piece: only the first has `id` and `name`. `arguments` is JSON text."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Choice:
    """One answer, or in a stream its next piece: only the last has a `finish_reason`."""

    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCallPart]
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None
    stop_string: str | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Echo:
    """The prompt, sent back."""

    text: str
    logprobs: list[TokenLogprob]


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage:
    """The tokens read and made. The cached ones are among the former, and the reasoning ones among the latter."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Answer:
    """A whole answer. `fingerprint` names the weights that made it."""

    request_id: str
    model: str
    seed: int
    choices: list[Choice]
    echo: Echo | None
    usage: Usage
    fingerprint: str = ""
    prompt_token_ids: list[int] = field(default_factory=list, repr=False)

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text

    @property
    def tool_calls(self) -> list[ToolCallPart]:
        """The first choice's calls."""
        return self.choices[0].tool_calls

    @property
    def message(self) -> Message:
        """The first choice as a turn, to append to the conversation."""
        first = self.choices[0]
        calls = [ToolCall(id=call.id, name=call.name, arguments=call.arguments) for call in first.tool_calls]
        return Message(role="assistant", content=first.text, reasoning=first.reasoning, tool_calls=calls)


@dataclass(frozen=True, kw_only=True, slots=True)
class Model:
    """A served model. `kind` is "generation", "embedding" or "reranking"."""

    name: str
    state: str  # "unloaded", "loading", "loaded", "unloading", "failed" or "asleep"; only a loaded model tells the rest
    kind: str
    context_length: int
    device: str
    dtype: str
    quantization: str = ""
    parent: str = ""  # of a LoRA
    takes_images: bool = False
    fingerprint: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class RankedDocument:
    """A document's position in the request, and its score. Higher is more relevant."""

    index: int
    score: float


def answer(response: pb.GenerateResponse) -> Answer:
    return Answer(
        request_id=response.accepted.request_id,
        model=response.accepted.model,
        seed=response.accepted.seed,
        choices=[choice(each) for each in response.choices],
        echo=echo(response.echo) if response.HasField("echo") else None,
        usage=usage(response.usage),
        fingerprint=response.accepted.fingerprint,
        prompt_token_ids=list(response.accepted.prompt_token_ids),
    )


def choice(made: pb.Choice) -> Choice:
    return Choice(
        index=made.index,
        text=made.text,
        reasoning=made.reasoning,
        tool_calls=[ToolCallPart(index=c.index, id=c.id, name=c.name, arguments=c.arguments) for c in made.tool_calls],
        token_ids=list(made.token_ids),
        logprobs=[_logprob(entry) for entry in made.logprobs],
        finish_reason=FINISH_REASONS.get(made.finish_reason),
        stop_string=made.stop_string or None,
    )


def echo(prompt: pb.Echo) -> Echo:
    return Echo(text=prompt.text, logprobs=[_logprob(entry) for entry in prompt.logprobs])


def usage(counts: pb.Usage) -> Usage:
    return Usage(
        prompt_tokens=counts.prompt_tokens,
        completion_tokens=counts.completion_tokens,
        cached_tokens=counts.cached_tokens,
        reasoning_tokens=counts.reasoning_tokens,
    )


def model(m: pb.Model) -> Model:
    return Model(
        name=m.name,
        state=_STATES.get(m.state, ""),
        kind=_KINDS.get(m.kind, ""),
        context_length=m.context_length,
        device=m.device,
        dtype=m.dtype,
        quantization=m.quantization,
        parent=m.parent,
        takes_images=m.takes_images,
        fingerprint=m.fingerprint,
    )


def vectors(response: pb.EmbedResponse) -> list[list[float]]:
    return [list(embedding.values) for embedding in response.embeddings]


def ranking(response: pb.RerankResponse) -> list[RankedDocument]:
    return [RankedDocument(index=result.index, score=result.score) for result in response.results]


def _logprob(entry: pb.TokenLogprob) -> TokenLogprob:
    return TokenLogprob(
        token_id=entry.token_id,
        token=entry.token,
        logprob=entry.logprob if entry.HasField("logprob") else None,
        alternatives=[_logprob(other) for other in entry.alternatives],
    )
