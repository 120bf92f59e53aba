"""Each model's clicks and predictions, over all its pages and over time."""

from dataclasses import dataclass, field

from penchant.files.database import Database
from penchant.records.feedback import CLICK, DAY, HOUR, MINUTE
from penchant.records.timestamps import iso_time
from penchant.reports.results.statistics import Interval, Sample, rate_interval
from penchant.reports.results.tallies import MOST_OUTCOMES, Span

MOST_VERSIONS = 50  # the newest
MOST_POINTS = 60
PERIODS = (MINUTE, 10 * MINUTE, HOUR, 6 * HOUR, DAY, 7 * DAY, 28 * DAY)
OF_MODEL = "model IS NOT DISTINCT FROM $1"


@dataclass
class Prediction:
    """Among the items that were shown with a chance of one outcome."""

    predicted_rate: float
    real_rate: float  # so far
    predicted_over_real: float | None  # allowing for what is still to come


@dataclass
class ModelTraffic:
    model: str | None
    version: int | None  # None for all of a model's
    users: int
    impressions: int  # items shown
    clicks: int
    rate: float
    interval: Interval
    behaviors: dict[str, int]  # the items shown that each behaviour followed
    predictions: dict[str, Prediction]  # by outcome: that of the scores, and each goal
    predicts: str | None = None  # the outcome of the scores, which the next two are about
    predicted_rate: float | None = None
    predicted_over_real: float | None = None
    versions: list["ModelTraffic"] = field(default_factory=list)


@dataclass
class Period:
    model: str | None
    start: str
    impressions: int
    rate: float
    predicted_rate: float | None  # of the same outcome as the rate
    real_over_predicted: float | None  # of whichever outcome the scores predict


@dataclass
class PeriodSeries:
    since: int
    until: int
    length: int  # of a period
    periods: list[Period]


def model_traffic(db: Database, name: str | None) -> ModelTraffic:
    traffic = _traffic(db, name, None)
    newest = (
        f"SELECT DISTINCT version FROM sums WHERE {OF_MODEL} AND version NOT NULL ORDER BY 1 DESC LIMIT $2"
    )
    for (version,) in reversed(db.execute(newest, [name, MOST_VERSIONS]).fetchall()):
        traffic.versions.append(_traffic(db, name, version))
    return traffic


def _traffic(db: Database, name: str | None, version: int | None) -> ModelTraffic:
    pages = f"(FROM sums WHERE {OF_MODEL} AND ($2::BIGINT IS NULL OR version = $2))"
    values = [name, version]
    by_user = f"""SELECT sum(shown)::DOUBLE, coalesce(sum(amount), 0) FROM {pages}
        LEFT JOIN (FROM outcomes WHERE outcome = '{CLICK}') USING (page) GROUP BY user_id"""
    sample = Sample(*db.execute(by_user, values).fetchnumpy().values())
    behaviors = f"""SELECT behavior, count(DISTINCT showing) FROM acts SEMI JOIN {pages} USING (page)
        WHERE behavior != '' GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {MOST_OUTCOMES}"""
    forecasts = db.execute(
        f"""SELECT outcome, max(timestamp) FILTER (is_score) AS scored_until,
            sum(predicted) / sum(items), sum(real) / sum(items), sum(due) / nullif(sum(real), 0)
        FROM forecasts JOIN {pages} USING (page) GROUP BY 1 ORDER BY 2 DESC NULLS LAST, 1""",
        values,
    ).fetchall()
    traffic = ModelTraffic(
        *(name, version),
        *(sample.users, int(sample.sizes.sum()), int(sample.amounts.sum())),
        *(sample.rate, rate_interval(sample)),
        behaviors=dict(db.execute(behaviors, values).fetchall()),
        predictions={outcome: Prediction(*figures) for outcome, _, *figures in forecasts},
    )
    if forecasts and forecasts[0][1] is not None:
        traffic.predicts, _, traffic.predicted_rate, _, traffic.predicted_over_real = forecasts[0]
    return traffic


def timeline(db: Database, span: Span, outcome: str = CLICK, test: str | None = None) -> PeriodSeries:
    """By model, or for a test by arm."""
    duration = span.until - span.since
    length = next((each for each in PERIODS if duration < each * MOST_POINTS), duration // MOST_POINTS)
    rows = db.execute(
        f"""SELECT if($2::VARCHAR IS NULL, model, arm), timestamp // {length} * {length}, sum(shown),
            coalesce(sum(amount), 0) / sum(shown),
            sum(predicted) FILTER (predicts = $1) / sum(items) FILTER (predicts = $1),
            sum(real) / nullif(sum(due), 0)
        FROM sums LEFT JOIN (FROM outcomes WHERE outcome = $1) USING (page)
        LEFT JOIN (FROM forecasts WHERE is_score) USING (page)
        WHERE $2::VARCHAR IS NULL OR test = $2 GROUP BY 1, 2 ORDER BY 2, 1""",
        [outcome, test],
    ).fetchall()
    return PeriodSeries(*span, length, [Period(name, iso_time(start), *rest) for name, start, *rest in rows])
