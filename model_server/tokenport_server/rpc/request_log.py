"""One JSON line for each request. A thread makes and writes the lines, so that a slow disk holds up no stream."""

import json
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, date, datetime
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
        self.key_name = ""
        self.tokens = 0, 0  # of the prompt and the answer, for a call that ends before its usage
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
        request.pop("cache_salt", None)  # a secret too
        parameters = {
            name: value for name, value in request.items() if name in _PARAMETERS or isinstance(value, int | float)
        }
        if accepted or "seed" in request:
            parameters["seed"] = int((accepted or request).get("seed", 0))  # protobuf's JSON has it as text
        used = {name: n for name, n in zip(("prompt_tokens", "completion_tokens"), self.tokens, strict=True) if n}
        line = {
            "time": self._came.isoformat(timespec="milliseconds"),
            "call": self._call,
            "request_id": accepted.get("request_id", self._request_id),
            **({"trace_id": self._trace_id} if self._trace_id else {}),
            **({"key": self.key_name} if self.key_name else {}),
            "model": (accepted.get("model") or response.get("model") or asked_model)[:_LONGEST_NAME],
            "status": self.status,
            "parameters": parameters,
            "usage": response.get("usage") or used,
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
        self._file = _LogFile(path) if path else None
        self._with_content = with_content
        self._warned: dict[str, date] = {}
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
            self._warn_of_loss("Its disk cannot keep up")

    def close(self) -> None:
        """Blocks until every line is written."""
        self._records.put(None)
        self._writer.join()
        if self._file:
            try:
                self._file.close()
            except OSError as error:  # a network disk may report a failed write only now
                self._warn_of_loss(str(error.strerror))

    def _write(self) -> None:
        while record := self._records.get():
            try:
                line = record.line()
                if self._file:
                    self._file.append(json.dumps(line))
                else:
                    log.info("%s %s", line["call"], line["status"], extra={"fields": line})
            except OSError as error:
                self._warn_of_loss(str(error.strerror))
            except Exception:
                log.exception("A request could not be logged")
            del record  # it holds a tokenizer, whose model may be unloaded before the next line

    def _warn_of_loss(self, cause: str) -> None:
        """Once a day for each cause, and not for each request."""
        if self._warned.get(cause) != (today := datetime.now(UTC).date()):
            self._warned[cause] = today
            log.warning("The request log is losing lines: %s. Requests are still served.", cause)


class _LogFile(TimedRotatingFileHandler):
    """Only its rotation is used. Its own writing would print a line that failed, and keep it in a buffer."""

    def __init__(self, path: str) -> None:
        try:
            super().__init__(path, "midnight", backupCount=_DAYS_KEPT, encoding="utf-8", utc=True)
        except OSError as error:
            raise StartupError(f"Cannot write to {path}: {error.strerror}. Choose another --request-log.") from error

    def append(self, line: str) -> None:
        """Writes all of the line, or else none of it, and raises OSError."""
        if self.shouldRollover(logging.makeLogRecord({})):
            self.doRollover()
        self.stream = self.stream or self._open()  # a rotation that failed has closed it
        file, rest = self.stream.fileno(), f"{line}\n".encode()
        size = os.fstat(file).st_size
        try:
            while rest:
                rest = rest[os.write(file, rest) :]
        except OSError:
            with suppress(OSError):  # a pipe or a device cannot be cut
                os.ftruncate(file, size)
            raise


def _fields(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True)


def _finish(choice: dict[str, Any]) -> str | None:
    return choice.get("finish_reason", "").removeprefix("FINISH_REASON_").lower() or None


def _said(choice: dict[str, Any]) -> dict[str, Any]:
    return {name: choice[name] for name in ("text", "reasoning", "tool_calls") if name in choice}
