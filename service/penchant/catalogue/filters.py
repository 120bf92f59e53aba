"""Which items' attributes match a filter, such as {"brand": ["a", "b"], "price": {"max": 50}}."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from penchant.bundles.features import SEPARATOR, number, spelling
from penchant.catalogue.live_table import with_room
from penchant.errors import UserError
from penchant.records.amounts import plain_number
from penchant.records.names import column_name

LONGEST_VALUE = 256  # characters of a value, and values of an attribute
MOST_CHOICES = 10_000  # values in one filter
MOST_NAMES = 32
CHANGES_PER_SWEEP = 1000  # or more, in a large catalogue

Filter = Mapping[str, Any]


class Condition(NamedTuple):
    """An item matches if one of its values is among the texts, or within the bounds."""

    name: str
    texts: Sequence[str] = ()
    bounds: tuple[float, float] | None = None


def conditions_of(filter: Filter) -> list[Condition]:
    if len(filter) > MOST_NAMES:
        raise UserError(f"filter: there may be {MOST_NAMES} names at most")
    if sum(len(wanted) for wanted in filter.values() if isinstance(wanted, list | tuple)) > MOST_CHOICES:
        raise UserError(f"filter: there may be {MOST_CHOICES:,} values at most")
    conditions = []
    for name, wanted in filter.items():
        try:
            conditions.append(_condition(column_name(name), wanted))
        except ValueError as error:
            raise UserError(f"filter.{name[:64]}: {error}") from None
    return conditions


def _condition(name: str, wanted: Any) -> Condition:
    if isinstance(wanted, Mapping):
        if not wanted or wanted.keys() - {"min", "max"} or not all(map(_is_number, wanted.values())):
            raise ValueError('a range has a number for "min", for "max", or for both')
        low, high = wanted.get("min", -math.inf), wanted.get("max", math.inf)
        if low > high:
            raise ValueError("min is above max, so nothing could match")
        return Condition(name, bounds=(low, high))
    values = wanted if isinstance(wanted, list | tuple) else [wanted]
    if not values or not all(isinstance(value, str | int) or _is_number(value) for value in values):
        raise ValueError("expected a string, a number, a boolean, a list of one or more of them, or a range")
    texts = [part for value in values for part in _parts(spelling(value)) or [""]]
    if not all(0 < len(text) <= LONGEST_VALUE for text in texts):
        raise ValueError(f"a value is 1 to {LONGEST_VALUE} characters long")
    return Condition(name, texts)


def is_too_long(value: object) -> bool:
    """A description or an embedding, which no filter can name, and which is not worth its memory."""
    if isinstance(value, str):
        return len(value) > LONGEST_VALUE and not 0 < value.count(SEPARATOR) < LONGEST_VALUE
    return isinstance(value, list | tuple) and len(value) > LONGEST_VALUE


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _parts(text: str) -> list[str]:
    return list(filter(None, map(spelling, text.split(SEPARATOR))))


def _amount(text: str) -> float | None:
    try:
        return number(plain_number(text))
    except UserError:
        return None


def _key(text: str) -> str | float:
    """5.5 and 5.50 are one price, but 007 and 7 are two codes."""
    amount = number(text) if "." in text else None
    return text if amount is None else amount


class AttributeIndex:
    """One attribute of every item, as a code for each distinct value. Its owner keeps threads apart."""

    def __init__(self) -> None:
        self._codes = np.zeros(0, np.intp)  # by row; 0 is blank
        self._changes = 0  # since the last sweep
        self._clear_values()

    def _clear_values(self) -> None:
        self._code_of = {"": 0}
        self._codes_with: dict[str | float, list[int]] = defaultdict(list)  # by each of several values
        self._amounts, self._amount_codes = array("d"), array("q")

    @property
    def is_blank(self) -> bool:
        return not self._codes.any()

    def put(self, rows: np.ndarray, values: Iterable[object]) -> None:
        self._codes = with_room(self._codes, int(rows.max()) + 1)
        known = self._code_of.get
        self._codes[rows] = [(type(value) is str and known(value)) or self._code(value) for value in values]
        self._changes += len(rows)
        if self._changes > max(CHANGES_PER_SWEEP, len(self._codes) // 16):
            self._sweep()

    def _sweep(self) -> None:
        """Forget the values that no item has any more, once they are a third of all."""
        self._changes, texts = 0, list(self._code_of)
        live = np.flatnonzero(np.bincount(self._codes))
        if 3 * len(live) < 2 * len(texts):
            self._clear_values()
            renumbered = np.zeros(len(texts), np.intp)
            renumbered[live] = [self._code(texts[code]) for code in live.tolist()]
            self._codes = renumbered[self._codes]

    def matches(self, condition: Condition, rows: np.ndarray) -> np.ndarray:
        """rows: [C] -> [C] bool"""
        wanted = np.zeros(len(self._code_of), bool)
        for text in set(condition.texts):
            wanted[self._codes_with.get(_key(text), [])] = True
        if condition.bounds:
            if not self._amounts:
                raise UserError(f"filter.{condition.name}: a range needs numbers, and no item has one there")
            amounts, (low, high) = np.array(self._amounts), condition.bounds
            wanted[np.array(self._amount_codes)[(amounts >= low) & (amounts <= high)]] = True
        return wanted.take(self._codes.take(rows))

    def _code(self, value: object) -> int:
        text = spelling(value)
        if text not in self._code_of:
            code = self._code_of[text] = len(self._code_of)
            for part in _parts(text):
                self._codes_with[_key(part)].append(code)
                if (amount := _amount(part)) is not None:
                    self._amounts.append(amount)
                    self._amount_codes.append(code)
        return self._code_of[text]
