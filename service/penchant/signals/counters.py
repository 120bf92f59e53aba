"""Each item's decayed sums. They add up in any order, so workers and stores can merge them freely.

An item has a record of all its events, and a series for each behaviour, which lacks SHOWN and FIRST.
"""

import threading
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import types

from penchant.records.feedback import DAY, HOUR, MINUTE
from penchant.signals.audience import Audiences
from penchant.signals.credits import COUNTS_IN_SERIES, CREDITED_IN_SERIES, Additions, Credits
from penchant.system.compiling import compile_kernel, inline
from penchant.system.hashing import ABSENT, KEY_OF_EMPTY_ID, KeyIndex

HALF_LIVES = {"15m": 15 * MINUTE, "2h": 2 * HOUR, "1d": DAY, "14d": 14 * DAY}
SPANS = len(HALF_LIVES)
IDLE_LIMIT = 90 * DAY  # an item with no row for this long starts afresh, so that it can be forgotten
OVERALL = ""  # in place of an item's id: the sums over all items
OVERALL_KEY = KEY_OF_EMPTY_ID
TRENDING = 256

# A record is the times of its newest and first rows, then three sums for each half-life, as of the newest.
NEWEST, FIRST, SHOWN, CLICKED, EVENTS = 0, 1, 2, 2 + SPANS, 2 + 2 * SPANS
FIELDS = 2 + 3 * SPANS
EMPTY = np.array([-np.inf, np.inf] + [0.0] * 3 * SPANS)
_SERIES_FACTOR = np.int64(0x2545F4914F6CDD1D)
_LONGEST = float(max(HALF_LIVES.values()))
_MULTIPLES = tuple(longer // shorter for shorter, longer in pairwise(HALF_LIVES.values()))


class Series(NamedTuple):
    """Sums from behaviours' series, to be read in place of an item's own clicks and events."""

    behaviors: np.ndarray  # keys
    moves: np.ndarray  # [M, 3] a place among those, the first field of its sums, and the one that they go to
    fields: int  # of the records that result


def series_keys(item_keys: np.ndarray, behavior: int | np.ndarray) -> np.ndarray:
    """Where the items' records of one behaviour lie. behavior: its key, from `keys_of`"""
    return item_keys + np.multiply(behavior, _SERIES_FACTOR)


def sums_of(credits: Credits, sign: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Keys and records: of the credits' items, of their series, and overall. -1 takes the credits back."""
    own = credits.additions()
    keys, records = _summed(credits.keys[own.rows], own)
    parts = [(keys, records)]
    credits = credits.at(credits.flags & (COUNTS_IN_SERIES | CREDITED_IN_SERIES) != 0)
    for behavior in np.unique(credits.behaviors):
        additions = credits.additions([behavior])
        keys, records = _summed(credits.keys[additions.rows], additions)
        records[:, FIRST] = np.inf
        parts.append((series_keys(keys, behavior), records))
    keys, records = map(np.concatenate, zip(*parts, strict=True))
    records[:, SHOWN:] *= sign
    return keys, records


def empty_records(count: int, additions: Additions) -> np.ndarray:
    """With room for every kind of amount."""
    records = np.zeros((count, SHOWN + SPANS * additions.amounts.shape[1]))
    records[:, :FIELDS] = EMPTY
    return records


def _summed(keys: np.ndarray, additions: Additions) -> tuple[np.ndarray, np.ndarray]:
    rows = (index := KeyIndex()).add(keys)
    records = empty_records(index.size + 1, additions)
    add_credits(records, rows, additions.times, additions.amounts)
    return np.append(index.keys(), OVERALL_KEY), records


class ItemCounters:
    """Records by the key of an item's raw id, so that they serve every model. Safe between threads."""

    def __init__(self) -> None:
        self.audiences = Audiences()
        self._lock = threading.Lock()
        self._index = KeyIndex()
        self._records = EMPTY[None].copy()  # the last row stays empty, for the items that are absent
        self._heat: dict[int, float] = {}
        self._least_heat = -np.inf

    def __len__(self) -> int:
        return self._index.size

    def take(self, keys: np.ndarray, series: Series | None = None) -> np.ndarray:
        """keys: [C] -> [C, FIELDS], or as many fields as `series` asks for"""
        with self._lock:
            rows = self._index.find(keys)
            if series is None:
                return self._records.take(rows, axis=0)
            others = self._index.find(series_keys(keys, series.behaviors[:, None]).ravel())
            return _with_series(self._records, rows, others, series.moves, series.fields)

    def items(self) -> int:
        """How many have a record."""
        keys, records = self.all()
        return int(_is_item(keys, records).sum())

    def all(self) -> tuple[np.ndarray, np.ndarray]:
        """Keys, and a copy of their records."""
        with self._lock:
            return self._index.keys(), self._records[: len(self)].copy()

    def add(self, keys: np.ndarray, records: np.ndarray) -> None:
        """keys: [N]; records: [N, FIELDS]"""
        with self._lock:
            rows = self._rows(keys)
            _merge(self._records, rows, records)
            self._note_heat(keys, self._records[rows])

    def replace(self, other: "ItemCounters") -> None:
        with self._lock:
            self._index, self._records = other._index, other._records
            self._heat, self._least_heat = other._heat, other._least_heat
        self.audiences.replace(other.audiences)

    def _rows(self, keys: np.ndarray) -> np.ndarray:
        rows = self._index.add(keys)
        if len(self) >= len(self._records):
            room = np.tile(EMPTY, (len(self) * 5 // 4 + 1 - len(self._records), 1))
            self._records = np.concatenate([self._records, room])
        return rows

    def forget_idle(self) -> None:
        """Free the items that have passed the idle limit, by the newest row's time."""
        with self._lock:
            records = self._records[: len(self)]
            live = records[:, NEWEST] >= records[:, NEWEST].max(initial=-np.inf) - IDLE_LIMIT
            if not live.all():
                keys, self._index = self._index.keys()[live], KeyIndex()
                self._index.add(keys)
                self._records = np.concatenate([records[live], EMPTY[None]])
                self.audiences.keep(keys)

    def trending(self) -> np.ndarray:
        """The keys of the items with the most events in the last day or so."""
        with self._lock:
            return np.array(self._hottest(), np.int64)

    def _hottest(self) -> list[int]:
        return sorted(self._heat, key=self._heat.__getitem__, reverse=True)[:TRENDING]

    def _note_heat(self, keys: np.ndarray, records: np.ndarray) -> None:
        # Decay lowers every logarithm alike, so this order holds as time passes.
        events = records[:, EVENTS + list(HALF_LIVES).index("1d")]
        heat = np.where(events > 0, np.log2(events.clip(1e-300)) + records[:, NEWEST] / DAY, -np.inf)
        hot = (heat > self._least_heat) & _is_item(keys, records)
        self._heat.update(zip(keys[hot].tolist(), heat[hot].tolist(), strict=True))
        if len(self._heat) > 2 * TRENDING:
            self._heat = {key: self._heat[key] for key in self._hottest()}
            self._least_heat = min(self._heat.values())


def _is_item(keys: np.ndarray, records: np.ndarray) -> np.ndarray:
    return (records[:, FIRST] < np.inf) & (keys != OVERALL_KEY)


@inline
def kept_shares(age: float) -> tuple[float, float, float, float]:
    """What is left of each sum after `age`. One half-life is a multiple of the next, which saves powers."""
    longest = 0.0 if age > IDLE_LIMIT else np.exp2(-max(age, 0.0) / _LONGEST)
    third = longest ** _MULTIPLES[2]
    second = third ** _MULTIPLES[1]
    return second ** _MULTIPLES[0], second, third, longest


@inline
def _fade_to(records: np.ndarray, row: int, time: float) -> None:
    age = time - records[row, NEWEST]
    if age > 0:
        records[row, NEWEST] = time
        if age > IDLE_LIMIT:
            records[row, FIRST] = np.inf
        for span, kept in enumerate(kept_shares(age)):
            for field in range(SHOWN + span, records.shape[1], SPANS):
                records[row, field] *= kept


def _merge_records(records: np.ndarray, rows: np.ndarray, others: np.ndarray) -> None:
    for at, row in enumerate(rows):
        _fade_to(records, row, others[at, NEWEST])
        age = records[row, NEWEST] - others[at, NEWEST]
        if age <= IDLE_LIMIT:
            records[row, FIRST] = min(records[row, FIRST], others[at, FIRST])
            for span, kept in enumerate(kept_shares(age)):
                for field in range(SHOWN + span, FIELDS, SPANS):
                    records[row, field] += others[at, field] * kept


def _add_credits(records: np.ndarray, items: np.ndarray, times: np.ndarray, amounts: np.ndarray) -> None:
    """In order of time: to each credit's item, and to the last record, which is the overall one."""
    for credit, item in enumerate(items):
        for row in (item, len(records) - 1):
            _fade_to(records, row, times[credit])
            records[row, FIRST] = min(records[row, FIRST], times[credit])
            for field in range(SHOWN, records.shape[1]):
                records[row, field] += amounts[credit, (field - SHOWN) // SPANS]


def _take_with_series(
    records: np.ndarray, rows: np.ndarray, others: np.ndarray, moves: np.ndarray, fields: int
) -> np.ndarray:
    """rows: [C]; others: [behaviours * C]"""
    taken, kept = np.zeros((len(rows), fields)), kept_shares(0.0)
    for at, row in enumerate(rows):
        for field in range(CLICKED):
            taken[at, field] = records[row, field]
        faded = ABSENT
        for move in range(len(moves)):
            other = others[moves[move, 0] * len(rows) + at]
            if other == ABSENT:
                continue
            if other != faded:
                _fade_to(taken, at, records[other, NEWEST])
                faded = other
                kept = kept_shares(taken[at, NEWEST] - records[other, NEWEST])
            for span in range(SPANS):
                taken[at, moves[move, 2] + span] += kept[span] * records[other, moves[move, 1] + span]
    return taken


RECORDS = types.float64[:, ::1]
_with_series = compile_kernel(
    _take_with_series, RECORDS, types.int64[::1], types.int64[::1], types.int64[:, ::1], types.int64
)
_merge = compile_kernel(_merge_records, RECORDS, types.int64[::1], RECORDS)
add_credits = compile_kernel(
    _add_credits, RECORDS, types.int64[::1], types.float64[::1], types.boolean[:, ::1]
)
