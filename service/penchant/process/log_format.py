"""Logs go to standard error: plain lines on a terminal, and one JSON object a line elsewhere."""

import logging
import sys
from datetime import UTC, datetime

import orjson

FIELDS = ("request_id", "route", "model", "version", "status", "seconds")


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: getattr(record, name) for name in FIELDS if hasattr(record, name)}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps(line, option=orjson.OPT_UTC_Z).decode()


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        fields = _fields(record) if hasattr(record, "request_id") else {}
        return " ".join([level + record.message, *(f"{name}={value}" for name, value in fields.items())])


def configure_logging(style: str, level: str) -> None:
    as_text = style == "text" or (style == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter() if as_text else JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("penchant").setLevel(level.upper())
    logging.getLogger("uvicorn.access").propagate = False  # its lines hold paths, and so user ids
