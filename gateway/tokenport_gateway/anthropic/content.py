"""Anthropic's content blocks, as the texts and images that a model reads."""

import base64
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.chat import Content, Part, content_part, content_parts, required
from tokenport_gateway.core.errors import invalid, unsupported
from tokenport_gateway.core.images import image_at, image_in_base64

# Claude Code opens its system text with this, for its vendor. It changes with each request: no prefix would be shared.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_PDF_REFUSED = "The PDF specified was not valid"  # at these words Claude Code drops the file from its history


class Source(msgspec.Struct):
    type: str | None = None
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None


class ContentBlock(Part):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    source: Source | str | None = None  # a search result's is its address
    title: str | None = None
    context: str | None = None


def system_parts(system: Content) -> list[pb.ContentPart]:
    parts = content_parts(system, "system")
    for part in parts:
        if part.text:
            part.text = _BILLING_LINE.sub("", part.text)
    return [part for part in parts if part.text or part.HasField("image")]


def block_parts(
    content: str | Sequence[ContentBlock] | None, path: str, undescribed: dict[str, str] | None = None
) -> list[pb.ContentPart]:
    if isinstance(content, str):
        return [pb.ContentPart(text=content)]
    return [part for i, block in enumerate(content or ()) for part in parts_of(block, f"{path}[{i}]", undescribed)]


def parts_of(block: ContentBlock, path: str, undescribed: dict[str, str] | None = None) -> list[pb.ContentPart]:
    """The first reference to a tool that the prompt does not list takes its definition out of `undescribed`."""
    match block.type:
        case "tool_reference":
            name = required(block.tool_name, f"{path}.tool_name")
            definition = undescribed.pop(name, "") if undescribed else ""
            return [pb.ContentPart(text=f"You can call the tool {name}. {definition}".rstrip())]
        case "image" if isinstance(source := block.source, Source):
            return [image_at(source.url, path) if source.data is None else image_in_base64(source.data, path)]
        case "document":
            return _document(block, _source_parts(block.source, f"{path}.source"))
        case "search_result":
            return _document(block, block_parts(block.content, f"{path}.content"))
        case _:
            return [content_part(block, path)]


def _document(block: ContentBlock, parts: list[pb.ContentPart]) -> list[pb.ContentPart]:
    about = {"Title": block.title, "Source": block.source, "Context": block.context}
    head = ["<document>", *(f"{label}: {text}" for label, text in about.items() if text and isinstance(text, str))]
    return [pb.ContentPart(text="\n".join(head)), *parts, pb.ContentPart(text="</document>")]


def _source_parts(source: Source | str | None, path: str) -> list[pb.ContentPart]:
    if not isinstance(source, Source):
        raise invalid(path, "this must be an object.")
    if source.type == "content":
        return block_parts(required(source.content, f"{path}.content"), f"{path}.content")
    if source.type == "text":
        return [pb.ContentPart(text=required(source.data, f"{path}.data").removeprefix("\ufeff"))]
    if source.type == "base64" and (source.media_type or "").startswith("text/"):
        try:
            return [pb.ContentPart(text=base64.b64decode(required(source.data, f"{path}.data")).decode("utf-8-sig"))]
        except ValueError:
            raise invalid(f"{path}.data", "this is not UTF-8 text in base64.") from None
    raise unsupported(path, f"{_PDF_REFUSED} here: this server reads documents of text only. Send the file's text.")
