"""How much of a log's outcomes it holds. Some are still to come, and a broken tracker loses others."""

from collections.abc import Iterator, Mapping

import numpy as np

from penchant.records.delays import Delays
from penchant.records.feedback import DAY, HOUR

FEWEST_STRAYS, STRAY_SHARE = 20, 0.002  # of the rows, which may be stamped ahead of the clock
LEAST_RATE = 2 / 3  # of the usual one. A day with less has lost some of its outcomes


def end_of(times: np.ndarray) -> int:
    """When a log ends. A few rows after a far longer gap than the usual ones had a wrong clock."""
    strays = max(FEWEST_STRAYS, round(STRAY_SHARE * len(times)))
    newest = np.unique(times[times >= np.quantile(times, max(0, 1 - 50 * strays / len(times)))])[::-1]
    if len(newest) <= 5 * strays:
        return int(newest[0])
    gaps = -np.diff(newest[: 5 * strays])
    beyond = np.flatnonzero(gaps[:strays] > 3 * gaps[strays:].max())
    return int(newest[beyond.max(initial=-1) + 1])


def recorded_shares(ages: np.ndarray, outcomes: np.ndarray, arrived: np.ndarray) -> np.ndarray:
    """Each [N] showings -> the share of its day's outcomes that were recorded.

    The newest day is taken as it is, because the gate must see a fall that has not ended.
    """
    days = np.unique(ages // DAY, return_inverse=True)[1]
    counts, showings = np.bincount(days, outcomes), np.bincount(days, arrived)
    rates = counts / showings
    expected = showings * min(rates[0], np.median(rates[days]))
    is_short = counts < LEAST_RATE * expected - 2 * np.sqrt(expected)
    return np.divide(counts, expected, out=np.ones(len(counts)), where=is_short)[days]


def delay_notes(delays: Mapping[str, Delays], span: int) -> Iterator[str]:
    """span: from the log's first showing to its end"""
    for outcome, found in delays.items():
        half, most = np.quantile(found.quantiles, [0.5, 0.9])
        if most > HOUR:
            yield (
                f"Half of the {outcome} events come within {half / HOUR:.1f} hours of their page, and nine "
                f"in ten within {most / HOUR:.1f}. Those still to come are allowed for."
            )
        if 2 * most > span:
            yield (
                f"warning: the log's {span / HOUR:.1f} hours are too short to show how late {outcome} events "
                "come, so their chances may be too low. Use a log of several times their usual delay."
            )
