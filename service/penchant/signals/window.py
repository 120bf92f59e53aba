"""A user's recent rows, tallied for the user as a whole, for each item and for each category."""

from typing import NamedTuple

import numpy as np
from numba import types

from penchant.records.feedback import DAY, HOUR
from penchant.signals import EVENT_WINDOW, IMPRESSION_WINDOW
from penchant.signals.attribution import NO_SHOWING, by_pair, owners_of
from penchant.system.compiling import compile_kernel, inline
from penchant.system.hashing import ABSENT, slot_of

# A tally's fields. A time is NaN until there is such a row. A field that needs an unknown time is NaN too.
SHOWN, SHOWN_HOUR, CLICKED, CLICKED_HOUR, EVENTS, EVENTS_HOUR, EVENTS_MONTH, TARGETS, VISITS = range(9)
FIRST_SHOWN, LAST_SHOWN, LAST_EVENT = range(9, 12)
FIELDS = 12
TARGET, LIKED, FIRST_GOAL = 1, 2, 4  # marks: the model predicts it; it shapes the user's taste; it is a goal
USER, NOTHING = 0, 1  # the first two tallies: of all rows, and of none


class Rows(NamedTuple):
    """A user's newest impressions, or their newest events. Oldest first."""

    keys: np.ndarray  # [N] int64
    times: np.ndarray  # [N] float64, NaN where unknown
    categories: np.ndarray  # [N, CATEGORIES_OF_ITEM] int32, filled up with 0
    marks: np.ndarray  # [N] uint8 bits, for each event's behaviour. Impressions need none


@inline
def tally_of(table: np.ndarray, key: int) -> int:
    place = table[slot_of(table, key), 1]
    return NOTHING if place == ABSENT else place


def _first_kept(times: np.ndarray, window: int) -> int:
    """A full window may cut through rows of one time. Those are a set, so they all go."""
    first = len(times) - window
    if first < 0:
        return 0
    cut = times[first]
    while cut < times[-1] and times[first] == cut:
        first += 1
    return first


def _tally(shown: Rows, events: Rows, now: float, attribution: float) -> tuple[np.ndarray, np.ndarray]:
    """A table from keys to places, and the tallies, [places, FIELDS]."""
    next_shown = first_kept(shown.times, IMPRESSION_WINDOW)
    next_event = first_kept(events.times, EVENT_WINDOW)
    count = len(shown.keys) - next_shown + len(events.keys) - next_event
    width = 2 + events.categories.shape[1]
    slots = 4
    while slots <= count * (width - 1):
        slots *= 2
    table, used = np.full((slots, 2), ABSENT, np.int64), NOTHING + 1

    # Both kinds in order of time. A row goes to the user's tally, its item's, and its categories'.
    places, items = np.full((count, width), NOTHING, np.int64), np.empty(count, np.int64)
    times, is_event, is_target = np.empty(count), np.empty(count, np.bool_), np.empty(count, np.bool_)
    for row in range(count):
        is_event[row] = next_shown == len(shown.keys) or (
            next_event < len(events.keys) and events.times[next_event] < shown.times[next_shown]
        )
        if is_event[row]:
            key, times[row], is_target[row] = (
                events.keys[next_event],
                events.times[next_event],
                events.marks[next_event] & TARGET != 0,
            )
            for at in range(width - 2):
                places[row, 2 + at] = events.categories[next_event, at]
            next_event += 1
        else:
            key, times[row], is_target[row] = shown.keys[next_shown], shown.times[next_shown], False
            for at in range(width - 2):
                places[row, 2 + at] = shown.categories[next_shown, at]
            next_shown += 1
        places[row, 0] = USER
        for at in range(1, width):
            if at > 1:
                if places[row, at] == 0:
                    places[row, at] = NOTHING
                    continue
                key = places[row, at]  # an item's key is a hash, and so never this small
            slot = slot_of(table, key)
            if table[slot, 1] == ABSENT:
                table[slot, 0], table[slot, 1], used = key, used, used + 1
            places[row, at] = table[slot, 1]
        items[row] = places[row, 1]

    rows, no_requests = by_pair(items), np.zeros(count, np.int64)
    owners = owners_of(
        items[rows], times[rows], is_event[rows].astype(np.int8), no_requests, attribution, 0.0
    )
    was_clicked = np.zeros(count, np.bool_)
    for at, row in enumerate(rows):
        if owners[at] != NO_SHOWING and is_target[row]:
            was_clicked[rows[owners[at]]] = True

    tallies = np.zeros((used, FIELDS))
    for place in range(used):
        for field in range(FIRST_SHOWN, FIELDS):
            tallies[place, field] = np.nan
    for row in range(count):
        age = 0.0 if times[row] > now else now - times[row]
        hour, month = np.exp2(-min(age / HOUR, 60.0)), np.exp2(-age / (30 * DAY))
        for at in range(width):
            place = places[row, at]
            if place == NOTHING:
                break
            if is_event[row]:
                tallies[place, EVENTS] += 1
                tallies[place, EVENTS_HOUR] += hour
                tallies[place, EVENTS_MONTH] += month
                tallies[place, TARGETS] += is_target[row]
                tallies[place, VISITS] += tallies[place, LAST_EVENT] != times[row]
                tallies[place, LAST_EVENT] = times[row]
            else:
                if not tallies[place, SHOWN]:
                    tallies[place, FIRST_SHOWN] = times[row]
                tallies[place, SHOWN] += 1
                tallies[place, SHOWN_HOUR] += hour
                tallies[place, CLICKED] += was_clicked[row]
                tallies[place, CLICKED_HOUR] += was_clicked[row] * hour
                tallies[place, LAST_SHOWN] = times[row]
    return table, tallies


ROWS = types.NamedTuple(
    (types.int64[::1], types.float64[::1], types.int32[:, ::1], types.uint8[::1]),
    Rows,
)
first_kept = compile_kernel(_first_kept, types.float64[::1], types.int64)
tally = compile_kernel(_tally, ROWS, ROWS, types.float64, types.float64)
