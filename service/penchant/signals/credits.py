"""Which impression a click belongs to, and which rows count towards an item's counters.

Both depend only on one user's rows for one item, called a pair. So a store can work out what a write adds
from that user's rows alone, and the order in which rows arrive does not matter.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from penchant.signals import MOST_REPEATS, REPEAT_SPAN
from penchant.system.compiling import compile_kernel

NO_IMPRESSION = -1


class Credits(NamedTuple):
    """What rows add to their items' counters, in order of time."""

    rows: np.ndarray  # [K] places among the rows that were given
    times: np.ndarray  # [K]
    amounts: np.ndarray  # [K, 3] bool: shown, clicked, events


def credits_of(pairs: np.ndarray, times: np.ndarray, is_event: np.ndarray, attribution: float) -> Credits:
    """pairs, times, is_event: [N] impressions and events in any order; pairs are numbered from 0.

    Rows with the same pair, time and kind count once. A click is credited at its own time.
    """
    order = np.lexsort((is_event, times))
    pairs, times, is_event = pairs[order].astype(np.int64), times[order].astype(np.float64), is_event[order]
    amounts = _count(pairs, times, is_event, float(attribution), pairs.max(initial=0) + 1)
    counted = amounts.any(1)
    return Credits(order[counted], times[counted], amounts[counted])


def _attribute(
    pairs: np.ndarray, times: np.ndarray, is_event: np.ndarray, attribution: float, pair_count: int
) -> np.ndarray:
    """For each event, the place of the pair's newest impression that is at most `attribution` older.

    Rows are in order of time, with impressions before events of the same time.
    """
    owners = np.full(len(pairs), NO_IMPRESSION, np.int64)
    newest = np.full(pair_count, NO_IMPRESSION, np.int64)
    for row, pair in enumerate(pairs):
        shown = newest[pair]
        if is_event[row]:
            if shown != NO_IMPRESSION and times[row] - times[shown] <= attribution:
                owners[row] = shown
        elif shown == NO_IMPRESSION or times[shown] != times[row]:
            newest[pair] = row
    return owners


def _count_rows(
    pairs: np.ndarray, times: np.ndarray, is_event: np.ndarray, attribution: float, pair_count: int
) -> np.ndarray:
    owners = attribute(pairs, times, is_event, attribution, pair_count)
    amounts = np.zeros((len(pairs), 3), np.bool_)
    was_clicked = np.zeros(len(pairs), np.bool_)
    earlier = np.full((pair_count, 2, MOST_REPEATS), -np.inf)  # the newest times of each kind, oldest first
    for row, pair in enumerate(pairs):
        kind, owner = int(is_event[row]), owners[row]
        if earlier[pair, kind, -1] == times[row]:
            continue
        amounts[row, 2 * kind] = times[row] - earlier[pair, kind, 0] > REPEAT_SPAN
        for place in range(MOST_REPEATS - 1):
            earlier[pair, kind, place] = earlier[pair, kind, place + 1]
        earlier[pair, kind, -1] = times[row]
        if owner != NO_IMPRESSION and amounts[owner, 0] and not was_clicked[owner]:
            amounts[row, 1] = was_clicked[owner] = True
    return amounts


_ROWS = types.int64[::1], types.float64[::1], types.boolean[::1], types.float64, types.int64
attribute = compile_kernel(_attribute, *_ROWS)
_count = compile_kernel(_count_rows, *_ROWS)
