"""A batch's two files, in OpenAI's format. Both are read a line at a time, and only the rows' ids are kept."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

_ID_PREFIX = "batch_req_"
_RESULT_START = f'{{"id": "{_ID_PREFIX}'.encode()
_ROUTE = re.compile(r"/v\d(/\w+)+")


@dataclass(frozen=True)
class Row:
    id: str  # of its result. It comes from the custom_id, so a row is known again wherever it stands in the file.
    custom_id: str | int | None


@dataclass(frozen=True)
class Request(Row):
    route: str
    body: dict[str, Any]


@dataclass(frozen=True)
class BadRow(Row):
    problem: str


def read_rows(path: Path) -> Iterator[Request | BadRow]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a plain file, which a batch must be so that it can be read again.")
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    seen: set[str] = set()
    with path.open(encoding=encoding, errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if text := line.strip().lstrip("\ufeff"):  # files that were joined have several marks
                yield _row(number, text, seen)


def _row(number: int, text: str, seen: set[str]) -> Request | BadRow:
    row_id, custom_id = _digest(["line", number]), None
    try:
        fields = json.loads(text.encode())
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
        if type(fields.get("custom_id")) not in (str, int):
            raise ValueError("it has no custom_id")
        if (own := _digest(custom_id := fields["custom_id"])) in seen:
            raise ValueError("an earlier row has its custom_id")
        seen.add(row_id := own)
        route, body = fields.get("url"), fields.get("body")
        if str(fields.get("method") or "POST").upper() != "POST":
            raise ValueError("its method must be POST")
        if not (isinstance(route, str) and _ROUTE.fullmatch(route)):
            raise ValueError("its url must be a path such as /v1/chat/completions")
        if not isinstance(body, dict):
            raise ValueError("its body must be a JSON object")
        return Request(row_id, custom_id, route, body)
    except UnicodeError:
        problem = "it is not UTF-8"
    except (json.JSONDecodeError, RecursionError) as error:
        problem = f"it is not JSON ({getattr(error, 'msg', 'it nests too deep')})"
    except ValueError as error:
        problem = str(error)
    return BadRow(row_id, custom_id, f"Line {number} cannot be sent: {problem}.")


def _digest(key: object) -> str:
    return _ID_PREFIX + hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]


class Results:
    """Each result is one write at the file's end, so a kill can cut only the last one short."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.done: set[str] = set()
        self.failed = 0
        file.seek(0)
        for number, line in enumerate(file, 1):
            self._read(number, line)

    def add_response(self, row: Row, status: int, request_id: str | None, body: Any) -> None:
        self._add(row, {"status_code": status, "request_id": request_id, "body": body}, None)

    def add_error(self, row: BadRow) -> None:
        self._add(row, None, {"code": "invalid_request", "message": row.problem})

    def _add(self, row: Row, response: dict[str, Any] | None, error: dict[str, str] | None) -> None:
        result = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        # Half of a surrogate pair, which only a string can hold, becomes its JSON escape.
        self._file.write(json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._file.flush()
        self._count(result)

    def _read(self, number: int, line: bytes) -> None:
        if not line.strip():
            return
        try:
            self._count(json.loads(line))
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n") or not _RESULT_START.startswith(line[: len(_RESULT_START)]):
                raise ValueError(
                    f"Line {number} of {self._file.name} is not a batch's result. Give --output a new file."
                ) from None
            self._file.truncate(self._file.seek(-len(line), os.SEEK_END))
            self._file.seek(0, os.SEEK_END)
        else:
            if not line.endswith(b"\n"):
                self._file.write(b"\n")

    def _count(self, result: dict[str, Any]) -> None:
        self.failed += bool(result["error"] or result["response"]["status_code"] != 200)
        self.done.add(result["id"])


@contextmanager
def open_results(path: Path) -> Iterator[Results]:
    """Raises ValueError if another run has the file, or if it holds anything but results."""
    lock = FileLock(Path(tempfile.gettempdir(), f"tokenport-{_digest(os.path.realpath(path))}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(f"Another batch is writing to {path}.") from None
    try:
        with path.open("a+b") as file:
            yield Results(file)
    finally:
        lock.release()
