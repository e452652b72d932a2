"""A Responses request, as a protobuf one."""

import re
from typing import Any, Literal

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Int32, JsonObject, json_text
from tokenport_gateway.core.chat import (
    ROLES,
    Content,
    Role,
    ToolMode,
    arguments_text,
    content_parts,
    required,
    template_variables,
    tool_param,
)
from tokenport_gateway.core.errors import ApiError, invalid, unsupported
from tokenport_gateway.core.sampling import ANY_OBJECT, SamplingBody, schema_format
from tokenport_gateway.responses.tools import Offered, ResponsesTool, ToolChoice, flat_name, offer, offered_tools


class Item(msgspec.Struct):
    type: str | None = None
    id: str | None = None
    role: Role | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: Content = None
    tools: list[ResponsesTool] | None = None


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    input: str | list[Item] | None = None
    instructions: str | None = None
    max_output_tokens: Int32 | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: ToolMode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: JsonObject | None = None
    metadata: JsonObject | None = None
    previous_response_id: str | None = None
    conversation: Any = None

    example = {"input": "Name three rivers.", "max_output_tokens": 64}
    refused = {**SamplingBody.refused, "background": (False,), "prompt": (), "top_logprobs": (0,)}

    @property
    def text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")

    def offered(self) -> list[Offered]:
        items = enumerate(self.input) if isinstance(self.input, list) else ()
        added = {f"input[{i}].tools": item.tools or [] for i, item in items if item.type == "additional_tools"}
        return offered_tools({"tools": self.tools or [], **added}, self.tool_choice)

    def param(self, field: str) -> str:
        param = super().param(field)
        if not param.startswith("tools["):
            return param
        return tool_param(re.sub(r"input_\w+$", "format.definition", param), [each.path for each in self.offered()])

    def formats(self) -> dict[str, pb.OutputFormat]:
        asked = self.text_format
        if asked.type == "text":
            return super().formats()
        if asked.type == "json_schema" and asked.schema is None:
            raise invalid("text.format.schema", "this field is required.")
        schema = ANY_OBJECT if asked.schema is None else asked.schema
        return {"text.format": schema_format(schema, asked.strict)} | super().formats()

    def params(self) -> dict[str, str]:
        return super().params() | {
            r"max_tokens": "max_output_tokens",
            r"chat|chat\.messages.*": "input",  # items and turns are numbered differently
            r"chat\.tool_name": "tool_choice",
            r"chat\.(.*)": r"\1",
        }


def generation(body: ResponsesBody, request_id: str) -> pb.GenerateRequest:
    for name in ("previous_response_id", "conversation"):
        if getattr(body, name):
            raise _stateless(name)
    effort = body.reasoning.effort if body.reasoning else None
    chat = pb.Chat(messages=_turns(body), chat_template_kwargs=template_variables(body.chat_template_kwargs, effort))
    offer(chat, body.offered(), body.tool_choice)
    if body.parallel_tool_calls is False:
        chat.parallel_tool_calls = False
    return body.request(chat=chat, max_tokens=body.max_output_tokens, request_id=request_id)


def _turns(body: ResponsesBody) -> list[pb.Message]:
    turns = [pb.Message(role=pb.ROLE_SYSTEM, content=content_parts(body.instructions, ""))] if body.instructions else []
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input or []
    for i, item in enumerate(items):
        if item.type in ("additional_tools", "web_search_call"):  # another server's search holds nothing that it found
            continue
        turn = _turn(item, f"input[{i}]")
        # One turn of the model comes back as several items: its thought, its text, and each call.
        if turns and turns[-1].role == turn.role == pb.ROLE_ASSISTANT:
            turn.reasoning = turns[-1].reasoning + turn.reasoning
            turns[-1].MergeFrom(turn)
        else:
            turns.append(turn)
    return turns


def _turn(item: Item, path: str) -> pb.Message:
    match item.type or ("item_reference" if item.id and not item.role else "message"):
        case "message":
            role = ROLES[required(item.role, f"{path}.role")]
            return pb.Message(role=role, content=content_parts(item.content, f"{path}.content"))
        case "reasoning":
            parts = content_parts(item.content, f"{path}.content") or content_parts(item.summary, f"{path}.summary")
            return pb.Message(role=pb.ROLE_ASSISTANT, reasoning="\n".join(part.text for part in parts))
        case "function_call" | "custom_tool_call":
            name = flat_name(item.namespace, required(item.name, f"{path}.name"))
            is_custom = item.type == "custom_tool_call"
            arguments = json_text({"input": item.input or ""}) if is_custom else arguments_text(item.arguments)
            call = pb.ToolCall(id=item.call_id, name=name, arguments=arguments)
            return pb.Message(role=pb.ROLE_ASSISTANT, tool_calls=[call])
        case "function_call_output" | "custom_tool_call_output":
            # Codex would keep a result whose image is refused, and fail from then on.
            result = content_parts(item.output, f"{path}.output", skippable=True)
            return pb.Message(role=pb.ROLE_TOOL, tool_call_id=item.call_id, content=result)
        case "item_reference":
            raise _stateless(path)
        case other:
            raise unsupported(path, f"an item of type {other[:40]!r} is not supported.")


def _stateless(param: str) -> ApiError:
    return unsupported(param, "this server stores nothing to refer to. Set `store: false`, and send the whole input.")
