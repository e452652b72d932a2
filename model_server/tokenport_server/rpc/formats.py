"""The parts of a protobuf request that are about tools and output formats."""

from typing import Any

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import RequestError
from tokenport_server.text import schemas
from tokenport_server.text.formats.description import Call
from tokenport_server.text.grammar import OutputFormat
from tokenport_server.text.tools.offer import Offer, ToolChoice, ToolText, read_offer

_CHOICES: dict[int, ToolChoice] = {
    pb.TOOL_CHOICE_UNSPECIFIED: "auto",
    pb.TOOL_CHOICE_AUTO: "auto",
    pb.TOOL_CHOICE_NONE: "none",
    pb.TOOL_CHOICE_REQUIRED: "required",
    pb.TOOL_CHOICE_NAMED: "named",
}


def read_output_format(form: pb.OutputFormat) -> OutputFormat | None:
    kind: Any = form.WhichOneof("format")
    if kind is None:
        return None
    return OutputFormat(kind, tuple(form.choices.values) if kind == "choices" else (getattr(form, kind),), form.strict)


def read_tools(chat: pb.Chat) -> Offer | None:
    if chat.tool_choice not in _CHOICES:
        raise RequestError("chat.tool_choice must be auto, none, required or named.", "chat.tool_choice")
    texts = [_tool_text(tool) for tool in chat.tools]
    parallel = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
    return read_offer(texts, _CHOICES[chat.tool_choice], chat.tool_name, parallel)


def _tool_text(tool: pb.Tool) -> ToolText:
    regex = tool.input_regex if tool.HasField("input_regex") else None
    grammar = tool.input_grammar if tool.HasField("input_grammar") else None
    return ToolText(tool.name, tool.description, tool.parameters, tool.strict, regex, grammar, tool.unlisted)


def read_calls(message: pb.Message, path: str) -> tuple[Call, ...]:
    if message.tool_calls and message.role != pb.ROLE_ASSISTANT:
        raise RequestError("Only an assistant's turn can have tool calls.", f"{path}tool_calls")
    return tuple(Call(call.id, call.name, _past_arguments(call.arguments)) for call in message.tool_calls)


def _past_arguments(text: str) -> dict[str, Any]:
    """Agents send back a call that was cut or malformed, for the model to try again. Templates need an object."""
    try:
        return schemas.read_object(text, "arguments")
    except RequestError:
        return {} if text.strip() in ("", "null") else {"invalid_arguments": text}


def read_variables(chat: pb.Chat) -> dict[str, Any]:
    if not chat.chat_template_kwargs:
        return {}
    return schemas.read_object(chat.chat_template_kwargs, "chat.chat_template_kwargs")
