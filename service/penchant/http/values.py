"""Ids, timestamps and attributes, as callers send them."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo, WithJsonSchema

from penchant.bundles.features import MOST_DIMENSIONS
from penchant.records.entries import check_behavior, read_entries
from penchant.records.history import MAX_ID_BYTES, MOST_ATTRIBUTES, Activity
from penchant.records.ids import check_id, check_ids
from penchant.records.names import column_name
from penchant.records.timestamps import moment
from penchant.serving.refusals import check_count
from penchant.serving.settings import Settings

MOST_NAME_CHARACTERS = 256
MOST_ATTRIBUTE_CHARACTERS = 4096


def _counted_ids(values: Any, info: ValidationInfo) -> list[str]:
    """With the settings for context, a list that is too long is refused before it is read."""
    if info.context and type(values) is list and info.field_name:
        check_length(info.field_name, len(values), info.context)
    return check_ids(values)


def _history(values: Any, info: ValidationInfo) -> tuple[list[str], Activity | None]:
    if info.context and type(values) is list:
        check_length("history", len(values), info.context)
    return read_entries(values, check_ids)


def check_length(field: str, count: int, settings: Settings) -> None:
    if field in ("candidates", "item_ids", "similar_to"):
        field = field.replace("similar_to", "item_ids")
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
Behavior = Annotated[
    Any, AfterValidator(check_behavior), WithJsonSchema({"type": ["string", "integer", "null"]})
]
Timestamp = Annotated[Any, AfterValidator(moment), WithJsonSchema({"type": ["string", "number", "null"]})]
_ENTRY = {
    "type": "object",
    "properties": {
        "item_id": _ID,
        "behavior": {"type": "string"},
        "timestamp": {"type": ["string", "number"]},
    },
    "required": ["item_id"],
}
History = Annotated[
    Any, AfterValidator(_history), WithJsonSchema({"type": "array", "items": {"anyOf": [_ID, _ENTRY]}})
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
FeatureValues = dict[str, Annotated[Any, WithJsonSchema({"type": "array", "items": {"type": _SCALAR}})]]
Named = Annotated[dict[str, Attribute], BeforeValidator(_few_names)]
Context = Annotated[Named, AfterValidator(by_column_name)]
