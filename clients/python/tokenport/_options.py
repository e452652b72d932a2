"""What a caller passes in. The comments in inference.proto give each option's range and default."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Required, Self, TypedDict


class ToolCall(TypedDict):
    """A call that an assistant turn made. `arguments` is JSON text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Image:
    """A picture among a message's content: the bytes of a PNG, JPEG, WebP or GIF file, or a `url` for the server."""

    data: bytes = field(default=b"", repr=False)
    url: str = ""
    name: str = ""  # what a refusal calls it

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        return cls(Path(path).read_bytes(), name=Path(path).name.encode(errors="replace").decode())


class Message(TypedDict, total=False):
    """One turn of a conversation."""

    role: Required[Literal["system", "user", "assistant", "tool"]]
    content: str | Sequence[str | Image] | None
    name: str
    tool_calls: Sequence[ToolCall]
    tool_call_id: str
    reasoning: str


class Tool(TypedDict, total=False):
    """A function that the model may call. `parameters` is a JSON Schema, or a class."""

    name: Required[str]
    description: str
    parameters: Mapping[str, Any] | type
    strict: bool


class _SharedOptions(TypedDict, total=False):
    model: str | None
    max_tokens: int | None
    min_tokens: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    penalty_window: int | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: int | None
    processed_logprobs: bool | None
    prompt_logprobs: int | None
    echo: bool | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    thinking_budget: int | None
    request_id: str | None
    priority: int | None
    tenant: str | None
    cache_salt: str | None
    # The form of the answer: at most one of the next four.
    json_schema: Mapping[str, Any] | type | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    strict: bool | None


class GenerateOptions(_SharedOptions, total=False):
    """The keywords of `generate`. One that is absent or None takes the model's default."""

    suffix: str | None


class ChatOptions(_SharedOptions, total=False):
    """The keywords of `chat`. One that is absent or None takes the model's default.

    A function among `tools` is described by its name, docstring and annotations. `tool_name` names the one tool
    that must be called.
    """

    continue_final_message: bool | None
    tools: Sequence[Tool | Callable[..., Any]] | None
    tool_choice: Literal["auto", "none", "required"] | None
    tool_name: str | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
