"""Ids, timestamps and attributes, as callers send them."""

import math
import re
from datetime import UTC, datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo, WithJsonSchema

from penchant.features import MOST_DIMENSIONS
from penchant.history import MAX_ID_BYTES, MOST_ATTRIBUTES
from penchant.ids import check_id, check_ids
from penchant.names import behavior_name, column_name
from penchant.serving.refusals import check_count
from penchant.serving.settings import Settings

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
FIRST_MILLISECOND = 10**11  # as seconds this is the year 5138, as milliseconds 1973
NUMBER = re.compile(r"-?[0-9]{1,19}(\.[0-9]*)?")
# 20260301, and perhaps the hour, the minute and the second
DIGIT_DATE = re.compile(r"((?:19[7-9]|20\d)\d(?:0[1-9]|1[0-2])[0-3]\d)([0-2]\d(?:[0-5]\d){0,2})?")
MOST_NAME_CHARACTERS = 256
MOST_ATTRIBUTE_CHARACTERS = 4096


def _counted_ids(values: Any, info: ValidationInfo) -> list[str]:
    """With the settings for context, a list that is too long is refused before it is read."""
    if info.context and type(values) is list and info.field_name:
        check_length(info.field_name, len(values), info.context)
    return check_ids(values)


def check_length(field: str, count: int, settings: Settings) -> None:
    if field in ("candidates", "item_ids"):
        check_count(field, count, settings.max_candidates, "--max-candidates")
    else:
        check_count(field, count, settings.look_back, "--look-back")


def _few_names(values: Any) -> Any:
    if isinstance(values, dict) and len(values) > MOST_ATTRIBUTES:
        raise ValueError(f"there may be {MOST_ATTRIBUTES} names at most")
    return values


def by_column_name(values: dict[str, Any]) -> dict[str, Any]:
    """Under the names that a file's columns get, so that `Local Hour` reaches the feature `local_hour`."""
    if max(map(len, values), default=0) > MOST_NAME_CHARACTERS:
        raise ValueError(f"a name is at most {MOST_NAME_CHARACTERS} characters long")
    named: dict[str, Any] = {}
    for spelled, value in values.items():
        if (name := column_name(spelled)) in named:
            raise ValueError(f"{name[:64]!r} is there in two spellings. Keep one")
        named[name] = value
    return named


def _behavior(value: object) -> str:
    if value is None or value == "":
        return ""
    try:
        return behavior_name(check_id(value))
    except ValueError:
        raise ValueError(f"a behavior is a string of up to {MAX_ID_BYTES} bytes, with no NUL") from None


def _milliseconds(value: Any) -> int | None:
    """It must agree with `datafiles.times`, or an event both posted and ingested is stored twice."""
    if type(value) in (int, float) and DIGIT_DATE.fullmatch(str(value).removesuffix(".0")):
        raise ValueError("this number may be a date or an epoch time. Send ISO 8601, such as 2026-03-01")
    try:
        if value is None:
            return None
        if type(value) in (int, float):
            return _from_epoch(Decimal(str(value)))
        if date := DIGIT_DATE.fullmatch(value):
            value = f"{date[1]}T{date[2] or '00'}"
        if NUMBER.fullmatch(value):
            return _from_epoch(Decimal(value))
        moment = datetime.fromisoformat(value)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(milliseconds=1)
    except (ValueError, TypeError, ArithmeticError):
        raise ValueError(
            "expected ISO 8601, such as 2026-03-01T10:00:00Z, or epoch seconds or milliseconds"
        ) from None


def _from_epoch(number: Decimal) -> int:
    """Seconds, milliseconds, microseconds or nanoseconds, told apart by size."""
    if abs(number) < FIRST_MILLISECOND:
        microseconds = number * 10**6
    elif abs(number) <= FIRST_MILLISECOND * 10**3:
        microseconds = number * 1000
    else:
        microseconds = number if number <= FIRST_MILLISECOND * 10**6 else number // 1000
    return int(microseconds.to_integral_value(ROUND_HALF_UP) / 1000)


def _is_exact_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= 2**53


def _attribute(value: Any) -> Any:
    if type(value) is str and len(value) <= MOST_ATTRIBUTE_CHARACTERS:
        return value
    if type(value) is list and len(value) <= MOST_DIMENSIONS and all(map(_is_exact_number, value)):
        return value  # a vector
    parts = value[: MOST_ATTRIBUTE_CHARACTERS + 2] if isinstance(value, list) else [value]
    if any(isinstance(part, list | dict) for part in parts):
        raise ValueError("expected a string, a number, a boolean, null, or a list of strings or numbers")
    if any(isinstance(part, float) and not math.isfinite(part) for part in parts):
        raise ValueError("a number must be finite")
    if sum(len(str(part)) + 1 for part in parts) > MOST_ATTRIBUTE_CHARACTERS + 1:
        raise ValueError(f"a value is at most {MOST_ATTRIBUTE_CHARACTERS:,} characters long")
    if isinstance(value, list):
        return [str(part) for part in value if part is not None]
    # Stores keep JSON, whose readers round larger integers.
    return str(value) if isinstance(value, int) and abs(value) > 2**53 else value


_ID = {"type": ["string", "integer"], "minLength": 1, "maxLength": MAX_ID_BYTES, "pattern": "^[^\\x00]*$"}
_SCALAR = ["string", "number", "boolean", "null"]

Id = Annotated[Any, AfterValidator(check_id), WithJsonSchema(_ID)]
Ids = Annotated[Any, AfterValidator(_counted_ids), WithJsonSchema({"type": "array", "items": _ID})]
Behavior = Annotated[Any, AfterValidator(_behavior), WithJsonSchema({"type": ["string", "integer", "null"]})]
Timestamp = Annotated[
    Any, AfterValidator(_milliseconds), WithJsonSchema({"type": ["string", "number", "null"]})
]
Attribute = Annotated[
    Any, AfterValidator(_attribute), WithJsonSchema({"type": [*_SCALAR, "array"], "items": {"type": _SCALAR}})
]
_VALUE = {"type": ["string", "number", "boolean"]}
_RANGE = {
    "type": "object",
    "properties": {"min": {"type": "number"}, "max": {"type": "number"}},
    "additionalProperties": False,
}
Conditions = dict[
    str, Annotated[Any, WithJsonSchema({"anyOf": [_VALUE, {"type": "array", "items": _VALUE}, _RANGE]})]
]
Named = Annotated[dict[str, Attribute], BeforeValidator(_few_names)]
Context = Annotated[Named, AfterValidator(by_column_name)]
