"""Rates, and the difference between two, with the user as the unit: one user's pages are alike."""

import math
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

ERROR_RATE = 0.05
MISFIT_ERROR_RATE = 0.001
LEAST_USERS = 20  # in each arm. With fewer, an interval is too rough for a verdict
USUAL_LIFTS = np.array([0.05, 0.35])  # a sequential interval holds for any lift, and is tightest near these

Interval = tuple[float, float]
Verdict = Literal["better", "worse", "not known yet"]


class Sample(NamedTuple):
    """Each is [U], by user. The rate is the sum of the amounts over the sum of the sizes."""

    sizes: np.ndarray  # the items shown, or ones for a rate by user
    amounts: np.ndarray  # such as clicks, or revenue

    @property
    def users(self) -> int:
        return len(self.sizes)

    @property
    def rate(self) -> float:
        return float(self.amounts.sum() / self.sizes.sum())

    @property
    def variance(self) -> float:
        """Of the rate, by the delta method."""
        squares = ((self.amounts - self.rate * self.sizes) ** 2).sum()
        return float(squares / self.sizes.sum() ** 2 * self.users / max(self.users - 1, 1))


def rate_interval(sample: Sample) -> Interval:
    """Wilson's, for as many independent items as would give the same variance."""
    rate, count = sample.rate, float(sample.users)
    if sample.users > 1 and 0 < rate < 1:
        count = rate * (1 - rate) / max(sample.variance, rate * (1 - rate) / sample.sizes.sum())
    square = _quantile(ERROR_RATE, sample.users) ** 2
    middle = (rate * count + square / 2) / (count + square)
    reach = math.sqrt(square * (rate * (1 - rate) * count + square / 4)) / (count + square)
    return float(max(min(middle - reach, rate), 0)), float(min(max(middle + reach, rate), 1))


def mean_interval(sample: Sample) -> Interval:
    reach = _quantile(ERROR_RATE, sample.users) * math.sqrt(sample.variance)
    return sample.rate - reach, sample.rate + reach


def sequential_interval(arm: Sample, baseline: Sample, comparisons: int = 1) -> Interval:
    """For the arm's rate less the baseline's. It holds at every look at once, and for all the comparisons."""
    both = Sample(*map(np.concatenate, zip(arm, baseline, strict=True)))
    # A small arm seldom holds one of the few heavy users, and then its own variance is far too low.
    pooled = both.variance * both.users * (1 / arm.users + 1 / baseline.users)
    error = math.sqrt(max(arm.variance + baseline.variance, pooled))
    usual_rate = float(np.abs(both.amounts).sum() / both.sizes.sum())
    if not usual_rate:  # nothing has happened in either arm
        return -1.0, 1.0
    gap, reach = arm.rate - baseline.rate, error and error * _boundary(error / usual_rate, comparisons)
    return gap - reach, gap + reach


def _boundary(relative_error: float, comparisons: int) -> float:
    """In standard errors, by Robbins's normal mixture.

    There a gap is so much likelier under bell curves of lifts than under no lift, that equal arms ever reach
    it with a chance of ERROR_RATE at most.
    """
    ratios = (USUAL_LIFTS / relative_error) ** 2
    slopes, costs = ratios / (1 + ratios) / 2, np.log1p(ratios) / 2 + math.log(len(ratios))
    needed = math.log(comparisons / ERROR_RATE)
    square = ((needed + costs) / slopes).min()  # as if one curve had to do it alone, which is a little high
    for _ in range(2):  # Newton's steps come down from there, and never pass the exact value
        odds = np.exp(slopes * square - costs)
        square -= (math.log(odds.sum()) - needed) * odds.sum() / (odds @ slopes)
    return math.sqrt(square)


def verdict_of(interval: Interval, fewest_users: int) -> Verdict:
    low, high = interval
    if fewest_users < LEAST_USERS or low <= 0 <= high:
        return "not known yet"
    return "better" if low > 0 else "worse"


def fits_share(users: float, others: float, share: float) -> bool:
    """Whether chance could have put these many users in an arm that has this share of the two."""
    expected = share * (users + others)
    return abs(users - expected) - 0.5 <= _quantile(MISFIT_ERROR_RATE) * math.sqrt(expected * (1 - share))


def _quantile(error_rate: float, samples: float = math.inf) -> float:
    """Student's, two-sided, by the first terms of its series."""
    z, freedom = NormalDist().inv_cdf(1 - error_rate / 2), max(samples - 1, 1)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
