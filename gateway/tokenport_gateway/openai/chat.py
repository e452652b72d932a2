"""/v1/chat/completions."""

from collections.abc import Sequence

import msgspec

from tokenport._results import FINISH_REASONS
from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Int32, JsonObject
from tokenport_gateway.core.chat import ToolMode, template_variables
from tokenport_gateway.core.errors import unsupported
from tokenport_gateway.core.relay import Streamed
from tokenport_gateway.core.routes import Context
from tokenport_gateway.openai.logprobs import all_token_entries, token_entries
from tokenport_gateway.openai.messages import CHAT_PARAMS, FunctionTool, Message, ToolChoice, choose_tools, conversation
from tokenport_gateway.openai.shared import ChoicesBody, ChunkEncoder, envelope, usage_json


class Reasoning(msgspec.Struct):
    effort: str | None = None


class ChatBody(ChoicesBody, kw_only=True):
    messages: str | list[Message]
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: ToolMode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning: Reasoning | None = None

    example = {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 64}
    refused = {
        **ChoicesBody.refused,
        "audio": (),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": ([], ["text"]),
        "raw": (False,),
        "web_search_options": (),
    }

    def params(self) -> dict[str, str]:
        return super().params() | CHAT_PARAMS | {"logprobs": "top_logprobs"}


async def answer(body: ChatBody, context: Context) -> JsonObject | Streamed:
    """Answer a conversation, whole or as a stream."""
    scored = bool(body.top_logprobs if body.logprobs is None else body.logprobs)
    request = await context.prepare(lambda: _generation(body, scored, context.request_id))
    reply_id = f"chatcmpl-{context.request_id}"
    if body.stream:
        return Streamed([request], _Chunks(reply_id, body))
    response = await context.pool.generate(request)
    return envelope(reply_id, "chat.completion", response.accepted) | {
        "choices": (await _whole_choice(choice, scored) | body.token_fields(choice) for choice in response.choices),
        "usage": usage_json(response.usage),
        **await body.prompt_fields(response),
    }


def _generation(body: ChatBody, scored: bool, request_id: str) -> pb.GenerateRequest:
    if body.add_generation_prompt is False and not body.continue_final_message:
        raise unsupported("add_generation_prompt", "it can be false only with continue_final_message.")
    chat = conversation(
        body.messages,
        body.tools,
        parallel_tool_calls=body.parallel_tool_calls,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=template_variables(
            body.chat_template_kwargs, body.reasoning.effort if body.reasoning else None
        ),
    )
    if body.tool_choice:
        choose_tools(chat, body.tool_choice)
    return body.request(chat=chat, logprobs=(body.top_logprobs or 0) if scored else None, request_id=request_id)


async def _whole_choice(choice: pb.Choice, scored: bool) -> JsonObject:
    content = choice.text or (None if choice.tool_calls else "")
    message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
    if choice.reasoning:
        message["reasoning_content"] = message["reasoning"] = choice.reasoning
    if choice.tool_calls:
        message["tool_calls"] = [_call(call) for call in choice.tool_calls]
    return {
        "index": choice.index,
        "message": message,
        "logprobs": _logprobs(await all_token_entries(choice.logprobs)) if scored else None,
        "finish_reason": FINISH_REASONS.get(choice.finish_reason),
    }


def _call(call: pb.ToolCallPart) -> JsonObject:
    if not call.id:  # a later piece of a streamed call
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(entries: Sequence[object]) -> JsonObject:
    return {"content": entries, "refusal": None}


class _Chunks(ChunkEncoder):
    def __init__(self, reply_id: str, body: ChatBody) -> None:
        super().__init__(reply_id, "chat.completion.chunk", body.stream_options)
        self._begun: set[int] = set()
        self._returns_ids = body.return_token_ids

    def begin(self, prompt: int, accepted: pb.Accepted) -> None:
        self._prompt_ids = accepted.prompt_token_ids

    def delta(self, prompt: int, piece: pb.Choice) -> bytes:
        index, finish = piece.index, FINISH_REASONS.get(piece.finish_reason)
        delta: JsonObject = {}
        is_first = not self._begun
        if index not in self._begun:  # the role waits for the first token, since benchmarks time the first chunk
            self._begun.add(index)
            delta = {"role": "assistant", "content": ""}
        if text := piece.text:
            delta["content"] = text
        if reasoning := piece.reasoning:
            delta["reasoning_content"] = delta["reasoning"] = reasoning
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in piece.tool_calls]
        logprobs = _logprobs(token_entries(piece.logprobs)) if piece.logprobs else None
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
        if self._returns_ids:
            beside = b',"prompt_token_ids":' + msgspec.json.encode(list(self._prompt_ids)) if is_first else b""
            return self.chunk(choice | {"token_ids": list(piece.token_ids)}, beside)
        return self.chunk(choice) if delta or finish or logprobs else b""
