"""Click rates, and the difference between two, with the user as the unit: one user's pages are alike."""

import math
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

ERROR_RATE = 0.05
LEAST_USERS, LEAST_CLICKS = (
    20,
    20,
)  # in each arm, and in both. With fewer, an interval is too rough for a verdict
MISFIT_ERROR_RATE = 0.001

Verdict = Literal["better", "worse", "not known yet"]


class Arm(NamedTuple):
    """Each is [U], by user. A user whom the arm never served has zeros."""

    shown: np.ndarray
    clicks: np.ndarray

    @property
    def users(self) -> int:
        return int(np.count_nonzero(self.shown))

    @property
    def rate(self) -> float:
        return float(self.clicks.sum() / self.shown.sum())

    def pulls(self) -> np.ndarray:
        """How far each user moves the rate. Their squares sum to its variance, by the delta method."""
        correction = math.sqrt(self.users / max(self.users - 1, 1))
        return (self.clicks - self.rate * self.shown) / self.shown.sum() * correction


def rate_interval(arm: Arm) -> tuple[float, float]:
    """Wilson's, for as many independent items as would give the same variance."""
    rate, count = arm.rate, float(arm.users)
    if arm.users > 1 and 0 < rate < 1:
        count = rate * (1 - rate) / max((arm.pulls() ** 2).sum(), rate * (1 - rate) / arm.shown.sum())
    square = _quantile(ERROR_RATE, arm.users) ** 2
    middle = (rate * count + square / 2) / (count + square)
    reach = math.sqrt(square * (rate * (1 - rate) * count + square / 4)) / (count + square)
    return float(max(min(middle - reach, rate), 0)), float(min(max(middle + reach, rate), 1))


def difference(arm: Arm, baseline: Arm, comparisons: int = 1) -> tuple[float, tuple[float, float], Verdict]:
    """With its interval, widened so that all the comparisons together err no more often than one."""
    users, gap = min(arm.users, baseline.users), arm.rate - baseline.rate
    spread = float(np.linalg.norm(arm.pulls() - baseline.pulls()))
    reach = _quantile(ERROR_RATE / comparisons, users) * spread
    verdict: Verdict = "not known yet"
    if users >= LEAST_USERS and arm.clicks.sum() + baseline.clicks.sum() >= LEAST_CLICKS and abs(gap) > reach:
        verdict = "better" if gap > 0 else "worse"
    return gap, (gap - reach, gap + reach), verdict


def fits_share(users: int, others: int, share: float) -> bool:
    """Whether chance could have put these many users in an arm that has this share of the two."""
    expected = share * (users + others)
    return abs(users - expected) - 0.5 <= _quantile(MISFIT_ERROR_RATE) * math.sqrt(expected * (1 - share))


def _quantile(error_rate: float, samples: float = math.inf) -> float:
    """Student's, two-sided, by the first terms of its series."""
    z, freedom = NormalDist().inv_cdf(1 - error_rate / 2), max(samples - 1, 1)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
