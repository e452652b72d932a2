"""A Messages request, as a protobuf one."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.anthropic.content import ContentBlock, block_parts, parts_of, system_parts
from tokenport_gateway.core.body import Int32, JsonObject, json_text
from tokenport_gateway.core.chat import (
    ROLES,
    TOOL_MODES,
    Content,
    arguments_text,
    required,
    template_variables,
    tool,
    tool_param,
)
from tokenport_gateway.core.errors import unsupported
from tokenport_gateway.core.sampling import SamplingBody, schema_format

_TOOL_MODES = {**TOOL_MODES, "any": pb.TOOL_CHOICE_REQUIRED, "tool": pb.TOOL_CHOICE_NAMED}
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor")  # a type adds a date to these


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class MessagesTool(msgspec.Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class MessagesToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: str
    budget_tokens: Int32 | None = None


class SchemaFormat(msgspec.Struct):
    schema: JsonObject


class OutputConfig(msgspec.Struct):
    format: SchemaFormat | None = None
    effort: str | None = None


class MessagesBody(SamplingBody, kw_only=True):
    messages: list[Turn]
    system: Content = None
    max_tokens: Int32 | None = None
    stop_sequences: list[str] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None
    chat_template_kwargs: JsonObject | None = None

    example = {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 64}
    refused = {**SamplingBody.refused, "mcp_servers": ([],)}

    def offered(self) -> dict[str, MessagesTool]:
        """By their paths. A tool that the vendor's servers would run is left out, unless the choice demands it."""
        tools = {f"tools[{i}]": given for i, given in enumerate(self.tools or ())}
        own = {path: given for path, given in tools.items() if not (given.type or "").startswith(_HOSTED)}
        choice = self.tool_choice or MessagesToolChoice("auto")
        if choice.type == "any" and not own:
            return tools
        return {path: given for path, given in tools.items() if path in own or given.name == choice.name}

    def param(self, field: str) -> str:
        return tool_param(super().param(field), list(self.offered())).replace(".parameters", ".input_schema")

    def formats(self) -> dict[str, pb.OutputFormat]:
        asked = {
            "output_config.format": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        return {name: schema_format(form.schema) for name, form in asked.items() if form} | super().formats()

    def params(self) -> dict[str, str]:
        budget = {"thinking_budget": "thinking.budget_tokens"} if self.thinking else {}
        return {
            **super().params(),
            **budget,
            r"stop(\[.*)?": r"stop_sequences\1",
            r"chat|input|chat\.messages.*|chat\.continue_final_message": "messages",  # turns are numbered differently
            r"chat\.tool_name": "tool_choice",
            r"chat\.(.*)": r"\1",
        }


def generation(body: MessagesBody, request_id: str) -> pb.GenerateRequest:
    return body.request(
        chat=_conversation(body),
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        request_id=request_id,
    )


def _conversation(body: MessagesBody) -> pb.Chat:
    deferred = _deferred(body)
    undescribed = {
        name: json_text({"name": name, "description": given.description, "parameters": given.input_schema})
        for name, given in deferred.items()
    }
    system = system_parts(body.system)
    turns = [pb.Message(role=pb.ROLE_SYSTEM, content=system)] if system else []
    for i, turn in enumerate(body.messages):
        turns += _messages(turn, f"messages[{i}].content", undescribed)
    if turns and turns[-1].role == pb.ROLE_ASSISTANT and _is_blank(turns[-1]):
        turns.pop()  # continuing it would trim the end of the template's own heading
    variables = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    effort = body.output_config.effort if body.output_config else None
    chat = pb.Chat(
        messages=turns,
        continue_final_message=bool(turns) and turns[-1].role == pb.ROLE_ASSISTANT and not turns[-1].tool_calls,
        tools=[_tool(given, path, given.name in deferred) for path, given in body.offered().items()],
        chat_template_kwargs=template_variables(variables | (body.chat_template_kwargs or {}), effort),
    )
    if choice := body.tool_choice:
        chat.tool_choice = _TOOL_MODES[choice.type]
        if choice.type == "tool":
            chat.tool_name = required(choice.name, "tool_choice.name")
        if choice.disable_parallel_tool_use:
            chat.parallel_tool_calls = False
    return chat


def _deferred(body: MessagesBody) -> dict[str, MessagesTool]:
    """The tools that the model learns of only when a search finds them. Without a search that runs, it sees all."""
    tools, chosen = body.tools or [], body.tool_choice.name if body.tool_choice else None
    hosted_search = any((given.type or "").startswith("tool_search_tool") for given in tools)
    if hosted_search or all(given.defer_loading for given in body.offered().values()):
        return {}
    return {given.name: given for given in tools if given.defer_loading and given.name != chosen}


def _messages(turn: Turn, path: str, undescribed: dict[str, str]) -> Iterator[pb.Message]:
    """Tools' results travel inside the user's turn, and are turns of their own before it."""
    blocks = [ContentBlock(text=turn.content)] if isinstance(turn.content, str) else turn.content
    rest = pb.Message(role=ROLES[turn.role])
    for i, block in enumerate(blocks):
        match block.type:
            case "tool_result":
                result = block_parts(block.content, f"{path}[{i}].content", undescribed)
                label = [pb.ContentPart(text="Error:")] if block.is_error else []
                yield pb.Message(role=pb.ROLE_TOOL, tool_call_id=block.tool_use_id, content=[*label, *result])
            case "tool_use":
                name = required(block.name, f"{path}[{i}].name")
                rest.tool_calls.add(id=block.id, name=name, arguments=arguments_text(block.input))
            case "thinking" | "redacted_thinking":
                rest.reasoning += block.thinking or ""
            case _:
                rest.content.extend(parts_of(block, f"{path}[{i}]", undescribed))
    if not blocks or any(block.type != "tool_result" for block in blocks):
        yield rest


def _is_blank(turn: pb.Message) -> bool:
    return not (
        turn.tool_calls or turn.reasoning or any(part.text.strip() or part.HasField("image") for part in turn.content)
    )


def _tool(given: MessagesTool, path: str, unlisted: bool) -> pb.Tool:
    if given.type not in (None, "custom"):
        raise unsupported(f"{path}.type", f"only tools with an input_schema are supported, not {given.type!r}.")
    offered = tool(given.name, given.description, given.input_schema, given.strict)
    offered.unlisted = unlisted
    return offered
