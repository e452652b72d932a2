"""OpenAI's messages and tools, as a protobuf chat."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import JsonObject
from tokenport_gateway.core.chat import (
    ROLES,
    TOOL_MODES,
    Content,
    Role,
    ToolMode,
    allow_only,
    arguments_text,
    check_is_function,
    content_parts,
    required,
    tool,
)
from tokenport_gateway.core.errors import unsupported
from tokenport_gateway.core.images import image_in_base64

# Paths into a protobuf chat, and what OpenAI's request calls them.
CHAT_PARAMS = {
    r"chat|input": "messages",
    r"chat\.tool_name": "tool_choice",
    r"chat\.(tools\[\d+\]|messages.*tool_calls\[\d+\])\.(name|arguments|parameters|strict)": r"\1.function.\2",
    r"chat\.(.*)": r"\1",
}


class CalledFunction(msgspec.Struct):
    name: str
    arguments: Any = None


class ToolCall(msgspec.Struct):
    function: CalledFunction
    id: str | None = None


class Message(msgspec.Struct):
    role: Role
    content: Content = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None  # Ollama's name for it
    refusal: str | None = None
    audio: Any = None
    images: list[str] | None = None  # Ollama's, in base64
    function_call: Any = None


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class FunctionTool(msgspec.Struct):
    type: str | None = None
    function: Function | None = None


class AllowedTools(msgspec.Struct):
    tools: list[FunctionTool]
    mode: ToolMode | None = None


class ToolChoice(FunctionTool):
    allowed_tools: AllowedTools | None = None


def conversation(messages: str | Sequence[Message], tools: Sequence[FunctionTool] | None, **fields: Any) -> pb.Chat:
    turns = [Message("user", messages)] if isinstance(messages, str) else messages
    functions = [_function(each, f"tools[{i}]") for i, each in enumerate(tools or ())]
    return pb.Chat(
        messages=[_message(turn, f"messages[{i}]") for i, turn in enumerate(turns)],
        tools=[tool(f.name, f.description, f.parameters, f.strict) for f in functions],
        **fields,
    )


def choose_tools(chat: pb.Chat, choice: ToolMode | ToolChoice) -> None:
    if isinstance(choice, str):
        chat.tool_choice = TOOL_MODES[choice]
    elif allowed := choice.allowed_tools:
        paths = (f"tool_choice.allowed_tools.tools[{i}]" for i in range(len(allowed.tools)))
        allow_only(chat, allowed.mode, [function.name for function in map(_function, allowed.tools, paths)])
    else:
        chat.tool_choice, chat.tool_name = pb.TOOL_CHOICE_NAMED, _function(choice, "tool_choice").name


def _function(given: FunctionTool, path: str) -> Function:
    check_is_function("function" if given.type is None else given.type, path)
    return required(given.function, f"{path}.function")


def _message(message: Message, path: str) -> pb.Message:
    for name in ("audio", "function_call"):
        if getattr(message, name):
            raise unsupported(f"{path}.{name}", "a message may hold only text, images and tool_calls.")
    images = [image_in_base64(text, f"{path}.images[{i}]") for i, text in enumerate(message.images or ())]
    return pb.Message(
        role=ROLES[message.role],
        content=images
        + content_parts(message.refusal if message.content is None else message.content, f"{path}.content"),
        name=message.name,
        tool_calls=[_call(call) for call in message.tool_calls or ()],
        tool_call_id=message.tool_call_id,
        reasoning=message.reasoning_content or message.reasoning or message.thinking,
    )


def _call(call: ToolCall) -> pb.ToolCall:
    return pb.ToolCall(id=call.id, name=call.function.name, arguments=arguments_text(call.function.arguments))
