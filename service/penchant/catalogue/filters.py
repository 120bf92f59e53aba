"""Which items' attributes match a filter, such as {"brand": ["a", "b"], "price": {"max": 50}}."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from penchant.bundles.features import MOST_VALUES, SEPARATOR, number, spelling
from penchant.catalogue.live_table import with_room
from penchant.errors import UserError
from penchant.records.amounts import plain_number
from penchant.records.names import column_name, folded, is_identifier

LONGEST_VALUE = 256  # characters of a value, and values of an attribute
MOST_CHOICES = 10_000  # values in one filter
MOST_NAMES = 32
CHANGES_PER_SWEEP = 1000  # or more, in a large catalogue

Filter = Mapping[str, Any]


class Condition(NamedTuple):
    """An item matches if one of its values is among the texts, or within the bounds."""

    name: str
    field: str  # of the request, for messages
    texts: Sequence[str] = ()
    bounds: tuple[float, float] | None = None
    negated: bool = False


def conditions_of(filter: Filter, field: str = "filter") -> list[Condition]:
    if len(filter) > MOST_NAMES:
        raise UserError(f"{field}: there may be {MOST_NAMES} names at most")
    conditions, room = [], MOST_CHOICES
    for name, wanted in filter.items():
        own = f"{field}.{name[:64]}"
        negated = isinstance(wanted, Mapping) and wanted.keys() == {"not"}
        wanted = wanted["not"] if negated else wanted
        try:
            texts, bounds = (
                ([], _bounds(wanted)) if isinstance(wanted, Mapping) else (_texts(wanted, room), None)
            )
        except ValueError as error:
            raise UserError(f"{own}: {error}") from None
        conditions.append(Condition(column_name(name[:LONGEST_VALUE]), own, texts, bounds, negated))
        room -= len(texts)
    return conditions


def _bounds(wanted: Mapping[str, Any]) -> tuple[float, float]:
    if not wanted or wanted.keys() - {"min", "max"} or not all(map(_is_number, wanted.values())):
        raise ValueError('a range has a number for "min", for "max", or for both. "not" stands alone')
    low, high = float(wanted.get("min", -math.inf)), float(wanted.get("max", math.inf))
    if low > high:
        raise ValueError("min is above max, so nothing could match")
    return low, high


def _texts(wanted: Any, room: int) -> list[str]:
    """The values are counted before any is read, and those that are joined by `|` count too."""
    values = wanted if isinstance(wanted, list | tuple) else [wanted]
    if len(values) > room or sum(v.count(SEPARATOR) + 1 for v in values if isinstance(v, str)) > room:
        raise ValueError(f"a filter may have {MOST_CHOICES:,} values at most")
    if not values or not all(isinstance(value, str | int) or _is_number(value) for value in values):
        raise ValueError("expected a string, a number, a boolean, a list of one or more of them, or a range")
    texts = [part for value in values for part in _parts(spelling(value)) or [""]]
    if not all(0 < len(text) <= LONGEST_VALUE for text in texts):
        raise ValueError(f"a value is 1 to {LONGEST_VALUE} characters long")
    return texts


def is_too_long(value: object) -> bool:
    """A description or an embedding, which no filter can name, and which is not worth its memory."""
    if isinstance(value, str):
        return len(value) > LONGEST_VALUE and not 0 < value.count(SEPARATOR) < LONGEST_VALUE
    return isinstance(value, list | tuple) and len(value) > LONGEST_VALUE


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _parts(text: str) -> list[str]:
    return list(filter(None, map(spelling, text.split(SEPARATOR))))


def _amount(text: str) -> float:
    try:
        amount = number(plain_number(text))
    except UserError:
        amount = None
    return math.nan if amount is None else amount


class AttributeIndex:
    """One attribute of every item, as a code for each distinct value. Its owner keeps threads apart."""

    def __init__(self, name: str) -> None:
        self._name, self._is_exact = name, is_identifier(name)
        self._codes = np.zeros(0, np.intp)  # by row; 0 is blank
        self._changes = 0  # since the last sweep
        self._clear_values()

    def _clear_values(self) -> None:
        self._code_of = {"": 0}
        self._codes_with: dict[str | float, list[int]] = defaultdict(list)  # by each of several values
        # A code stands for one value or several. These have an entry for each, and one for the blank.
        self._amounts, self._keys, self._owners = array("d", [math.nan]), array("q", [0]), array("q", [0])
        self._starts = array("q", [0, 1])  # by code, its first entry
        self._most_values, self._has_numbers = 1, False

    @property
    def is_text(self) -> bool:
        return not self._has_numbers and bool(self._codes.any())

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
        wanted = np.full(len(self._code_of), condition.negated)
        codes: Any = [
            code for text in set(condition.texts) for code in self._codes_with.get(self._key(text), ())
        ]
        if condition.bounds:
            amounts, (low, high) = np.asarray(self._amounts), condition.bounds
            codes = np.asarray(self._owners)[(amounts >= low) & (amounts <= high)]
        wanted[codes] = not condition.negated
        return wanted.take(self._codes.take(rows))

    def amounts(self, rows: np.ndarray) -> np.ndarray:
        """rows: [C] -> [C] each item's first value, or NaN if that is no number"""
        return np.asarray(self._amounts).take(np.asarray(self._starts).take(self._codes.take(rows)))

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """rows: [C] -> [W, C] a hash of each of the items' first `MOST_VALUES` values, filled up with 0"""
        codes, starts, keys = self._codes.take(rows), np.asarray(self._starts), np.asarray(self._keys)
        if self._most_values == 1:
            return keys.take(codes)[None]
        entries = starts.take(codes) + np.arange(min(self._most_values, MOST_VALUES))[:, None]
        return keys.take(entries * (entries < starts.take(codes + 1)))

    def _key(self, text: str) -> str | float:
        """5.5 and 5.50 are one price, but 007 and 7 are two codes."""
        if self._is_exact:
            return text
        amount = number(text) if "." in text else None
        return folded(text) if amount is None else amount

    def _code(self, value: object) -> int:
        text = spelling(value)
        if text not in self._code_of:
            parts = {self._key(part): part for part in _parts(text)}
            if not parts:
                return 0
            code = self._code_of[text] = len(self._code_of)
            for key, part in parts.items():
                self._codes_with[key].append(code)
                self._amounts.append(_amount(part))
                self._keys.append(hash(f"{self._name}\0{key}"))
                self._owners.append(code)
                self._has_numbers |= not math.isnan(self._amounts[-1])
            self._starts.append(len(self._keys))
            self._most_values = max(self._most_values, len(parts))
        return self._code_of[text]
