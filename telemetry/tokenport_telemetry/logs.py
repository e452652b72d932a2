"""Logs as one JSON object a line. A record's `fields`, given through `extra`, become keys of the object."""

import json
import logging
import os
from datetime import UTC, datetime

_FORMAT = "TOKENPORT_LOG_FORMAT"  # the variable of --log-format, which is also how child processes learn of it
_OWN_LOGGERS = ("tokenport", "tokenport_cli", "tokenport_gateway", "tokenport_server", "tokenport_telemetry")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _ToRoot(logging.Logger):
    """uvicorn, transformers and torch give their loggers handlers of their own, which write plain text."""

    def callHandlers(self, record: logging.LogRecord) -> None:
        logging.root.callHandlers(record)


def json_logs() -> bool:
    return os.environ.get(_FORMAT) == "json"


def set_up_logs(log_format: str | None = None) -> None:
    """For a whole process, before it imports libraries. Without a format, it follows the process that started it."""
    if log_format:
        os.environ[_FORMAT] = log_format
    if json_logs():
        handler = logging.StreamHandler()
        handler.setFormatter(_JsonFormatter())
        logging.basicConfig(handlers=[handler], force=True)
        logging.setLoggerClass(_ToRoot)
        logging.captureWarnings(True)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        for name in _OWN_LOGGERS:
            logging.getLogger(name).setLevel(logging.INFO)


def as_line(text: str, level: str = "INFO") -> str:
    """What a command prints for its user, in the format of the logs that it will be among."""
    record = logging.makeLogRecord({"name": "tokenport", "levelname": level, "msg": text})
    return _JsonFormatter().format(record) if json_logs() else text
