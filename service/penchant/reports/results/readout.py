"""All that `penchant results` says of a store. The names of the fields are those of its JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from penchant.errors import UserError
from penchant.files.database import Database, has_row, one_row
from penchant.records.feedback import CLICK, FeedbackRule
from penchant.records.names import behavior_name
from penchant.reports.results.ab_tests import ABTest, ArmComparison, adopt_older_pages, read_test
from penchant.reports.results.tallies import MOST_OUTCOMES, VALUE, spans, tally
from penchant.reports.results.traffic import ModelTraffic, Period, PeriodSeries, model_traffic, timeline

MOST_MODELS = 50  # the largest
MOST_TESTS = 50  # the newest


@dataclass
class Question:
    target: str = CLICK
    split: str | None = None  # the name of the test that pages without one are read as
    shares: Mapping[str, float] = field(default_factory=dict)  # of that split


@dataclass
class Readout:
    target: str  # the outcome that is judged
    tests: list[ABTest]  # newest first
    comparisons: list[ArmComparison]  # the newest test's
    models: list[ModelTraffic]
    warnings: list[str]  # the newest test's among them
    young_impressions: int  # counted, though they may yet get a click
    events_without_page: int
    periods: list[Period]


def read_out(
    db: Database, rule: FeedbackRule, now: int, question: Question
) -> tuple[Readout, PeriodSeries, PeriodSeries | None]:
    """From the tables of `load_store_log`. With the models over time, and the newest test's arms."""
    tally(db, now)
    sizes = db.execute("SELECT model FROM sums GROUP BY 1 ORDER BY sum(shown) DESC, 1").fetchall()
    if not sizes:
        raise UserError('there are no impressions. Send them to /v1/impressions, or rank with "record": true')
    names, target = [name for (name,) in sizes[:MOST_MODELS]], _outcome(db, rule, question.target)
    warnings = []
    if len(sizes) > len(names):
        warnings.append(f"only the {MOST_MODELS} largest of {len(sizes):,} models are listed")
    sparse = _read_older_pages(db, question, warnings)
    found = spans(db, "test", MOST_TESTS)
    if len(found) == MOST_TESTS:
        warnings.append(f"only the {MOST_TESTS} newest tests are listed")
    tests = [
        read_test(
            db, name, span, target, question.shares, check_sizes=not (sparse and name == question.split)
        )
        for name, span in found.items()
    ]
    [whole] = spans(db, "''", 1).values()
    by_model, by_arm = timeline(db, whole), None
    comparisons = []
    if tests:
        by_arm = timeline(db, found[tests[0].test], target, tests[0].test)
        comparisons, warnings = tests[0].comparisons, tests[0].warnings + warnings
    [young] = one_row(
        db, f"SELECT coalesce(sum(shown), 0) FROM sums WHERE timestamp >= {now - rule.attribution}"
    )
    [pageless] = one_row(
        db, f"SELECT count(*) FROM events WHERE showing IS NULL AND timestamp >= {whole.since}"
    )
    models = [model_traffic(db, name) for name in names]
    periods = [period for period in by_model.periods if period.model in names]
    return Readout(target, tests, comparisons, models, warnings, young, pageless, periods), by_model, by_arm


def _outcome(db: Database, rule: FeedbackRule, target: str) -> str:
    target = behavior_name(target)
    if target in (CLICK, *rule.clicks):
        return CLICK
    if target == VALUE and not has_row(db, "events", "value IS NOT NULL"):
        raise UserError('--target value: no event has a "value". Send one with each purchase')
    counts = "SELECT behavior FROM events WHERE behavior != '' GROUP BY 1 ORDER BY count(*) DESC, 1"
    behaviors = [name for (name,) in db.execute(counts).fetchall()]
    if target not in (VALUE, *behaviors):
        known = ", ".join(map(repr, behaviors[:MOST_OUTCOMES])) or "none"
        raise UserError(f"--target: no event has the behaviour {target!r}. The store has: {known}")
    return target


def _read_older_pages(db: Database, question: Question, warnings: list[str]) -> bool:
    """Returns whether their hours are so quiet that choosing among them has changed the arms' sizes."""
    shares = {name: share for name, share in question.shares.items() if share}
    if question.split is None:
        if has_row(db, "sums", "test IS NULL AND traffic_share > 0 AND traffic_share < 1"):
            warnings.append(
                "some pages were stored under a split, but without their test. --split reads those"
            )
        return False
    pages, hours = adopt_older_pages(db, question.split, shares)
    [(arms,)] = db.execute(
        "SELECT count(DISTINCT arm) FROM sums WHERE list_contains($1, arm)", [list(shares)]
    ).fetchall()
    if arms < len(shares):
        warnings.append(
            f"{' and '.join(map(repr, shares))} never served at the same time, so they are not compared"
        )
    return pages * min(shares.values()) < 5 * hours
