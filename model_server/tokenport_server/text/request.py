"""A request for an answer, whatever protocol it came by."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenport_server.images.layouts import Grid
from tokenport_server.text.formats.description import Call
from tokenport_server.text.grammar import OutputFormat
from tokenport_server.text.resume import Resume
from tokenport_server.text.tools.offer import Offer

Role = Literal["system", "user", "assistant", "tool"]
# Where an image stands in a message's text, with its number in the chat. No caller's text has half of a surrogate pair.
IMAGE_MARK = re.compile("\ud801([0-9]+)\ud802")


def image_mark(number: int) -> str:
    return f"\ud801{number}\ud802"


@dataclass(frozen=True)
class Image:
    """A file that decodes, and that the request's model can take."""

    data: bytes
    digest: bytes
    grid: Grid


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    name: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # the call that a tool's turn answers


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]  # at least one
    continue_final_message: bool = False
    offer: Offer | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    images: tuple[Image, ...] = ()


Prompt = str | Chat | list[int]


@dataclass(frozen=True, kw_only=True)
class Request:
    """Valid in all that does not depend on the model."""

    id: str
    prompt: Prompt
    seed: int
    tenant: bytes = b""
    cache_salt: str = ""  # divides the tenant's prefix cache
    priority: int = 0
    settings: Mapping[str, float] = field(default_factory=dict)  # those of `settings.RULES` that the caller gave
    n: int = 1
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    processed_logprobs: bool = False
    echo: bool = False
    prompt_logprobs: int | None = None  # of the echo
    suffix: str = ""  # with a prompt of text
    add_special_tokens: bool | None = None  # by default, only to a prompt of text
    skip_special_tokens: bool = True
    output_format: OutputFormat | None = None
    thinking_budget: int | None = None
    resume: Resume | None = None
