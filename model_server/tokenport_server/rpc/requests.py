"""Protobuf requests to validated ones. Their sizes have been checked, and the model checks the rest."""

import secrets
import uuid
from itertools import groupby
from typing import cast

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import Reason, RequestError
from tokenport_server.rpc import formats
from tokenport_server.rpc.images import Images
from tokenport_server.text.request import IMAGE_MARK, Chat, Image, Message, Prompt, Request, Role, image_mark
from tokenport_server.text.resume import Made, Resume
from tokenport_server.text.settings import RULES, Range

_LOGPROBS = Range(0, 20, whole=True)
_TOKEN_COUNT = Range(0, whole=True)
_BIAS = Range(-100, 100)

_ROLES: dict[int, Role] = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
}


def read_generate(request: pb.GenerateRequest, tenant: bytes, images: Images | None = None) -> Request:
    settings = {name: getattr(request, name) for name in RULES if request.HasField(name)}
    for name, value in settings.items():
        RULES[name].check(name, value)
    _LOGPROBS.check("logprobs", request.logprobs)
    _LOGPROBS.check("prompt_logprobs", request.prompt_logprobs)
    _TOKEN_COUNT.check("min_tokens", request.min_tokens)
    _TOKEN_COUNT.check("thinking_budget", request.thinking_budget)
    if request.suffix and (request.echo or not request.HasField("prompt")):
        raise RequestError("suffix needs a prompt of text, without echo.", "suffix", Reason.UNSUPPORTED)
    for bias in request.logit_bias.values():
        _BIAS.check("logit_bias", bias)
    logprobs = request.logprobs if request.HasField("logprobs") else None
    echo = request.echo or request.HasField("prompt_logprobs")
    prompt_logprobs = request.prompt_logprobs if request.HasField("prompt_logprobs") else logprobs if echo else None
    if request.processed_logprobs and logprobs is None:
        raise RequestError("processed_logprobs needs logprobs.", "processed_logprobs")
    if settings.get("max_tokens") == 0 and not echo:
        raise RequestError("max_tokens must be 1 or more, unless echo is set.", "max_tokens")
    if request.min_tokens > settings.get("max_tokens", request.min_tokens):
        raise RequestError(
            f"min_tokens is {request.min_tokens}, above max_tokens ({request.max_tokens}).", "min_tokens"
        )
    return Request(
        id=request.request_id or uuid.uuid4().hex,
        prompt=_read_prompt(request, images),
        seed=request.seed if request.HasField("seed") else secrets.randbits(53),  # survives JSON's doubles
        tenant=tenant,
        cache_salt=request.cache_salt,
        priority=request.priority,
        settings=settings,
        n=request.n or 1,
        min_tokens=request.min_tokens,
        stop=tuple(request.stop),
        stop_token_ids=frozenset(request.stop_token_ids),
        ignore_eos=request.ignore_eos,
        logit_bias=dict(request.logit_bias),
        logprobs=logprobs,
        processed_logprobs=request.processed_logprobs,
        echo=echo,
        prompt_logprobs=prompt_logprobs,
        suffix=request.suffix,
        add_special_tokens=read_add_special_tokens(request),
        skip_special_tokens=request.skip_special_tokens or not request.HasField("skip_special_tokens"),
        output_format=formats.read_output_format(request.output_format),
        thinking_budget=request.thinking_budget if request.HasField("thinking_budget") else None,
        resume=_read_resume(request.resume, request.n or 1) if request.HasField("resume") else None,
    )


def read_text(request: pb.GenerateRequest | pb.TokenizeRequest, images: Images | None = None) -> str | Chat:
    if request.HasField("chat"):
        return _read_chat(request.chat, images or {})
    if request.HasField("prompt"):
        return request.prompt
    raise RequestError("The request has neither a prompt nor a chat.", "prompt")


def read_add_special_tokens(request: pb.GenerateRequest | pb.TokenizeRequest) -> bool | None:
    return request.add_special_tokens if request.HasField("add_special_tokens") else None


def _read_resume(resume: pb.Resume, n: int) -> Resume:
    if len(resume.choices) != n:
        raise RequestError(f"resume.choices has {len(resume.choices):,} entries; n is {n}.", "resume.choices")
    choices = tuple(Made(list(choice.token_ids), choice.finished) for choice in resume.choices)
    prompt = list(resume.prompt_token_ids)
    return Resume(fingerprint=resume.fingerprint, prompt=prompt, choices=choices, echoed=resume.echoed)


def _read_prompt(request: pb.GenerateRequest, images: Images | None) -> Prompt:
    return list(request.token_ids.ids) if request.HasField("token_ids") else read_text(request, images)


def _read_chat(chat: pb.Chat, images: Images) -> Chat:
    if not chat.messages:
        raise RequestError("A chat needs at least one message.", "chat.messages")
    taken = {path: image for path, image in images.items() if isinstance(image, Image)}
    texts = {path: image for path, image in images.items() if isinstance(image, str)}
    texts |= {path: image_mark(number) for number, path in enumerate(taken)}
    messages = tuple(_read_message(turn, f"chat.messages[{at}].", texts) for at, turn in enumerate(chat.messages))
    offer, variables = formats.read_tools(chat), formats.read_variables(chat)
    return Chat(messages, chat.continue_final_message, offer, variables, tuple(taken.values()))


def _read_message(message: pb.Message, path: str, images: dict[str, str]) -> Message:
    """`images` has the text that stands for each, by its path."""
    if message.role not in _ROLES:
        raise RequestError(f"{path}role must be one of {', '.join(_ROLES.values())}.", f"{path}role")
    texts = [
        part.text if part.HasField("text") else images.get(f"{path}content[{index}]")
        for index, part in enumerate(message.content)
    ]
    if None in texts:
        problem = "has a part that is neither text nor an image"
        raise RequestError(f"{path}content {problem}.", f"{path}content", Reason.UNSUPPORTED)
    text = _joined(cast(list[str], texts))
    calls = formats.read_calls(message, path)
    return Message(_ROLES[message.role], text, message.name, message.reasoning, calls, message.tool_call_id)


def _joined(texts: list[str]) -> str:
    """Line breaks go between texts. What goes around an image is its family's business."""
    if len(texts) == 1:
        return texts[0]
    runs = groupby(texts, lambda text: bool(IMAGE_MARK.fullmatch(text)))
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)
