"""/tokenize, /detokenize and /tokenizer_info."""

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Body, Int32, JsonObject
from tokenport_gateway.core.chat import template_variables
from tokenport_gateway.core.errors import invalid, unsupported
from tokenport_gateway.core.models import find_model
from tokenport_gateway.core.refusals import TOKENIZING_FIELDS
from tokenport_gateway.core.routes import Context
from tokenport_gateway.openai.messages import CHAT_PARAMS, FunctionTool, Message, conversation


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None  # llama.cpp's name for it
    messages: str | list[Message] | None = None
    tools: list[FunctionTool] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: str | None = None

    example = {"prompt": "Hello, world"}
    refused = TOKENIZING_FIELDS

    def params(self) -> dict[str, str]:
        return CHAT_PARAMS


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Int32]

    example = {"tokens": [100, 101]}
    refused = {"skip_special_tokens": (False,)}

    def params(self) -> dict[str, str]:
        return {r"token_ids(.*)": r"tokens\1"}


async def tokenize(body: TokenizeBody, context: Context) -> JsonObject:
    """Return the token ids of a text, or of a conversation as a chat completion renders it."""
    request = await context.prepare(lambda: _tokenize_request(body))
    tokens = list((await context.pool.call("Tokenize", request)).token_ids)
    return {"tokens": tokens, "count": len(tokens)}


def _tokenize_request(body: TokenizeBody) -> pb.TokenizeRequest:
    if (body.prompt is None) == (body.messages is None):
        raise invalid("prompt", "give either prompt or messages.")
    special = body.add_special if body.add_special_tokens is None else body.add_special_tokens
    request = pb.TokenizeRequest(model=body.model, prompt=body.prompt)
    if special is not None:
        request.add_special_tokens = special
    if body.messages is not None:
        variables = template_variables(body.chat_template_kwargs, body.reasoning_effort)
        go_on = body.continue_final_message
        if body.add_generation_prompt is False and not go_on:
            raise unsupported("add_generation_prompt", "it can be false only with continue_final_message.")
        chat = conversation(body.messages, body.tools, chat_template_kwargs=variables, continue_final_message=go_on)
        request.chat.CopyFrom(chat)
    return request


async def detokenize(body: DetokenizeBody, context: Context) -> JsonObject:
    """Return the text of token ids."""
    request = await context.prepare(lambda: pb.DetokenizeRequest(model=body.model, token_ids=body.tokens))
    response = await context.pool.call("Detokenize", request)
    return {"prompt": response.text}


async def describe(body: Body, context: Context) -> JsonObject:
    """Describe the tokenizer of the model that ?model= names, or of the default one."""
    await context.pool.call("Detokenize", pb.DetokenizeRequest(model=body.model))  # any call loads the model
    model = await find_model(context.pool, body.model)
    names = ("bos_token", "eos_token", "pad_token", "chat_template")
    texts = {name: getattr(model.tokenizer, name) or None for name in names}
    return texts | {"vocab_size": model.tokenizer.vocab_size, "model_max_length": model.context_length}
