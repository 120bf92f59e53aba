"""Each signal's name and unit. A network reads logarithms, and people read counts, seconds and rates."""

from collections import namedtuple
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from penchant.signals.counters import HALF_LIVES

subroutine = njit(forceinline=True)  # by LLVM, since Numba cannot inline these several levels deep


class Unit(NamedTuple):
    added: float = 0.0  # under the logarithm, so that it is never that of 0
    as_odds: bool = False
    suffix: str = ""  # of the name that people see
    as_logarithm: bool = True


TALLY, POSITIVE, RATE, AGE = Unit(1), Unit(), Unit(as_odds=True), Unit(1, suffix="_seconds")
LIKENESS = Unit(as_logarithm=False)  # from -1 to 1, and written without `put`
MOST_GOALS = 3  # further ones have no signals of their own
_OF_SPAN = {"shown": TALLY, "rate": RATE, "share": POSITIVE}
_OF_GOAL = {"user_share": POSITIVE, "item_rate": RATE}

# Bundles read the signals in this order, so a new group goes last. The user's suit every candidate.
GROUPS = {
    "user": {
        "shown": TALLY,
        "shown_1h": TALLY,
        "rate": RATE,
        "rate_1h": RATE,
        "last_shown": AGE,
        "first_shown": AGE,
        "events": TALLY,
        "events_1h": TALLY,
        "visits": TALLY,
        "last_event": AGE,
    },
    "pair": {
        "shown": POSITIVE,
        "shown_1h": TALLY,
        "rate": RATE,
        "last_shown": AGE,
        "first_shown": AGE,
        "events": POSITIVE,
        "events_30d": Unit(0.01),
        "targets": TALLY,
        "last_event": AGE,
    },
    "category": {"shown": POSITIVE, "lift": POSITIVE, "share": POSITIVE, "last_event": AGE},
    "item": {"age": AGE} | {f"{name}_{span}": unit for span in HALF_LIVES for name, unit in _OF_SPAN.items()},
    "audience": dict.fromkeys(("lift", "shown", "clickers", "recent"), LIKENESS),
    "text": dict.fromkeys(("mean", "closest"), LIKENESS),
    "goal": {f"{goal + 1}_{name}": unit for goal in range(MOST_GOALS) for name, unit in _OF_GOAL.items()},
}
UNITS = {f"{group}_{name}": unit for group, units in GROUPS.items() for name, unit in units.items()}
NAMES, COUNT = tuple(UNITS), len(UNITS)
Places = namedtuple("Places", NAMES)  # type: ignore[misc]
AT: Any = Places(*range(COUNT))  # each signal's place, by name, which a kernel can read too
COLUMNS = {
    group: slice(NAMES.index(f"{group}_{names[0]}"), NAMES.index(f"{group}_{names[-1]}") + 1)
    for group, names in ((group, list(units)) for group, units in GROUPS.items())
}
_ADDED, _AS_ODDS, _, _AS_LOGARITHM = map(np.array, zip(*UNITS.values(), strict=True))
_ROOT_OF_HALF, _LOG_2 = np.float32(0.5**0.5).view(np.int32), np.float32(np.log(2))
_SERIES = tuple(np.float32(2 / odd) for odd in (1, 3, 5, 7))  # of twice the inverse hyperbolic tangent


@subroutine
def odds(rate: float) -> float:
    return rate / max(1 - rate, 1e-3)


@subroutine
def put(signals: np.ndarray, place: int, value: float) -> None:
    """signals: [COUNT]; value: in plain units. `take_logarithms` must follow."""
    signals[place] = odds(value) if _AS_ODDS[place] else value + _ADDED[place]


@njit(error_model="numpy", fastmath={"contract"})
def take_logarithms(signals: np.ndarray) -> None:
    """Of positive numbers, and NaN stays. Unlike calls of `np.log`, this loop is vectorised."""
    values, one = signals.reshape(-1), np.float32(1)
    for at in range(len(values)):
        bits = np.float32(values[at]).view(np.int32)
        exponent = np.int32(np.int32(bits - _ROOT_OF_HALF) >> 23)
        mantissa = np.int32(bits - np.int32(exponent << 23)).view(np.float32)  # from 0.71 to 1.41
        ratio = (mantissa - one) / (mantissa + one)
        square = ratio * ratio
        series = ((_SERIES[3] * square + _SERIES[2]) * square + _SERIES[1]) * square + _SERIES[0]
        values[at] = np.float32(exponent) * _LOG_2 + ratio * series + (values[at] - values[at])


def in_plain_units(signals: np.ndarray) -> list[dict[str, float]]:
    """signals: [C, COUNT] -> the values that `put` was given, by name, less those that are missing"""
    values = np.maximum(np.exp(signals, dtype=float) - _ADDED, 0)
    values = np.select([_AS_ODDS, _AS_LOGARITHM], [values / (1 + values), values], signals).round(7)
    names = [name + unit.suffix for name, unit in UNITS.items()]
    return [
        {name: float(f"{value:.4g}") for name, value in zip(names, row, strict=True) if value == value}
        for row in values.tolist()
    ]


def leave_out(signals: np.ndarray, group: str) -> None:
    """Make a group of signals [C, COUNT] what it is where nothing is known."""
    signals[:, COLUMNS[group]] = np.nan
    if group == "user":  # these are never missing, so a network has not learned what that would mean
        signals[:, [AT.user_events, AT.user_events_1h, AT.user_visits]] = 0


def is_repeat(signals: np.ndarray) -> np.ndarray:
    """[..., COUNT] -> [...], whether the user has had the item."""
    return signals[..., AT.pair_events] >= 0
