"""A message, the events that build it, and Anthropic's errors."""

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.blocks import Block, BlockEncoder, blocks_of, named_event
from tokenport_gateway.core.body import JsonObject
from tokenport_gateway.core.errors import ApiError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_STOP_REASONS = {pb.FINISH_REASON_LENGTH: "max_tokens", pb.FINISH_REASON_TOOL_CALLS: "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: ApiError) -> JsonObject:
    """The shape has no place for the field, so the message begins with it."""
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if error.code == "context_length_exceeded":  # it has no codes either: agents shorten their history at these words
        message = f"prompt is too long. {message}"
    elif error.param and not message.startswith(error.param):
        message = f"{error.param}: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def whole_message(request_id: str, response: pb.GenerateResponse) -> JsonObject:
    choice = response.choices[0]
    content = [_content(block) for block in blocks_of(choice)]
    return _message(request_id, response.accepted.model, response.usage) | _stop(choice) | {"content": content}


class MessageEvents(BlockEncoder):
    def __init__(self, request_id: str) -> None:
        super().__init__()
        self._request_id = request_id

    def start(self, accepted: pb.Accepted) -> bytes:
        usage = pb.Usage(prompt_tokens=len(accepted.prompt_token_ids))
        return named_event({"type": "message_start", "message": _message(self._request_id, accepted.model, usage)})

    def open(self, block: Block) -> bytes:
        return named_event({"type": "content_block_start", "index": block.index, "content_block": _content(block)})

    def grow(self, block: Block, text: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        return named_event({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}})

    def close(self, block: Block) -> bytes:
        return named_event({"type": "content_block_stop", "index": block.index})

    def end(self, usage: pb.Usage) -> bytes:
        ending = named_event({"type": "message_delta", "delta": _stop(self.ending), "usage": _usage(usage)})
        return ending + named_event({"type": "message_stop"})

    def fail(self, error: ApiError) -> bytes:
        return named_event(anthropic_error(error))


def _message(request_id: str, model: str, usage: pb.Usage) -> JsonObject:
    return {
        "id": f"msg_{request_id}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(usage),
    }


def _content(block: Block) -> JsonObject:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments: object = msgspec.json.decode(block.text, type=msgspec.Raw)
    except msgspec.DecodeError:  # the call has only begun, or max_tokens cut it
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _stop(choice: pb.Choice) -> JsonObject:
    reason = _STOP_REASONS.get(choice.finish_reason, "stop_sequence" if choice.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": choice.stop_string if reason == "stop_sequence" else None}


def _usage(usage: pb.Usage) -> JsonObject:
    """Anthropic counts cached tokens beside `input_tokens`, not among them."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
