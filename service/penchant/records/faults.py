"""Pydantic's faults as one message, which names the fields and never echoes a value."""

from collections.abc import Sequence
from typing import Any


def describe_faults(faults: Sequence[Any]) -> str:
    return "; ".join(map(_describe, faults[:5]))


def _describe(fault: Any) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in fault["loc"])
    message = {
        "extra_forbidden": "there is no such field. Check its spelling",
        "missing": "this field is required",
    }.get(fault["type"], fault["msg"].removeprefix("Value error, "))
    return f"{path.removeprefix('.') or 'the body'}: {message}"
