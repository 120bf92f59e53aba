"""What an id is: a string or an integer, kept as text. It loads no NumPy, because `Client` uses it."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from penchant.errors import UserError
from penchant.records.history import MAX_ID_BYTES

ID_LENGTHS = frozenset(range(1, MAX_ID_BYTES + 1))


def as_id(value: object) -> str:
    """The text of an id, of any length. Enough for looking one up."""
    if isinstance(value, (str, int, Integral)) and not isinstance(value, bool):
        return str(value)
    raise UserError("an id is a string or an integer")


def as_ids(values: Iterable[Any]) -> list[str]:
    if isinstance(values, str):
        raise UserError("expected a list of ids, and got one string")
    plain = values.tolist() if hasattr(values, "tolist") else list(values)
    kinds = set(map(type, plain))
    return plain if kinds == {str} else list(map(str if kinds <= {int, str} else as_id, plain))


def check_id(value: object) -> str:
    """The text of an id that may be stored."""
    text = value if type(value) is str else as_id(value)
    if not 0 < len(text.encode()) <= MAX_ID_BYTES or "\0" in text:
        raise UserError(f"an id is 1 to {MAX_ID_BYTES} bytes long, and holds no NUL")
    return text


def check_ids(values: Any) -> list[str]:
    if type(values) is not list:
        raise UserError("expected a list of ids")
    if _are_short_ascii(values):
        return values
    if {int, str}.issuperset(map(type, values)) and _are_short_ascii(spelled := list(map(str, values))):
        return spelled
    ids: list[str] = []
    try:
        for value in values:
            ids.append(check_id(value))
    except ValueError as error:
        raise UserError(f"at position {len(ids)}, {error}") from None
    return ids


def _are_short_ascii(values: list[Any]) -> bool:
    """The usual case, checked without a Python loop."""
    try:
        text = "".join(values)
    except TypeError:
        return False
    return text.isascii() and "\0" not in text and ID_LENGTHS.issuperset(map(len, values))
