"""Each item's decayed sums. They add up in any order, so workers and stores can merge them freely."""

import threading
from collections.abc import Sequence

import numpy as np
from numba import types

from penchant.signals import DAY, HOUR, MINUTE
from penchant.signals.credits import Credits
from penchant.system.compiling import compile_kernel, inline
from penchant.system.hashing import KeyIndex, keys_of

HALF_LIVES = {"15m": 15 * MINUTE, "2h": 2 * HOUR, "1d": DAY, "14d": 14 * DAY}
SPANS = len(HALF_LIVES)
IDLE_LIMIT = 90 * DAY  # an item with no row for this long starts afresh, so that it can be forgotten
OVERALL = ""  # in place of an item's id: the sums over all items
TRENDING = 256

# A record is the times of its newest and first rows, then three sums for each half-life, as of the newest.
NEWEST, FIRST, SHOWN, CLICKED, EVENTS = 0, 1, 2, 2 + SPANS, 2 + 2 * SPANS
FIELDS = 2 + 3 * SPANS
EMPTY = np.array([-np.inf, np.inf] + [0.0] * 3 * SPANS)
_HALF_LIVES = tuple(map(float, HALF_LIVES.values()))


def records_of(items: np.ndarray, count: int, credits: Credits) -> np.ndarray:
    """items: [N] each row's item, numbered below `count` -> their records and then the overall one."""
    records = np.tile(EMPTY, (count + 1, 1))
    add_credits(records, items[credits.rows].astype(np.int64), credits.times, credits.amounts)
    return records


def merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two sets of records, [N, FIELDS], added row by row. Negative sums take credits back."""
    total = first.copy()
    _merge(total, np.ascontiguousarray(second))
    return total


class ItemCounters:
    """A process's copy of the records, by raw id, so that it serves every model. Safe between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._index = KeyIndex()
        self._records = EMPTY[None].copy()  # the last row stays empty, for the items that are absent
        self._heat: dict[str, float] = {}
        self._least_heat = -np.inf

    def __len__(self) -> int:
        return self._index.size

    def take(self, keys: np.ndarray) -> np.ndarray:
        """keys: [C] -> [C, FIELDS]"""
        with self._lock:
            return self._records.take(self._index.find(keys), axis=0)

    def put(self, ids: Sequence[str], records: np.ndarray) -> None:
        """Replace the records of these distinct ids."""
        keys = keys_of(ids)
        with self._lock:
            rows = self._index.add(keys)
            if len(self) >= len(self._records):
                room = np.tile(EMPTY, (len(self) * 5 // 4 + 1 - len(self._records), 1))
                self._records = np.concatenate([self._records, room])
            self._records[rows] = records
            self._note_heat(ids, records)

    def add(self, ids: Sequence[str], records: np.ndarray) -> None:
        """For a caller with no store to keep the totals, and one thread."""
        self.put(ids, merged(self.take(keys_of(ids)), records))

    def forget_idle(self) -> None:
        """Free the items that have passed the idle limit, by the newest row's time."""
        with self._lock:
            records = self._records[: len(self)]
            live = records[:, NEWEST] >= records[:, NEWEST].max(initial=-np.inf) - IDLE_LIMIT
            if not live.all():
                keys, self._index = self._index.keys()[live], KeyIndex()
                self._index.add(keys)
                self._records = np.concatenate([records[live], EMPTY[None]])

    def trending(self) -> list[str]:
        """The items with the most events in the last day or so."""
        with self._lock:
            return self._hottest()

    def _hottest(self) -> list[str]:
        return sorted(self._heat, key=self._heat.__getitem__, reverse=True)[:TRENDING]

    def _note_heat(self, ids: Sequence[str], records: np.ndarray) -> None:
        # Decay lowers every logarithm alike, so this order holds as time passes.
        events = records[:, EVENTS + list(HALF_LIVES).index("1d")]
        heat = np.where(events > 0, np.log2(events.clip(1e-300)) + records[:, NEWEST] / DAY, -np.inf)
        hot = np.flatnonzero(heat > self._least_heat).tolist()
        self._heat.update((ids[at], heat[at]) for at in hot if ids[at] != OVERALL)
        if len(self._heat) > 2 * TRENDING:
            self._heat = {id_: self._heat[id_] for id_ in self._hottest()}
            self._least_heat = min(self._heat.values())


@inline
def kept_share(age: float, span: int) -> float:
    """What is left of a sum after `age`."""
    return 0.0 if age > IDLE_LIMIT else np.exp2(-max(age, 0.0) / _HALF_LIVES[span])


def _merge_records(total: np.ndarray, other: np.ndarray) -> None:
    for row in range(len(total)):
        if other[row, NEWEST] == -np.inf:
            continue
        newest = max(total[row, NEWEST], other[row, NEWEST])
        own_age, other_age = newest - total[row, NEWEST], newest - other[row, NEWEST]
        total[row, NEWEST] = newest
        total[row, FIRST] = min(
            np.inf if own_age > IDLE_LIMIT else total[row, FIRST],
            np.inf if other_age > IDLE_LIMIT else other[row, FIRST],
        )
        for span in range(SPANS):
            own, others = kept_share(own_age, span), kept_share(other_age, span)
            for field in range(SHOWN + span, FIELDS, SPANS):
                total[row, field] = total[row, field] * own + other[row, field] * others


def _add_credits(records: np.ndarray, items: np.ndarray, times: np.ndarray, amounts: np.ndarray) -> None:
    """To each credit's item, and to the last record, which is the overall one."""
    single = np.empty((1, FIELDS))
    for credit, item in enumerate(items):
        single[0, NEWEST] = single[0, FIRST] = times[credit]
        for field in range(SHOWN, FIELDS):
            single[0, field] = amounts[credit, (field - SHOWN) // SPANS]
        _merge(records[item : item + 1], single)
        _merge(records[-1:], single)


RECORDS = types.float64[:, ::1]
_merge = compile_kernel(_merge_records, RECORDS, RECORDS)
add_credits = compile_kernel(
    _add_credits, RECORDS, types.int64[::1], types.float64[::1], types.boolean[:, ::1]
)
