"""A user's taste, and how it matches the tastes of those who clicked an item or were shown it.

An item's vector is the mean taste of its clickers, and a taste is the sum of the vectors of the user's
clicks. Each improves the other, as in a power iteration, from a small seed that the item's id gives.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, types

from penchant.signals import EVENT_WINDOW
from penchant.signals.window import LIKED, first_kept
from penchant.system.compiling import compile_kernel

subroutine = njit(forceinline=True, fastmath={"reassoc", "contract"})  # whose sums can be vectorised

WIDTH = 32
SEED = np.float32(0.15 / WIDTH**0.5)
PRIOR = np.float32(5)  # every mean starts as this many users with no taste
DAMPING = np.float32(0.5)  # of the directions in which most users differ, which would crowd out all others
RECENT_KEPT = np.float32(0.5 ** (1 / 5))  # of a click's weight in the recent taste, with each later click
RECENT_CLICKS = 30

# A table's rows are sums, [WIDTH + 1]: of vectors, and at COUNT, how many. First come those of all clickers:
# their mean, and a row of their covariance for each axis. An item then has a row for each of its lanes.
COUNT = WIDTH
MEAN, COVARIANCE, CROWD_ROWS = 0, 1, 1 + WIDTH
SHOWN, CLICKED, CLICKERS, LANES = 0, 1, 2, 3  # CLICKED is of those who were shown it, CLICKERS of all
LASTING, RECENT, UNDAMPED, UNCENTRED = range(4)  # the rows that `work_out_taste` fills
MATCHES = 4  # in the order of the group "audience"
_TINY = np.float32(1e-9)


class Clicks(NamedTuple):
    """Of one user, oldest first, or of many by user."""

    keys: np.ndarray  # [T] int64
    places: np.ndarray  # [T] int64, of each item's first lane in a table
    times: np.ndarray  # [T] float64, NaN where unknown


@subroutine
def _dot(first: np.ndarray, row: int, second: np.ndarray, other: int) -> np.float32:
    total = np.float32(0)
    for axis in range(WIDTH):
        total += first[row, axis] * second[other, axis]
    return total


@subroutine
def _add_vector(tastes: np.ndarray, row: int, sums: np.ndarray, key: int, place: int, weight: float) -> None:
    share = weight / (sums[place + CLICKERS, COUNT] + PRIOR)
    bits, seed = np.uint32(key >> 32), weight * SEED
    for axis in range(WIDTH):
        own = seed if bits & np.uint32(1 << axis) else -seed
        tastes[row, axis] += own + share * sums[place + CLICKERS, axis]


@subroutine
def _to_unit(tastes: np.ndarray, row: int) -> None:
    scale = np.float32(1) / (np.sqrt(_dot(tastes, row, tastes, row)) + _TINY)
    for axis in range(WIDTH):
        tastes[row, axis] *= scale


@subroutine
def _centre(tastes: np.ndarray, row: int, sums: np.ndarray) -> None:
    """From `UNCENTRED` to `UNDAMPED` and on to `row`: what sets this user apart from recent clickers."""
    size, weight = np.float32(0), np.float32(1) / (sums[MEAN, COUNT] + np.float32(1))
    for axis in range(WIDTH):
        tastes[UNDAMPED, axis] = tastes[UNCENTRED, axis] - weight * sums[MEAN, axis]
        size += _dot(sums, COVARIANCE + axis, sums, COVARIANCE + axis)
    damping = DAMPING / (np.sqrt(size) + _TINY)
    for axis in range(WIDTH):
        tastes[row, axis] = tastes[UNDAMPED, axis] - damping * _dot(sums, COVARIANCE + axis, tastes, UNDAMPED)


def _weights(times: np.ndarray) -> np.ndarray:
    """[T] in the recent taste. Clicks of one time are a set, and so weigh the same."""
    weights, weight = np.zeros(len(times), np.float32), np.float32(1)
    for at in range(len(times) - 1, -1, -1):
        if at < len(times) - 1 and times[at] == times[at + 1]:
            weights[at] = weights[at + 1]
        elif len(times) - at > RECENT_CLICKS:
            break
        else:
            weights[at] = weight
        weight *= RECENT_KEPT
    return weights


def _work_out_taste(
    tastes: np.ndarray, row: int, sums: np.ndarray, keys: np.ndarray, places: np.ndarray, weights: np.ndarray
) -> None:
    """Fill a row of tastes [4, WIDTH], and the two that lead up to it, each with a unit vector."""
    for axis in range(WIDTH):
        tastes[UNCENTRED, axis] = 0
    for at in range(len(keys)):
        if weights[at]:
            _add_vector(tastes, UNCENTRED, sums, keys[at], places[at], weights[at])
    _to_unit(tastes, UNCENTRED)
    _centre(tastes, row, sums)
    _to_unit(tastes, UNDAMPED)
    _to_unit(tastes, row)


def _liked_among(times: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """The places of the events in a user's window that shape their taste."""
    first = first_kept(times, EVENT_WINDOW)
    return first + np.flatnonzero(marks[first:] & LIKED)


def _tastes_of(sums: np.ndarray, clicks: Clicks) -> np.ndarray:
    tastes, even = np.empty((4, WIDTH), np.float32), np.ones(len(clicks.keys), np.float32)
    work_out_taste(tastes, LASTING, sums, clicks.keys, clicks.places, even)
    work_out_taste(tastes, RECENT, sums, clicks.keys, clicks.places, recent_weights(clicks.times))
    return tastes


def _match(matches: np.ndarray, sums: np.ndarray, tastes: np.ndarray, places: np.ndarray) -> None:
    """Fill matches [C, MATCHES], but for those that nobody's taste has gone into."""
    for at, place in enumerate(places):
        shown, clicked = sums[place + SHOWN, COUNT], sums[place + CLICKED, COUNT]
        if shown:
            of_shown = _dot(tastes, LASTING, sums, place + SHOWN) / (shown + PRIOR)
            of_clicked = _dot(tastes, LASTING, sums, place + CLICKED)
            matches[at, 0], matches[at, 1] = (of_clicked - clicked * of_shown) / (clicked + PRIOR), of_shown
        clickers = sums[place + CLICKERS, COUNT]
        if clickers:
            matches[at, 2] = _dot(tastes, LASTING, sums, place + CLICKERS) / (clickers + PRIOR)
            matches[at, 3] = _dot(tastes, RECENT, sums, place + CLICKERS) / (clickers + PRIOR)


SUMS, NUMBERS, TIMES = types.float32[:, ::1], types.int64[::1], types.float64[::1]
CLICKS = types.NamedTuple((NUMBERS, NUMBERS, TIMES), Clicks)
liked_among = compile_kernel(_liked_among, TIMES, types.uint8[::1])
recent_weights = compile_kernel(_weights, TIMES)
work_out_taste = compile_kernel(
    _work_out_taste, SUMS, types.int64, SUMS, NUMBERS, NUMBERS, types.float32[::1], reorder_sums=True
)
tastes_of = compile_kernel(_tastes_of, SUMS, CLICKS)
match = compile_kernel(_match, types.float32[:, :], SUMS, SUMS, NUMBERS, reorder_sums=True)
