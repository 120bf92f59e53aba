"""How often verdicts are right, for users who differ widely and who come back."""

import numpy as np
import pytest

from penchant.reports.results.statistics import Sample, rate_interval, sequential_interval, verdict_of

DAYS = 30


def simulated_site(random, users, lifts=0.0):
    """[DAYS, U] the items shown and the clicks so far. The true rate is 10%.

    A user sees about five pages of ten items in all, and a tenth of the users see over half of the pages.
    """
    shown = 10 * random.poisson(0.05 * random.lognormal(0, 1.5, users), (DAYS, users))
    clicks = random.binomial(shown, np.minimum(random.beta(1, 9, users) * (1 + lifts), 1))
    return shown.cumsum(0, float), clicks.cumsum(0, float)


def first_verdict(site, side):
    """That of someone who looks every day, and stops at a winner."""
    arms = [[column[:, own] for column in site] for own in (side, ~side)]
    for day in range(DAYS):
        came = [np.flatnonzero(shown[day]) for shown, _ in arms]
        if fewest := min(map(len, came)):
            arm, baseline = (Sample(s[day, who], c[day, who]) for (s, c), who in zip(arms, came, strict=True))
            if (verdict := verdict_of(sequential_interval(arm, baseline), fewest)) != "not known yet":
                return verdict
    return None


@pytest.mark.slow
def test_equal_arms_seldom_get_a_winner_though_they_are_looked_at_daily():
    winners = dict.fromkeys((0.5, 0.1, 0.01), 0)
    for seed in range(1000):
        random = np.random.default_rng(seed)
        site = simulated_site(random, 5000)
        for share in winners:
            winners[share] += first_verdict(site, random.random(5000) < share) is not None
    assert max(winners.values()) <= 60 and winners[0.5] > 0


@pytest.mark.parametrize(("share", "lift", "verdict"), [(0.5, 0.3, "better"), (0.1, -0.5, "worse")])
def test_a_planted_lift_is_found(share, lift, verdict):
    verdicts = []
    for random in map(np.random.default_rng, range(20)):
        side = random.random(12_000) < share
        verdicts.append(first_verdict(simulated_site(random, len(side), lift * side), side))
    assert verdicts.count(verdict) >= 18 and set(verdicts) <= {verdict, None}


def test_a_small_arm_that_happens_to_lack_the_big_spenders_is_not_worse():
    spent = np.where(np.arange(10_000) % 200 == 0, 500.0, 1.0 * (np.arange(10_000) % 2))
    low, high = sequential_interval(Sample(np.ones(100), spent[1:101]), Sample(np.ones(10_000), spent))
    assert low < 0 < high


def test_an_interval_holds_the_true_rate():
    intervals = []
    for random in map(np.random.default_rng, range(200)):
        shown = 10 * np.ceil(random.lognormal(1, 1, 500)).astype(int)
        intervals.append(rate_interval(Sample(shown, random.binomial(shown, random.beta(1, 9, 500)))))
    assert 0.9 <= np.mean([low < 0.1 < high for low, high in intervals]) <= 0.99
    low, high = rate_interval(Sample(np.array([1000]), np.array([100])))
    assert low < 0.01 and high > 0.9  # one user says next to nothing
