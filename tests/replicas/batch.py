"""Seeded requests that cover every feature and dialect, and their answers in a form that can be compared."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import tokenport
from tests.gateway.scripted import Reply

QUESTION = [{"role": "user", "content": "Describe the sea, in French."}]
WORDS = {"type": "string", "minLength": 100, "maxLength": 104}
SCHEMA = {"type": "object", "properties": {"a": WORDS, "b": WORDS}, "required": ["a", "b"]}
SCHEMA["additionalProperties"] = False
THINK = {"chat_template_kwargs": {"think": True}, "thinking_budget": 20}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
CHAT, TOOL = {"messages": QUESTION}, {"name": "note", "parameters": SCHEMA}
HTTP = {
    "choices": ("/v1/chat/completions", CHAT | PENALTIES | {"n": 2, "logprobs": True, "top_logprobs": 2}),
    "schema": ("/v1/chat/completions", CHAT | THINK | {"json_schema": SCHEMA}),
    "tools": (
        "/v1/chat/completions",
        CHAT | {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
    ),
    "echo": ("/v1/completions", {"prompt": "Été 🌊", "echo": True, "logprobs": 1, "stop": ["e ", "a"]}),
    "responses": ("/v1/responses", THINK | {"input": QUESTION}),
    "messages": ("/v1/messages", CHAT | THINK | {"stop_sequences": ["e "]}),
}
BODIES = {
    (name, stream): (path, {"seed": 7, "temperature": 1, "stream": stream} | body)
    for stream in (False, True)
    for name, (path, body) in HTTP.items()
} | {("plain", True): ("/chat", {"input": "The sea", "seed": 7})}

_JOINED = {"content", "reasoning", "reasoning_content", "arguments", "text", "delta", "thinking", "partial_json"}
# Ids and times are new for each request, and cache hits are about the replica.
_OF_THE_RUN = {"id", "item_id", "created", "created_at", "completed_at", "sequence_number", "cached_tokens"}


def _merge(whole, piece, key=""):
    """How a stream is cut into chunks depends on timing, so chunks are joined before they are compared."""
    if isinstance(piece, dict):
        whole = whole or {}
        if cached := piece.pop("cache_read_input_tokens", 0):
            piece["input_tokens"] += cached
        return whole | {k: _merge(whole.get(k), v, k) for k, v in piece.items() if k not in _OF_THE_RUN}
    if isinstance(piece, list) and all(isinstance(item, dict) and "index" in item for item in piece):
        return _merge(whole, {item["index"]: item for item in piece}) if piece else whole
    if isinstance(piece, list):
        return (whole or []) + [_merge(None, item) for item in piece]
    if isinstance(piece, str) and key in _JOINED:
        return (whole or "") + piece
    return whole if piece is None else piece


def _comparable(reply):
    assert reply.status == 200, reply.text
    if reply.headers["content-type"].startswith("text/plain"):
        return reply.text
    whole = {}
    for chunk in reply.chunks or [reply.json]:
        assert not chunk.get("error"), chunk
        whole = _merge(whole, {f"{chunk.get('type')} {chunk.get('index', chunk.get('output_index'))}": chunk})
    return json.loads(json.dumps(whole))


class Batch:
    """Sends everything at once: through a gateway, and through the Python client straight to the replicas."""

    def __init__(self, api, addresses, tokens):
        """`tokens` must outlast the opening of a tool call, which is the last thing to show."""
        self._lengths = {"min_tokens": tokens, "max_tokens": tokens + 8}
        self._begun = {key: threading.Event() for key in (*BODIES, ("client", True)) if key[1]}
        threads = ThreadPoolExecutor(len(BODIES) + 1)
        self._answers = {key: threads.submit(self._post, api, key) for key in BODIES}
        self._answers["client", True] = threads.submit(self._call, addresses)
        threads.shutdown(wait=False)

    def wait_until_under_way(self):
        for key, begun in self._begun.items():
            assert begun.wait(60), self._answers[key].result(0)

    def answers(self):
        return {key: answer.result(150) for key, answer in self._answers.items()}

    def _post(self, api, key):
        path, body = BODIES[key]
        usage = {"stream_options": {"include_usage": True}} if body.get("stream") and "completions" in path else {}
        connection = api.open(
            "POST", path, body | usage | self._lengths | {"max_output_tokens": self._lengths["max_tokens"]}
        )
        try:
            connection.sock.settimeout(120)
            response, pieces = connection.getresponse(), []
            while piece := response.read1():
                pieces.append(piece)
                if key[1] and len(pieces) > 3:
                    self._begun[key].set()
            return _comparable(Reply(response.status, response.headers, b"".join(pieces).decode()))
        finally:
            connection.close()

    def _call(self, addresses):
        with tokenport.Client(addresses) as client:
            options = {"tools": [TOOL], "tool_choice": "required", "logprobs": 0} | self._lengths
            stream, pieces = client.chat_stream(QUESTION, seed=7, request_id="fixed", **options), []
            for piece in stream:
                pieces.append(piece)
                self._begun["client", True].set()
        calls = [call for piece in pieces for call in piece.tool_calls]
        scores = [entry for piece in pieces for entry in piece.logprobs]
        return "".join(call.id + call.name + call.arguments for call in calls), scores, stream.usage.completion_tokens
