"""One JSON line for each request. A thread makes and writes the lines, so that a slow disk holds up no stream."""

import json
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from logging.handlers import TimedRotatingFileHandler
from queue import Full, Queue
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from tokenport._whole import WholeAnswer
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import StartupError

log = logging.getLogger(__name__)

Write = Callable[[pb.GenerateStreamResponse], Awaitable[None]]

_DAYS_KEPT = 30
_MOST_UNWRITTEN = 10_000
_LONGEST_NAME = 256
# Besides these, only a single number or boolean is a parameter. So a new field of text is content from the start.
_PARAMETERS = ("seed", "stop_token_ids", "logit_bias")


class Record:
    """What is known of one call. It sees only messages, never the metadata that holds keys."""

    def __init__(self, call: str, request: Any, request_id: str, trace_id: str | None, with_content: bool) -> None:
        self._request_id, self._trace_id = request_id, trace_id
        self._call, self._request, self._with_content = call, request, with_content
        self._came, self._start = datetime.now(UTC), time.perf_counter()
        self._timings: dict[str, float] = {}
        self._answer = WholeAnswer()
        self._render: Callable[[list[int]], str] | None = None
        self._grammar = ""
        self.status = "OK"
        self.response: Message | None = None

    def mark(self, moment: str) -> None:
        if moment not in self._timings:
            self._timings[moment] = round((time.perf_counter() - self._start) * 1000, 1)

    def follow(self, write: Write, render: Callable[[list[int]], str], grammar: str) -> Write:
        """Note a generation's events on their way to the caller."""
        self._render, self._grammar = render, grammar

        async def noting(event: pb.GenerateStreamResponse) -> None:
            is_delta = event.HasField("delta")
            self.mark("first_token_ms" if is_delta else "accepted_ms")
            if self._with_content or not is_delta or event.delta.finish_reason:
                await self._answer.write(event)
            await write(event)

        return noting

    def line(self) -> dict[str, Any]:
        request = _fields(self._request)
        response = _fields(self.response or self._answer.response())
        accepted, choices = response.get("accepted", {}), response.get("choices", [])
        asked_model = request.pop("model", "")
        request.pop("request_id", None)
        request.pop("tenant", None)  # a digest of a key
        parameters = {
            name: value for name, value in request.items() if name in _PARAMETERS or isinstance(value, int | float)
        }
        if accepted or "seed" in request:
            parameters["seed"] = int((accepted or request).get("seed", 0))  # protobuf's JSON has it as text
        line = {
            "time": self._came.isoformat(timespec="milliseconds"),
            "call": self._call,
            "request_id": accepted.get("request_id", self._request_id),
            **({"trace_id": self._trace_id} if self._trace_id else {}),
            "model": (accepted.get("model") or response.get("model") or asked_model)[:_LONGEST_NAME],
            "status": self.status,
            "parameters": parameters,
            "usage": response.get("usage", {}),
            "finish_reasons": [_finish(choice) for choice in choices],
            "timings": self._timings,
        }
        if self._with_content:
            line["input"] = {name: value for name, value in request.items() if name not in parameters}
            if self._render:
                line["rendered_prompt"] = self._render(accepted.get("prompt_token_ids", []))
                line["grammar"] = self._grammar
                line["answers"] = [_said(choice) for choice in choices]
        return line


class RequestLog:
    def __init__(self, path: str | None, with_content: bool) -> None:
        """Without a path, the lines go among the process's other logs."""
        self._file = _open(path) if path else None
        self._with_content = with_content
        self._records: Queue[Record | None] = Queue(_MOST_UNWRITTEN)
        self._writer = threading.Thread(target=self._write, name="request-log", daemon=True)
        self._writer.start()

    def record(self, call: str, request: Message, request_id: str, trace_id: str | None) -> Record:
        return Record(call, request, request_id, trace_id, self._with_content)

    def finish(self, record: Record, status: str) -> None:
        record.status = status
        record.mark("total_ms")
        try:
            self._records.put_nowait(record)
        except Full:
            log.warning("The request log's disk cannot keep up, so a line is left out.")

    def close(self) -> None:
        """Blocks until every line is written."""
        self._records.put(None)
        self._writer.join()
        if self._file:
            self._file.close()

    def _write(self) -> None:
        while record := self._records.get():
            try:
                line = record.line()
                if self._file:
                    self._file.handle(logging.makeLogRecord({"msg": json.dumps(line)}))
                else:
                    log.info("%s %s", line["call"], line["status"], extra={"fields": line})
            except Exception:
                log.exception("A request could not be logged")
            del record  # it holds a tokenizer, whose model may be unloaded before the next line


def _open(path: str) -> logging.Handler:
    try:
        return TimedRotatingFileHandler(path, "midnight", backupCount=_DAYS_KEPT, encoding="utf-8", utc=True)
    except OSError as error:
        raise StartupError(f"Cannot write to {path}: {error.strerror}. Choose another --request-log.") from error


def _fields(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True)


def _finish(choice: dict[str, Any]) -> str | None:
    return choice.get("finish_reason", "").removeprefix("FINISH_REASON_").lower() or None


def _said(choice: dict[str, Any]) -> dict[str, Any]:
    return {name: choice[name] for name in ("text", "reasoning", "tool_calls") if name in choice}
