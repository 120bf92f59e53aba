"""Each item's audience: the summed tastes of those who clicked it, and of those who were shown it.

A taste depends on the audiences of its time, so credits are walked in order of time. A store's counter,
a recount and training all take the same walk. What it adds cannot be taken back, and can only fade.
"""

import threading
from typing import NamedTuple

import numpy as np
from numba import types

from penchant.records.feedback import DAY
from penchant.signals import EVENT_WINDOW
from penchant.signals.credits import (
    COUNTS,
    COUNTS_IN_SERIES,
    CREDITED_IN_SERIES,
    IS_CLICK,
    NO_BEHAVIOR,
    Credits,
)
from penchant.signals.tastes import (
    CLICKED,
    CLICKERS,
    CLICKS,
    COUNT,
    COVARIANCE,
    CROWD_ROWS,
    LANES,
    LASTING,
    MEAN,
    NUMBERS,
    PRIOR,
    SHOWN,
    SUMS,
    TIMES,
    UNCENTRED,
    UNDAMPED,
    WIDTH,
    Clicks,
    work_out_taste,
)
from penchant.system.compiling import compile_kernel, inline
from penchant.system.hashing import KeyIndex

MEMORY = np.float32(1000)  # each new taste in a sum fades the earlier ones by one part in this many
DAILY_CLICKS = 50  # of one user. Their further ones move their items, but not what all tastes are set against
LEAST_LIKENESS = 0.05  # chance gives this much
FEWEST_CLICKERS = 10
CROWD = 0  # in place of an item's key
IN_CROWD = LANES  # a further column of `Steps.lanes`
FIRST_ITEM = CROWD_ROWS + LANES  # the lanes before it stay empty, for the items that are absent

#: A row of a table, or what to add to one. Stores keep these.
SUM = np.dtype([("key", "<i8"), ("lane", "u1"), ("sums", "<f4", WIDTH + 1)])


class Audiences:
    """By the key of an item's raw id, in order of first appearance. Safe between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._index = KeyIndex()
        self._keys = np.zeros(0, np.int64)  # by row, and then room for more
        self._sums = np.zeros((FIRST_ITEM, WIDTH + 1), np.float32)

    def __len__(self) -> int:
        return self._index.size

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table itself, and each item's place in it."""
        with self._lock:
            return self._sums, _places(self._index.find(keys))

    def make_room(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `find`, for items that may be new."""
        with self._lock:
            rows = self._index.add(keys)
            if len(self) > len(self._keys):
                room = len(self) * 5 // 4 - len(self._keys)
                self._keys = np.pad(self._keys, (0, room))
                self._sums = np.pad(self._sums, [(0, LANES * room), (0, 0)])
            self._keys[rows] = keys
            return self._sums, _places(rows)

    def add(self, rows: np.ndarray) -> None:
        """rows: [N] of SUM"""
        places, is_item = rows["lane"].astype(np.int64), rows["key"] != CROWD
        sums, firsts = self.make_room(rows["key"][is_item])
        places[is_item] += firsts
        _merge(sums, places, rows["sums"].copy())

    def all(self) -> np.ndarray:
        """[N] of SUM, without the empty rows"""
        with self._lock:
            return _rows_of(self._keys, self._sums)

    def replace(self, other: "Audiences") -> None:
        with self._lock:
            self._index, self._keys, self._sums = other._index, other._keys, other._sums

    def keep(self, keys: np.ndarray) -> None:
        """Free all other items."""
        rows, kept = self.all(), Audiences()
        kept.add(rows[np.isin(rows["key"], np.append(keys, CROWD))])
        self.replace(kept)

    def closest(self, taste: np.ndarray, count: int, newest: int | None = None) -> np.ndarray:
        """The keys of the items whose clickers are most like `taste`. newest: how many items to search"""
        with self._lock:
            first = max(len(self) - (newest or len(self)), 0)
            keys = self._keys[first : len(self)]
            sums = self._sums[FIRST_ITEM + LANES * first + CLICKERS :: LANES][: len(keys)]
        likeness = sums[:, :WIDTH] @ taste / (sums[:, COUNT] + PRIOR)
        alike = np.flatnonzero(likeness > LEAST_LIKENESS)
        return keys[alike[np.argpartition(-likeness[alike], count)[:count]] if len(alike) > count else alike]

    def tastes(self, keys: np.ndarray) -> np.ndarray:
        """[N, WIDTH] each item's clickers', summed. Zero where they are too few to tell."""
        sums, places = self.find(keys)
        return sums[places + CLICKERS, :WIDTH] * (sums[places + CLICKERS, COUNT:] >= FEWEST_CLICKERS)

    def learn(self, credits: Credits, new: np.ndarray) -> np.ndarray:
        """What the credits at the places `new` would add, as [N] of SUM. The others are their users' past."""
        delta = Audiences()
        Walk(self, credits, new, delta).until(np.inf)
        return delta.all()


class Steps(NamedTuple):
    """N credits, in order of time, and then by what their users had clicked."""

    times: np.ndarray
    places: np.ndarray
    lanes: np.ndarray  # [N, LANES + 1] bool: where its user's taste is added
    starts: np.ndarray  # of that user's earlier clicks
    stops: np.ndarray


class Walk:
    """Adds credits to `audiences`, or `into` others, in order of time, as their only writer."""

    def __init__(
        self,
        audiences: Audiences,
        credits: Credits,
        new: np.ndarray | None = None,
        into: Audiences | None = None,
    ) -> None:
        users, keys, times, behaviors, flags = credits
        is_click = flags & IS_CLICK != 0
        clicks = np.flatnonzero(is_click)
        clicks = clicks[np.lexsort((keys[clicks], times[clicks], users[clicks]))]
        clock = users[clicks] + 1j * times[clicks]  # complex numbers are ordered by both parts
        lanes = np.empty((len(keys), LANES + 1), bool)
        lanes[:, SHOWN] = (behaviors == NO_BEHAVIOR) & (flags & COUNTS != 0)
        lanes[:, CLICKED] = is_click & (flags & CREDITED_IN_SERIES != 0)
        lanes[:, CLICKERS] = lanes[:, IN_CROWD] = is_click & (flags & COUNTS_IN_SERIES != 0)
        lanes[clicks[DAILY_CLICKS:], IN_CROWD] &= clock[DAILY_CLICKS:] > clock[:-DAILY_CLICKS] + 1j * DAY

        rows = np.arange(len(keys)) if new is None else new
        rows = rows[lanes[rows].any(1)]
        stops = clock.searchsorted(users[rows] + 1j * times[rows])
        starts = np.maximum(clock.real.searchsorted(users[rows]), stops - EVENT_WINDOW)
        # Sums fade, so order matters even within one time. A store and a log number their users differently.
        summed_keys = np.r_[0, keys[clicks].cumsum()]
        order = np.lexsort((summed_keys[stops] - summed_keys[starts], times[rows]))
        rows = rows[order]
        self._target, places = (audiences if into is None else into).make_room(keys[rows])
        self.steps = Steps(times[rows], places, lanes[rows], starts[order], stops[order])
        self._source, places = audiences.find(keys[clicks])
        self.clicks = Clicks(keys[clicks], places, times[clicks])
        self._done = 0

    def until(self, time: float) -> None:
        """Add the credits that are strictly earlier."""
        self._done = take_steps(self._source, self._target, self.steps, self.clicks, self._done, time)


def _places(rows: np.ndarray) -> np.ndarray:
    return FIRST_ITEM + LANES * rows


def _rows_of(keys: np.ndarray, sums: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(sums[:, COUNT])
    items, lanes = np.divmod(places - FIRST_ITEM, LANES)
    rows, is_item = np.empty(len(places), SUM), places >= FIRST_ITEM
    rows["key"], rows["lane"], rows["sums"] = CROWD, np.where(is_item, lanes, places), sums[places]
    rows["key"][is_item] = keys[items[is_item]]
    return rows


def _merge_sums(sums: np.ndarray, places: np.ndarray, others: np.ndarray) -> None:
    """A count fades like its sum, so it tells just how far the earlier tastes have faded meanwhile."""
    for at, place in enumerate(places):
        kept = np.float32(1) - others[at, COUNT] / MEMORY
        for axis in range(WIDTH + 1):
            sums[place, axis] = sums[place, axis] * kept + others[at, axis]


@inline
def _add(sums: np.ndarray, place: int, tastes: np.ndarray, row: int, weight: float) -> None:
    kept = np.float32(1) - np.float32(1) / MEMORY
    for axis in range(WIDTH):
        sums[place, axis] = sums[place, axis] * kept + weight * tastes[row, axis]
    sums[place, COUNT] = sums[place, COUNT] * kept + np.float32(1)


def _take_steps(
    source: np.ndarray, target: np.ndarray, steps: Steps, clicks: Clicks, done: int, until: float
) -> int:
    """Tastes come from one table and go into another, or the same. Returns how many steps are then done."""
    times, starts, stops, one = steps.times, steps.starts, steps.stops, np.float32(1)
    even = np.ones(EVENT_WINDOW, np.float32)
    while done < len(times) and times[done] < until:
        stop = done
        while stop < len(times) and times[stop] == times[done]:
            stop += 1
        # Every taste of one time comes first, so that none depends on another.
        tastes, owners = np.empty((4 * (stop - done), WIDTH), np.float32), np.empty(stop - done, np.int64)
        for step in range(done, stop):
            first, last = starts[step], stops[step]
            if step > done and first == starts[step - 1] and last == stops[step - 1]:
                owners[step - done] = owners[step - done - 1]
                continue
            own = owners[step - done] = 4 * (step - done)
            if first < last:
                keys, places = clicks.keys[first:last], clicks.places[first:last]
                work_out_taste(tastes[own : own + 4], LASTING, source, keys, places, even)
            else:
                tastes[own : own + 4] = 0
        for step in range(done, stop):
            own = owners[step - done]
            for lane in range(LANES):
                if steps.lanes[step, lane]:
                    _add(target, steps.places[step] + lane, tastes, own + LASTING, one)
            if steps.lanes[step, IN_CROWD] and starts[step] < stops[step]:
                _add(target, MEAN, tastes, own + UNCENTRED, one)
                for axis in range(WIDTH):
                    _add(target, COVARIANCE + axis, tastes, own + UNDAMPED, tastes[own + UNDAMPED, axis])
        done = stop
    return done


STEPS = types.NamedTuple((TIMES, NUMBERS, types.boolean[:, ::1], NUMBERS, NUMBERS), Steps)
_merge = compile_kernel(_merge_sums, SUMS, NUMBERS, SUMS)
take_steps = compile_kernel(_take_steps, SUMS, SUMS, STEPS, CLICKS, types.int64, types.float64)
