"""Logging for the long-running commands: lines for people, or JSON for a log store."""

import json
import logging
import time
from datetime import UTC, datetime
from enum import StrEnum
from math import inf
from typing import Any

_WARN_EVERY_S = 60.0


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in _fields(record).items())
        return f"{self.formatTime(record)} {record.levelname} {record.message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | _fields(record))


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """Given as `extra={"fields": ...}`."""
    return {k: v for k, v in getattr(record, "fields", {}).items() if v is not None}


def log_to_stderr(style: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if style is LogFormat.JSON else _Text())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    for client in ("httpx", "httpx2"):  # The Hub's library uses the second.
        logging.getLogger(client).setLevel(logging.WARNING)


class RateLimitedLog:
    """For a fault that may repeat without end. It writes one warning a minute, and drops others."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._warn_at = -inf

    def warning(self, message: str, *arguments: object) -> None:
        if (now := time.monotonic()) >= self._warn_at:
            self._warn_at = now + _WARN_EVERY_S
            self._log.warning(message, *arguments)
