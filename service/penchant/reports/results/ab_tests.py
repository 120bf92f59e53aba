"""Each A/B test, read from its own pages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from penchant.files.database import Database, one_row
from penchant.records.feedback import CLICK, HOUR
from penchant.records.timestamps import iso_time
from penchant.reports.results import statistics
from penchant.reports.results.arm_users import ArmUsers
from penchant.reports.results.statistics import Interval, Sample, Verdict
from penchant.reports.results.tallies import MOST_OUTCOMES, VALUE, Span

MOST_ARMS = 20  # the largest
LEAST_SERVED = 0.2  # of its share of an hour's pages. With less, an arm's pages there are strays


@dataclass
class OutcomeRate:
    """Of an outcome for each item shown, or of the value for each user."""

    total: float
    rate: float
    interval: Interval


@dataclass
class Arm:
    arm: str
    versions: dict[str, list[int]]  # by model
    users: int
    impressions: int
    outcomes: dict[str, OutcomeRate]


@dataclass
class Difference:
    difference: float
    interval: Interval
    lift: float | None
    verdict: Verdict


@dataclass
class ArmComparison(Difference):
    """Its own figures are those of the outcome that is judged."""

    model: str  # the arm
    baseline: str
    since: str
    until: str
    outcomes: dict[str, Difference]


@dataclass
class ABTest:
    test: str
    since: str
    until: str
    users_left_out: int  # they saw more than one arm
    arms: list[Arm] = field(default_factory=list)  # the baseline first
    comparisons: list[ArmComparison] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def adopt_older_pages(db: Database, test: str, shares: Mapping[str, float]) -> tuple[int, int]:
    """Put pages that have no test into this one, for the hours in which all its arms served. Counts both."""
    db.execute(
        f"""CREATE TABLE adopted AS
        WITH older AS (
            SELECT page, model, share, timestamp // {HOUR} AS hour
            FROM sums JOIN (SELECT unnest($1) AS model, unnest($2) AS share) USING (model)
            WHERE test IS NULL AND traffic_share IS DISTINCT FROM 1
            -- Of the shares that a model was stored with: the one that is asked for, or else its latest.
            QUALIFY traffic_share IS NOT DISTINCT FROM arg_max(
                traffic_share, (abs(traffic_share - share) < 1e-6, timestamp)) OVER (PARTITION BY model)
        ), served AS (
            SELECT hour FROM older GROUP BY hour, share, model
            QUALIFY count(*) >= {LEAST_SERVED} * share * sum(count(*)) OVER (PARTITION BY hour)
        )
        FROM older SEMI JOIN (SELECT hour FROM served GROUP BY 1 HAVING count(*) = len($1)) USING (hour)""",
        [list(shares), list(shares.values())],
    )
    adopt = (
        "SET test = $1, arm = sums.model, traffic_share = share FROM adopted WHERE sums.page = adopted.page"
    )
    db.execute(f"UPDATE sums {adopt}", [test])
    return one_row(db, "SELECT count(*), count(DISTINCT hour) FROM adopted")


def read_test(
    db: Database, name: str, span: Span, target: str, weights: Mapping[str, float], *, check_sizes: bool
) -> ABTest:
    """weights: for arms that a caller has divided, whose pages have no share."""
    shares, outcomes = _shares(db, name, span, weights), _outcomes(db, name, target)
    users = ArmUsers(db, name, list(shares))
    test = ABTest(name, iso_time(span.since), iso_time(span.until), users.left_out)
    arms = [arm for arm in shares if users.sample(arm, CLICK).users]
    for arm in arms:
        clicks = users.sample(arm, CLICK)
        estimates = {outcome: _estimate(users.sample(arm, outcome), outcome) for outcome in outcomes}
        test.arms.append(Arm(arm, _versions(db, name, arm), clicks.users, int(clicks.sizes.sum()), estimates))
    for arm in arms[1:]:
        pair = arm, arms[0]
        found = {outcome: _difference(users, pair, outcome, len(arms) - 1) for outcome in outcomes}
        judged: dict[str, Any] = vars(found[target]) | {"since": test.since, "until": test.until}
        test.comparisons.append(ArmComparison(**judged, model=arm, baseline=arms[0], outcomes=found))
        if check_sizes:
            test.warnings += _misfit(pair, users, shares)
    return test


def _estimate(sample: Sample, outcome: str) -> OutcomeRate:
    interval = statistics.mean_interval(sample) if outcome == VALUE else statistics.rate_interval(sample)
    return OutcomeRate(float(sample.amounts.sum()), sample.rate, interval)


def _difference(users: ArmUsers, pair: tuple[str, str], outcome: str, comparisons: int) -> Difference:
    """The interval covers that of the cross-check too, so a winner must win in both."""
    arm, baseline = (users.sample(each, outcome) for each in pair)
    ends = [
        *statistics.sequential_interval(arm, baseline, comparisons),
        *statistics.sequential_interval(*users.cross_check(pair, outcome), comparisons),
    ]
    gap, interval = arm.rate - baseline.rate, (min(ends), max(ends))
    verdict = statistics.verdict_of(interval, min(arm.users, baseline.users))
    return Difference(gap, interval, gap / baseline.rate if baseline.rate > 0 else None, verdict)


def _shares(db: Database, test: str, span: Span, weights: Mapping[str, float]) -> dict[str, float | None]:
    """By arm. The baseline comes first: the largest share, or else the model that served first."""
    rows = db.execute(
        f"""SELECT arm, share FROM (
            SELECT arm, max(traffic_share) AS share FROM sums WHERE test = $1 AND arm IS NOT NULL
            GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT {MOST_ARMS}
        ) LEFT JOIN (
            SELECT arm, min(middle) AS served FROM (
                SELECT model AS arm, median(timestamp) AS middle FROM sums GROUP BY model, test
            ) WHERE middle < {span.since} GROUP BY 1
        ) USING (arm) ORDER BY served NULLS LAST, arm""",
        [test],
    ).fetchall()
    shares = {arm: share or weights.get(arm) for arm, share in rows}
    return dict(sorted(shares.items(), key=lambda each: -(each[1] or 0)))


def _versions(db: Database, test: str, arm: str) -> dict[str, list[int]]:
    found = f"""SELECT model, coalesce(list_sort(list(DISTINCT version) FILTER (version NOT NULL)), [])
        FROM sums WHERE test = $1 AND arm = $2 AND model NOT NULL GROUP BY 1 ORDER BY 1 LIMIT {MOST_ARMS}"""
    return dict(db.execute(found, [test, arm]).fetchall())


def _outcomes(db: Database, test: str, target: str) -> list[str]:
    commonest = f"""SELECT outcome FROM outcomes JOIN sums USING (page) WHERE test = $1
        GROUP BY 1 ORDER BY outcome = '{VALUE}' DESC, count(*) DESC, 1 LIMIT {MOST_OUTCOMES}"""
    return list(
        dict.fromkeys([target, CLICK, *(name for (name,) in db.execute(commonest, [test]).fetchall())])
    )


def _misfit(pair: tuple[str, str], users: ArmUsers, shares: Mapping[str, float | None]) -> list[str]:
    (own, other), sizes = map(shares.get, pair), list(map(users.size, pair))
    if not (own and other) or statistics.fits_share(sizes[0], sizes[1], own / (own + other)):
        return []
    return [
        f"the arms' sizes do not fit their weights: {pair[0]!r} has {sizes[0]:,.0f} users and {pair[1]!r} "
        f"has {sizes[1]:,.0f}, where the first should have {own / (own + other):.0%}. "
        "Impressions may be getting lost on one side, so do not trust the verdict"
    ]
