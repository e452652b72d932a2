"""A response object, and the events that build it."""

import time
from typing import Any

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.blocks import Block, BlockEncoder, blocks_of, named_event
from tokenport_gateway.core.body import JsonObject
from tokenport_gateway.core.errors import ApiError, openai_error
from tokenport_gateway.responses.request import ResponsesBody
from tokenport_gateway.responses.tools import InputReader

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc", "custom": "ctc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


class ResponseWriter(BlockEncoder):
    def __init__(self, body: ResponsesBody, request_id: str) -> None:
        super().__init__()
        self._request_id = request_id
        self._sequence_number = -1
        self._tools = {each.flat_name: each for each in body.offered()}
        self._input = InputReader()  # of the open block, if it calls a custom tool
        self._response: JsonObject = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": None,
            "reasoning": body.reasoning,
            "store": False,
            "temperature": body.temperature,
            "text": {"format": body.text_format},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": body.top_p,
            "truncation": "disabled",
        }

    def whole(self, response: pb.GenerateResponse) -> JsonObject:
        self.ending = response.choices[0]
        self.blocks = blocks_of(self.ending)
        return self._finished(response.usage) | {"model": response.accepted.model}

    def start(self, accepted: pb.Accepted) -> bytes:
        self._response["model"] = accepted.model
        return self._event("created", response=self._response) + self._event("in_progress", response=self._response)

    def open(self, block: Block) -> bytes:
        self._input = InputReader()
        events = self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            events += self._within(block, "content_part.added", part=_part(block))
        return events

    def grow(self, block: Block, text: str) -> bytes:
        if self._kind(block) == "custom" and not (text := self._input.feed(text)):
            return b""
        scores: JsonObject = {"logprobs": []} if block.kind == "text" else {}
        return self._within(block, f"{_EVENT_NAMES[self._kind(block)]}.delta", delta=text, **scores)

    def close(self, block: Block) -> bytes:
        done = f"{_EVENT_NAMES[self._kind(block)]}.done"
        if block.kind == "call":
            events = self._within(block, done, **self._call(block))
        else:
            scores: JsonObject = {"logprobs": []} if block.kind == "text" else {}
            events = self._within(block, done, text=block.text, **scores)
            events += self._within(block, "content_part.done", part=_part(block))
        item = self._item(block, self._status(block))
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def end(self, usage: pb.Usage) -> bytes:
        response = self._finished(usage)
        return self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> bytes:
        # Some parsers read the fields flat, and others under `error`.
        nested = openai_error(error)
        events = self._numbered({**nested["error"], **nested, "type": "error"})
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return events + self._event("failed", response=self._response | failure)

    def _finished(self, usage: pb.Usage) -> JsonObject:
        status = self._status(self.blocks[-1])
        return self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, self._status(block)) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _status(self, block: Block) -> str:
        cut = self.ending.finish_reason == pb.FINISH_REASON_LENGTH and block is self.blocks[-1]
        return "incomplete" if cut else "completed"

    def _item(self, block: Block, status: str) -> JsonObject:
        item: JsonObject = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            kind = "custom_tool_call" if self._kind(block) == "custom" else "function_call"
            return item | {"type": kind, "call_id": block.call_id, **self._call(block)}
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _kind(self, block: Block) -> str:
        called = self._tools.get(block.name)
        return "custom" if called and called.given.type == "custom" else block.kind

    def _call(self, block: Block) -> JsonObject:
        called = self._tools.get(block.name)
        call = {"name": called.name if called else block.name}
        if called and called.namespace_name:
            call["namespace"] = called.namespace_name
        is_custom = self._kind(block) == "custom"
        return call | ({"input": InputReader().feed(block.text)} if is_custom else {"arguments": block.text})

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{self._request_id}{block.index}"

    def _within(self, block: Block, kind: str, **fields: Any) -> bytes:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return self._numbered({"type": f"response.{kind}", **fields})

    def _numbered(self, event: JsonObject) -> bytes:
        event["sequence_number"] = self._sequence_number = self._sequence_number + 1
        return named_event(event)


def _part(block: Block) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
