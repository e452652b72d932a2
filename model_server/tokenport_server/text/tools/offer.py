"""The tools that a request offers, validated."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tokenport_server.errors import RequestError
from tokenport_server.text import loose_schemas, schemas
from tokenport_server.text.schemas import Schema, Source
from tokenport_server.text.tools.input_pattern import lark_pattern, whole_match

ToolChoice = Literal["auto", "none", "required", "named"]

_NAME = re.compile(r"[\w.:/-]{1,128}")  # nothing that any format's markup is made of
_LOOSENINGS = (loose_schemas.outline, loose_schemas.keys_alone, loose_schemas.any_object)
_MOST_SINGLE_TRIES = 4  # each costs a trial


@dataclass(frozen=True, slots=True)
class ToolText:
    """A tool as the request has it."""

    name: str
    description: str = ""
    parameters: str = ""
    strict: bool = False
    input_regex: str | None = None  # at most one of these two, in place of `parameters`
    input_grammar: str | None = None
    unlisted: bool = False


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    definition: dict[str, Any]  # as chat templates want it
    schema: Schema  # what its arguments are held to
    source: Source
    loosenings: int = 0  # how often its schema has been given up for a simpler one


@dataclass(frozen=True, slots=True)
class Offer:
    shown: tuple[Tool, ...]  # in the prompt
    callable: tuple[Tool, ...]
    required: bool
    parallel: bool

    def loosened(self, field: str) -> "Offer | None":
        """With a simpler schema for the tool whose `field` could not be compiled. None if that cannot help.

        All tools that are not strict get one where the fault is no one schema's, or where many have been at fault.
        """
        loose = [tool for tool in self.callable if not tool.source.strict and tool.loosenings < len(_LOOSENINGS)]
        at_fault = [tool for tool in loose if tool.source.field == field]
        tries = sum(tool.loosenings for tool in self.callable)
        if field in ("chat.tools", "output_format") or (at_fault and tries >= _MOST_SINGLE_TRIES):
            at_fault = loose
        simpler = {
            tool.name: replace(tool, schema=_LOOSENINGS[tool.loosenings](tool.schema), loosenings=tool.loosenings + 1)
            for tool in at_fault
        }
        return (
            replace(self, callable=tuple(simpler.get(tool.name, tool) for tool in self.callable)) if simpler else None
        )


def read_offer(
    texts: Sequence[ToolText], choice: ToolChoice = "auto", name: str = "", parallel: bool = True
) -> Offer | None:
    """None if there are no tools."""
    if name and choice != "named":
        raise RequestError("`tool_name` needs TOOL_CHOICE_NAMED.", "chat.tool_choice")
    tools: dict[str, Tool] = {}
    for index, text in enumerate(texts):
        if text.name in tools:
            raise RequestError(f"Two tools are named {text.name!r}.", f"chat.tools[{index}].name")
        tools[text.name] = _read_tool(text, f"chat.tools[{index}]")
    if choice == "named" and name not in tools:
        given = ", ".join(list(tools)[:20]) or "none"
        raise RequestError(f"The tool choice names {name[:128]!r}; the tools given are: {given}.", "chat.tool_name")
    if choice == "required" and not tools:
        raise RequestError("The tool choice requires a call, but no tool is given.", "chat.tool_choice")
    if not tools:
        return None
    if choice == "none":
        return Offer((), (), False, parallel)  # a model that sees tools keeps trying to call them
    shown = tuple(tools[text.name] for text in texts if not text.unlisted)
    if choice == "named":
        return Offer(shown, (tools[name],), required=True, parallel=False)
    return Offer(shown, tuple(tools.values()), choice == "required", parallel)


def _read_tool(text: ToolText, path: str) -> Tool:
    if not _NAME.fullmatch(text.name):
        raise RequestError("A tool's name is 1 to 128 letters, digits and any of _ - . : /", f"{path}.name")
    if text.input_regex is not None or text.input_grammar is not None:
        return _read_text_tool(text, path)
    source = Source(f"{path}.parameters", text.strict)
    given = schemas.read_object(text.parameters, source.field) if text.parameters else {}
    given = given or {"type": "object", "properties": {}}
    if text.strict and given.get("type", "object") != "object":
        raise RequestError('A tool\'s parameters must have the type "object".', source.field)
    read = schemas.enforceable if text.strict else loose_schemas.understood
    schema = read(given | {"type": "object", "nullable": False}, source)
    schemas.close(schema)  # also where it lists no argument at all
    function = {"name": text.name, "description": text.description, "parameters": given}
    return Tool(text.name, {"type": "function", "function": function}, schema, source)


def _read_text_tool(text: ToolText, path: str) -> Tool:
    """Its one argument is a text of some form. The model is shown the form as the caller wrote it."""
    if text.parameters:
        raise RequestError("A tool has parameters or an input format, not both.", f"{path}.parameters")
    if text.input_grammar is not None:
        source = Source(f"{path}.input_grammar", strict=True)
        pattern = lark_pattern(text.input_grammar, source.field)
        note = f"A text of this Lark grammar:\n{text.input_grammar}"
    else:
        source = Source(f"{path}.input_regex", strict=True)
        pattern = whole_match(text.input_regex or "")
        note = f"A text that matches this regular expression: {text.input_regex}"

    def taking(**keywords: str) -> Schema:
        return {"type": "object", "properties": {"input": {"type": "string", **keywords}}, "required": ["input"]}

    function = {"name": text.name, "description": text.description, "parameters": taking(description=note)}
    schema = schemas.enforceable(taking(pattern=pattern), source)
    return Tool(text.name, {"type": "function", "function": function}, schema, source)
