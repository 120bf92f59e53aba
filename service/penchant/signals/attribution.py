"""Which showing an event belongs to. Counting, dumps, results and training all ask here.

1. The showing that the event's `request_id` names.
2. A click: the newest showing of the item at or before it, in the attribution window. Or else the first
   within two seconds after it, because clocks differ and some count whole seconds.
3. Another behaviour: the showing of a click in the attribution window before it. Or else as a click is
   placed. Or else that of the last click within the goal window.

All of that is among one user's rows for one item, called a pair.
"""

import numpy as np
from numba import types

from penchant.records.feedback import FeedbackRule
from penchant.system.compiling import compile_kernel, inline
from penchant.system.hashing import ABSENT, empty_table, slot_of

SHOWING, CLICKED, OTHER = 0, 1, 2  # the kinds of row, in the order that they take at one time
NO_SHOWING = -1
EARLY_CLICK = 2000  # milliseconds


def attribute(
    pairs: np.ndarray, times: np.ndarray, kinds: np.ndarray, requests: np.ndarray, rule: FeedbackRule
) -> np.ndarray:
    """[N] distinct showings and events -> for each row, the place of its showing, or NO_SHOWING.

    pairs and requests are any integers that tell them apart, with 0 for no `request_id`. Of a pair's
    showings at one time, the first that is given takes the click.
    An event counts as no earlier than its showing: `np.maximum(times, times[owners])` where it has one.
    """
    order = np.lexsort((kinds, times, pairs))
    columns = zip((pairs, times, kinds, requests), (np.int64, np.float64, np.int8, np.int64), strict=True)
    found = owners_of(*(column[order].astype(kind) for column, kind in columns), *windows(rule))
    owners = np.empty_like(found)
    owners[order] = np.where(found == NO_SHOWING, NO_SHOWING, order[found])
    return owners


def windows(rule: FeedbackRule) -> tuple[float, float]:
    return float(rule.attribution), float(rule.goal_window)


def _group_by_pair(pairs: np.ndarray) -> np.ndarray:
    """Places that put each pair's rows side by side, and keep their order. In linear time."""
    table, following = empty_table(len(pairs)), np.empty(len(pairs), np.int64)
    for row in range(len(pairs) - 1, -1, -1):
        slot = slot_of(table, pairs[row])
        following[row] = table[slot, 1]
        table[slot, 0], table[slot, 1] = pairs[row], row
    places, count = np.empty(len(pairs), np.int64), 0
    for row in table[:, 1]:
        while row != ABSENT:
            places[count], count, row = row, count + 1, following[row]
    return places


def _owners(
    pairs: np.ndarray,
    times: np.ndarray,
    kinds: np.ndarray,
    requests: np.ndarray,
    attribution: float,
    goal_window: float,
) -> np.ndarray:
    """As `attribute`, for rows by pair, and then in order of time and kind."""
    owners, start = np.full(len(pairs), NO_SHOWING, np.int64), 0
    while start < len(pairs):
        stop, events = start, 0
        while stop < len(pairs) and pairs[stop] == pairs[start]:
            stop, events = stop + 1, events + (kinds[stop] != SHOWING)
        if 0 < events < stop - start:
            _follow_requests(owners, start, stop, kinds, requests)
            _follow_clocks(owners, start, stop, times, kinds, attribution, goal_window)
        start = stop
    return owners


@inline
def _follow_requests(
    owners: np.ndarray, start: int, stop: int, kinds: np.ndarray, requests: np.ndarray
) -> None:
    named = False
    for row in range(start, stop):
        named |= kinds[row] != SHOWING and requests[row] != 0
    if named:
        pages = {np.int64(0): NO_SHOWING}
        for row in range(start, stop):
            if kinds[row] == SHOWING and requests[row] not in pages:
                pages[requests[row]] = row
        for row in range(start, stop):
            if kinds[row] != SHOWING and requests[row] in pages:
                owners[row] = pages[requests[row]]


@inline
def _follow_clocks(
    owners: np.ndarray,
    start: int,
    stop: int,
    times: np.ndarray,
    kinds: np.ndarray,
    attribution: float,
    goal_window: float,
) -> None:
    newest, following, click = NO_SHOWING, start, NO_SHOWING  # click: the last one that has a showing
    for row in range(start, stop):
        if kinds[row] == SHOWING:
            if newest == NO_SHOWING or times[newest] != times[row]:
                newest = row
            continue
        while following < stop and (following < row or kinds[following] != SHOWING):
            following += 1
        since_click = times[row] - times[click] if kinds[row] == OTHER and click != NO_SHOWING else np.inf
        if owners[row] == NO_SHOWING:
            if since_click <= attribution:
                owners[row] = owners[click]
            elif newest != NO_SHOWING and times[row] - times[newest] <= attribution:
                owners[row] = newest
            elif following < stop and times[following] - times[row] <= EARLY_CLICK:
                owners[row] = following
            elif since_click <= goal_window:
                owners[row] = owners[click]
        if kinds[row] == CLICKED and owners[row] != NO_SHOWING:
            click = row


_NUMBERS = types.int64[::1]
by_pair = compile_kernel(_group_by_pair, _NUMBERS)
owners_of = compile_kernel(
    _owners, _NUMBERS, types.float64[::1], types.int8[::1], _NUMBERS, types.float64, types.float64
)
