"""Attributes and context as weighted rows of an embedding table. Training and serving both call this."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from penchant.errors import UserError
from penchant.records.amounts import plain_number
from penchant.records.names import folded

BLANK = 0
UNSEEN = 1
FIRST_VALUE = 2
SEPARATOR = "|"
MOST_VALUES = 32  # of one multi-valued attribute; further ones are ignored
MOST_DIMENSIONS = 4096  # of a vector
FURTHEST = 4  # spreads from the centre, so that a vector on the wrong scale cannot top every list

FeatureKind = Literal["categorical", "multi", "numeric", "linear", "vector"]
Bag = list[tuple[int, float]]

BETWEEN_NUMBERS = str.maketrans(dict.fromkeys("|,;[](){}", " "))
WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")


def spelling(value: object) -> str:
    """One text for a value, whether it came from JSON, a spreadsheet or a dataframe."""
    if value is None:
        return ""
    if isinstance(value, list | tuple):
        return SEPARATOR.join(map(spelling, value))
    text = str(value).strip()
    if whole := WHOLE_FLOAT.fullmatch(text):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else text


def parts(text: str) -> list[str]:
    """The distinct values of a multi-valued attribute."""
    return list(dict.fromkeys(filter(None, map(spelling, text.split(SEPARATOR)))))[:MOST_VALUES]


def number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def vector(text: str) -> np.ndarray | None:
    """From `0.1|0.2`, as a list is spelled, or from a cell such as `[0.1, 0.2]` or `0.1 0.2`."""
    try:
        numbers = np.array(text.translate(BETWEEN_NUMBERS).split(), float)
    except ValueError:
        return None
    return numbers if len(numbers) and (np.abs(numbers) < 1e30).all() else None


@dataclass(frozen=True)
class Feature:
    """A categorical value is one row, and several values are their mean. A numeric value lies between
    the rows of two knots, so its effect can be any curve. A linear value scales one row,
    and a vector has a row for each of its numbers."""

    name: str
    kind: FeatureKind
    values: tuple[str, ...] = ()
    knots: tuple[float, ...] = ()
    centre: tuple[float, ...] = ()  # the mean of the vectors in training,
    spread: float = 1.0  # and their usual distance from it
    folds: bool = False  # whether a value is the same in any case and Unicode form

    @property
    def size(self) -> int:
        return FIRST_VALUE + (1 if self.kind == "linear" else len(self.values or self.knots or self.centre))

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {self._key(value): row for row, value in enumerate(self.values, FIRST_VALUE)}

    def _key(self, text: str) -> str:
        return folded(text) if self.folds else text

    def with_values(self, texts: Iterable[str]) -> "Feature":
        """Those that it lacks follow its own, each in its first spelling."""
        spellings: dict[str, str] = {}
        for text in (*self.values, *texts):
            spellings.setdefault(self._key(text), text)
        return replace(self, values=tuple(spellings.values()))

    @property
    def is_number(self) -> bool:
        return self.kind in ("numeric", "linear")

    def as_in_files(self, value: Any) -> Any:
        """`$5.50` as the plain number that a file's column would have given training."""
        if self.kind == "vector":
            return spelling(value)  # a fraction of a list's memory
        if not isinstance(value, str) or self._key(spelling(value)) in self._rows:
            return value
        try:
            plain = spelling(plain_number(spelling(value)))
        except UserError:
            return value
        return plain if self.is_number or plain in self._rows else value

    def accepts(self, value: object) -> bool:
        text = spelling(value)
        if self.kind == "vector":
            return not text or self._standardised(text) is not None
        return self.kind in ("categorical", "multi") or not text or number(text) is not None

    def check(self, value: object) -> None:
        """Refuse an item's value that could only be read as one that training never saw."""
        if self.is_number:
            plain_number(spelling(value))
        elif self.kind == "vector" and not self.accepts(value):
            raise UserError(f"expected a list of {len(self.centre)} numbers, as in training")

    def bag(self, value: object) -> Bag:
        text = spelling(value)
        if not text:
            return [(BLANK, 1.0)]
        if self.kind == "categorical":
            return [(self._rows.get(self._key(text), UNSEEN), 1.0)]
        if self.kind == "multi":
            values = parts(self._key(text))
            return [(self._rows.get(part, UNSEEN), 1 / len(values)) for part in values] or [(BLANK, 1.0)]
        if self.kind == "vector":
            weights = self._standardised(text)
            return [(UNSEEN, 1.0)] if weights is None else list(enumerate(weights.tolist(), FIRST_VALUE))
        amount = number(text)
        if amount is None:
            return [(UNSEEN, 1.0)]
        return [(FIRST_VALUE, amount)] if self.kind == "linear" else self._between_knots(amount)

    def rows(self, value: object, count: int) -> list[int]:
        """The rows of up to `count` values that training saw, filled up with blanks."""
        return ([row for row, _ in self.bag(value) if row >= FIRST_VALUE] + [BLANK] * count)[:count]

    def embed(self, value: object, table: np.ndarray) -> np.ndarray:
        """table: [size, D] -> [D]"""
        return np.sum([weight * table[row] for row, weight in self.bag(value)], axis=0)

    def bags(self, values: Sequence[object]) -> tuple[np.ndarray, np.ndarray]:
        """Rows and weights, each [N, K], filled up with weights of 0."""
        bags = [self.bag(value) for value in values]
        longest = max(map(len, bags))
        both = np.array([bag + [(BLANK, 0.0)] * (longest - len(bag)) for bag in bags])
        return both[..., 0].astype(np.int64), both[..., 1].astype(np.float32)

    def dense_bags(self, values: Sequence[object]) -> np.ndarray:
        """A weight for every row, [N, size], which suits a vector."""
        weights = np.zeros((len(values), self.size), np.float32)
        for own, value in zip(weights, values, strict=True):
            rows, amounts = zip(*self.bag(value), strict=True)
            own[list(rows)] = amounts
        return weights

    def embed_each(self, values: Sequence[object], table: np.ndarray) -> np.ndarray:
        """table: [size, D] -> [N, D]"""
        if self.kind == "vector":
            return self.dense_bags(values) @ table
        rows, weights = self.bags(values)
        return np.einsum("nk,nkd->nd", weights, table[rows])

    def _standardised(self, text: str) -> np.ndarray | None:
        numbers = vector(text)
        if numbers is None or len(numbers) != len(self.centre):
            return None
        weights = (numbers - self.centre) / self.spread
        return weights / max(1, np.linalg.norm(weights) / FURTHEST)

    def _between_knots(self, amount: float) -> Bag:
        above = bisect_right(self.knots, amount)
        if above in (0, len(self.knots)):
            return [(FIRST_VALUE + max(above - 1, 0), 1.0)]
        low, high = self.knots[above - 1 : above + 1]
        share = (amount - low) / (high - low)
        return [(FIRST_VALUE + above - 1, 1 - share), (FIRST_VALUE + above, share)]
