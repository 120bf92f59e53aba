"""What each showing and event adds to its item's counters. That depends only on its user's own rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from penchant.records.feedback import FeedbackRule
from penchant.signals import MOST_REPEATS, REPEAT_SPAN
from penchant.signals.attribution import CLICKED, NO_SHOWING, OTHER, SHOWING, by_pair, owners_of, windows
from penchant.system.compiling import compile_kernel, inline
from penchant.system.hashing import ABSENT, keys_of

NO_BEHAVIOR = 0  # in place of a behaviour's key, for a showing
MOST_BEHAVIORS = 32  # of one user. Their further ones count only among an item's events of any kind

# The bits of a credit's `flags`. Stores keep them, so they are part of the format.
COUNTS = 1  # a showing or an event within the cap on repeats
CREDITED = 2  # the first event of any kind on a showing that counts, in the attribution window
COUNTS_IN_SERIES = 4  # an event within the cap on its own behaviour
CREDITED_IN_SERIES = 8  # the first event of its behaviour on a showing that counts
IS_CLICK = 16
PROMPT_OUTCOME = 32  # any showing's first click, or first event of another behaviour, in that window


class LogRows(NamedTuple):
    """N distinct showings and events, in any order. All but the times are int64."""

    users: np.ndarray  # any numbers that tell them apart
    keys: np.ndarray  # of the items
    times: np.ndarray
    behaviors: np.ndarray  # keys, or NO_BEHAVIOR
    requests: np.ndarray  # numbers that tell request ids apart, or 0


class Additions(NamedTuple):
    """What credits add to one kind of record, in order of time."""

    rows: np.ndarray  # [K] places among the credits
    times: np.ndarray  # [K]
    amounts: np.ndarray  # [K, 3] bool: shown, clicked, events


class Credits(NamedTuple):
    """N rows, each at the time from which it counts, and with the flags that say how."""

    users: np.ndarray
    keys: np.ndarray
    times: np.ndarray
    behaviors: np.ndarray
    flags: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Credits"]) -> "Credits":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, places: Any) -> "Credits":
        return Credits(*(column[places] for column in self))

    def additions(self, behaviors: Sequence[int] | None = None) -> Additions:
        """To the items' own records, or to the sum of their series of these behaviours' keys."""
        counts, credited = (COUNTS, CREDITED) if behaviors is None else (COUNTS_IN_SERIES, CREDITED_IN_SERIES)
        wanted = self.flags & (counts | credited) != 0
        rows = np.flatnonzero(wanted if behaviors is None else wanted & np.isin(self.behaviors, behaviors))
        rows = rows[self.times[rows].argsort(kind="stable")]
        flags, is_event = self.flags[rows], self.behaviors[rows] != NO_BEHAVIOR
        amounts = np.stack([~is_event, flags & credited != 0, is_event & (flags & counts != 0)], 1)
        return Additions(rows, self.times[rows], amounts)


class Credited(NamedTuple):
    credits: Credits  # by user, and then by the rows' own times
    rows: np.ndarray  # [N] each credit's place among the rows that were given
    showings: np.ndarray  # [N] likewise the place of its showing, or NO_SHOWING


def credits_of(rows: LogRows, rule: FeedbackRule) -> Credited:
    is_click = (rows.behaviors[:, None] == keys_of(rule.clicks)).any(1)
    kinds = np.where(rows.behaviors == NO_BEHAVIOR, SHOWING, np.where(is_click, CLICKED, OTHER))
    # Complex numbers sort by both parts in one pass, which a store's two sorted runs make a mere merge.
    order = (rows.users + 1j * (4.0 * rows.times + kinds)).argsort(kind="stable")
    users, keys, times, behaviors, requests = (column[order] for column in rows)
    times = times.astype(float)
    flags, owners = _credit(users, keys, times, behaviors, requests, kinds[order], *windows(rule))
    has_showing = owners != NO_SHOWING
    times = np.where(has_showing, np.maximum(times, times[owners]), times)
    showings = np.where(has_showing, order[owners], NO_SHOWING)
    return Credited(Credits(users, keys, times, behaviors, flags), order, showings)


def _credit_users(
    users: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    behaviors: np.ndarray,
    requests: np.ndarray,
    kinds: np.ndarray,
    attribution: float,
    goal_window: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Rows in order of user, time and kind -> their flags, and the places of their showings."""
    flags, owners, start = np.zeros(len(users), np.uint8), np.full(len(users), NO_SHOWING, np.int64), 0
    while start < len(users):
        stop = start
        while stop < len(users) and users[stop] == users[start]:
            stop += 1
        rows = by_pair(keys[start:stop]) + start
        items, own_times, own_kinds = keys[rows], times[rows], kinds[rows].astype(np.int8)
        found = owners_of(items, own_times, own_kinds, requests[rows], attribution, goal_window)
        series = _numbered(behaviors[start:stop])[rows - start]
        own_flags = _flags(items, own_times, own_kinds, series, found, attribution)
        for at, row in enumerate(rows):
            flags[row] = own_flags[at]
            if found[at] != NO_SHOWING:
                owners[row] = rows[found[at]]
        start = stop
    return flags, owners


def _number_behaviors(behaviors: np.ndarray) -> np.ndarray:
    """From 0 in order of appearance, and MOST_BEHAVIORS for all later ones."""
    known, count, numbers = np.empty(MOST_BEHAVIORS, np.int64), 0, np.zeros(len(behaviors), np.int64)
    for row, behavior in enumerate(behaviors):
        if behavior != NO_BEHAVIOR:
            while numbers[row] < count and known[numbers[row]] != behavior:
                numbers[row] += 1
            if numbers[row] == count < MOST_BEHAVIORS:
                known[count], count = behavior, count + 1
    return numbers


@inline
def _is_within_cap(recent: np.ndarray, lane: int, row: int, items: np.ndarray, times: np.ndarray) -> bool:
    """recent: [lanes, MOST_REPEATS] the newest rows of each lane, oldest first, which this row then joins."""
    oldest = recent[lane, 0]
    for place in range(MOST_REPEATS - 1):
        recent[lane, place] = recent[lane, place + 1]
    recent[lane, -1] = row
    return oldest == ABSENT or items[oldest] != items[row] or times[row] - times[oldest] > REPEAT_SPAN


@inline
def _is_first(seen: np.ndarray, showing: int, lane: int) -> bool:
    before = seen[showing]
    seen[showing] |= 1 << lane
    return seen[showing] != before


def _flag_rows(
    items: np.ndarray,
    times: np.ndarray,
    kinds: np.ndarray,
    series: np.ndarray,
    owners: np.ndarray,
    attribution: float,
) -> np.ndarray:
    """One user's rows, by item and then by time."""
    showings, any_event, any_click = MOST_BEHAVIORS, MOST_BEHAVIORS + 1, MOST_BEHAVIORS + 2  # further lanes
    flags, seen = np.zeros(len(items), np.uint8), np.zeros(len(items), np.int64)
    recent = np.full((any_event + 1, MOST_REPEATS), ABSENT, np.int64)
    for row in range(len(items)):  # first, because an event may come just before its showing
        if kinds[row] == SHOWING and _is_within_cap(recent, showings, row, items, times):
            flags[row] = COUNTS
    for row in range(len(items)):
        if kinds[row] == SHOWING:
            continue
        last, owner, has_series = recent[any_event, -1], owners[row], series[row] < MOST_BEHAVIORS
        is_tied = last != ABSENT and items[last] == items[row] and times[last] == times[row]
        flags[row] = IS_CLICK * (kinds[row] == CLICKED)
        if not is_tied and _is_within_cap(recent, any_event, row, items, times):
            flags[row] |= COUNTS
        if has_series and _is_within_cap(recent, series[row], row, items, times):
            flags[row] |= COUNTS_IN_SERIES
        if owner != NO_SHOWING:
            is_first = has_series and _is_first(seen, owner, series[row])
            flags[row] |= CREDITED_IN_SERIES * (is_first and flags[owner] == COUNTS)
            if times[row] - times[owner] <= attribution:
                flags[row] |= CREDITED * (_is_first(seen, owner, any_event) and flags[owner] == COUNTS)
                is_first = _is_first(seen, owner, any_click) if kinds[row] == CLICKED else is_first
                flags[row] |= PROMPT_OUTCOME * is_first
    return flags


_NUMBERS, _TIMES = types.int64[::1], types.float64[::1]
_numbered = compile_kernel(_number_behaviors, _NUMBERS)
_flags = compile_kernel(_flag_rows, _NUMBERS, _TIMES, types.int8[::1], _NUMBERS, _NUMBERS, types.float64)
_credit = compile_kernel(
    _credit_users, _NUMBERS, _NUMBERS, _TIMES, _NUMBERS, _NUMBERS, _NUMBERS, types.float64, types.float64
)
