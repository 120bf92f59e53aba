"""Features that a caller sends with a list of items, such as a search score or a bid for each."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

from penchant.errors import UserError
from penchant.records.names import column_name

MOST_FEATURES = 32
LONGEST_TEXT = 256  # of a name or a value

Features = Mapping[str, Sequence[str | float | None]]  # by name, a value for each item. None is blank


def read_features(given: Mapping[str, Any], count: int, field: str = "features") -> Features:
    """Under the names that a file's columns get."""
    if len(given) > MOST_FEATURES:
        raise UserError(f"{field}: there may be {MOST_FEATURES} names at most")
    features = {}
    for spelled, values in given.items():
        name = column_name(spelled[: LONGEST_TEXT + 1])
        if not 0 < len(name) <= LONGEST_TEXT or name in features:
            raise UserError(f"{field}: each name is there once, and is 1 to {LONGEST_TEXT} characters long")
        features[name] = values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != count:
            raise UserError(f"{field}.{name[:64]}: expected a list with a value for each of {count:,} items")
        if not _are_plain_numbers(values) and not all(map(_is_value, values)):
            raise UserError(
                f"{field}.{name[:64]}: a value is a finite number, null, or up to {LONGEST_TEXT} characters"
            )
    return features


def features_of(items: Sequence[str], features: Features, candidates: Sequence[str]) -> Features:
    """The candidates' values, for other items: a repeated one takes its first, and a further one blanks."""
    if not features or items == candidates:
        return features
    first = dict(zip(reversed(candidates), reversed(range(len(candidates))), strict=True))
    places = list(map(first.get, items, repeat(-1)))
    return {name: list(map([*values, None].__getitem__, places)) for name, values in features.items()}


def _are_plain_numbers(values: Sequence[Any]) -> bool:
    """The usual case, checked without a Python loop."""
    try:
        return sum(map(abs, values)) < 1e30
    except (TypeError, OverflowError):
        return False


def _is_value(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= LONGEST_TEXT and "\0" not in value
    return value is None or (isinstance(value, int | float) and abs(value) < 1e30)
