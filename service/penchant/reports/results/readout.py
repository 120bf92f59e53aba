"""Count a store's impressions and their clicks, by model."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from penchant.errors import UserError
from penchant.files.database import Database, connect, one_row
from penchant.files.dumps.store_log import StoreLog, load_store_log
from penchant.records.timestamps import iso_time
from penchant.reports.results.statistics import Arm, Verdict, difference, fits_share, rate_interval
from penchant.signals import DAY, HOUR, MINUTE

MOST_MODELS = 50  # the largest. A caller may put anything in an impression's `model`
MOST_VERSIONS = 50  # the newest
MOST_POINTS = 60
PERIODS = (MINUTE, 10 * MINUTE, HOUR, 6 * HOUR, DAY, 7 * DAY, 28 * DAY)


@dataclass
class ModelTraffic:
    model: str | None
    impressions: int  # items shown
    clicks: int
    rate: float
    interval: tuple[float, float]
    predicted_rate: float | None
    predicted_over_real: float | None  # among the items that have a score
    users: int
    behaviors: dict[str, int]  # the items shown that each behaviour followed
    version: int | None = None  # None for all of a model's
    versions: list["ModelTraffic"] = field(default_factory=list)


@dataclass
class ArmComparison:
    model: str
    baseline: str
    since: str
    until: str
    difference: float
    interval: tuple[float, float]
    lift: float | None
    verdict: Verdict


@dataclass
class Period:
    model: str | None
    start: str
    impressions: int
    rate: float
    predicted_rate: float | None


@dataclass
class Readout:
    models: list[ModelTraffic]
    comparisons: list[ArmComparison]
    warnings: list[str]
    young_impressions: int  # counted, though they may yet get a click
    periods: list[Period]


def read_out(log: StoreLog, weights: Mapping[str, float]) -> Readout:
    """weights: of the split, in place of those stored with the impressions."""
    with connect() as db, tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
        load_store_log(db, log, Path(scratch))
        _sum_pages(db)
        sizes = db.execute("SELECT model FROM sums GROUP BY 1 ORDER BY sum(shown) DESC, 1").fetchall()
        if not sizes:
            raise UserError(
                'there are no impressions. Send them to /v1/impressions, or rank with "record": true'
            )
        names = [name for (name,) in sizes[:MOST_MODELS]]
        warnings = [f"only the {MOST_MODELS} largest of {len(sizes):,} models are listed"] * (
            len(sizes) > len(names)
        )
        comparisons = _compare(db, [name for name in names if name is not None], weights, warnings)
        [young] = one_row(db, f"SELECT coalesce(sum(shown), 0) FROM sums WHERE timestamp >= {log.young_from}")
        return Readout(
            [_model(db, name) for name in names], comparisons, warnings, young, _periods(db, names)
        )


def _sum_pages(db: Database) -> None:
    db.execute("""
        CREATE TABLE acts AS SELECT page, shown.item_id, score, behavior, is_click FROM shown JOIN events
            ON events.user_id = shown.user_id AND events.item_id = shown.item_id
            AND shown_at = shown.timestamp;
        CREATE TABLE sums AS
        SELECT page, user_id, timestamp, model, version, traffic_share, shown, scored, predicted,
            coalesce(clicks, 0) AS clicks, coalesce(scored_clicks, 0) AS scored_clicks
        FROM pages JOIN (
            SELECT page, count(*) AS shown, count(score) AS scored, sum(score) AS predicted
            FROM shown GROUP BY 1
        ) USING (page) LEFT JOIN (
            SELECT page, count(*) AS clicks, count(score) AS scored_clicks FROM acts WHERE is_click GROUP BY 1
        ) USING (page);
        DROP TABLE shown""")


def _model(db: Database, name: str | None) -> ModelTraffic:
    own = "model IS NOT DISTINCT FROM $1"
    traffic = _traffic(db, own, [name])
    newest = f"SELECT DISTINCT version FROM sums WHERE {own} AND version NOT NULL ORDER BY 1 DESC LIMIT $2"
    for (version,) in reversed(db.execute(newest, [name, MOST_VERSIONS]).fetchall()):
        traffic.versions.append(_traffic(db, f"{own} AND version = $2", [name, version]))
    return traffic


def _traffic(db: Database, condition: str, values: list) -> ModelTraffic:
    """values: the model, and perhaps the version."""
    rows = f"FROM sums WHERE {condition}"
    by_user = f"SELECT sum(shown)::DOUBLE AS shown, sum(clicks)::DOUBLE AS clicks {rows} GROUP BY user_id"
    arm = Arm(**db.execute(by_user, values).fetchnumpy())
    ratios = "sum(predicted) / sum(scored), sum(predicted) / nullif(sum(scored_clicks), 0)"
    [(predicted, over_real)] = db.execute(f"SELECT {ratios} {rows}", values).fetchall()
    behaviors = db.execute(
        f"""SELECT behavior, count(DISTINCT (page, item_id)) FROM acts SEMI JOIN ({rows}) USING (page)
        WHERE behavior != '' GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 20""",
        values,
    ).fetchall()
    counts = int(arm.shown.sum()), int(arm.clicks.sum()), arm.rate, rate_interval(arm)
    return ModelTraffic(values[0], *counts, predicted, over_real, arm.users, dict(behaviors), *values[1:])


def _compare(
    db: Database, names: list[str], weights: Mapping[str, float], warnings: list[str]
) -> list[ArmComparison]:
    """Each arm with the largest or else the oldest, over the hours in which both had their latest share."""
    latest = """SELECT model, arg_max(traffic_share, timestamp) FROM sums
        WHERE traffic_share > 0 AND traffic_share < 1 GROUP BY 1"""
    stored: dict[str, float] = dict(db.execute(latest).fetchall())
    shares = {name: share for name, share in (weights or stored).items() if share}
    if len(shares.keys() & names) > 1:
        began = dict(db.execute("SELECT model, min(timestamp) FROM sums GROUP BY 1").fetchall())
        names = sorted(shares.keys() & names, key=lambda name: (-shares[name], began[name], name))
    elif shares:
        warnings.append(
            f"of the split's models, {len(shares.keys() & names)} had impressions, so no arms are checked"
        )
    comparisons = []
    for name in names[1:]:
        pair = [value for each in (name, names[0]) for value in (each, stored.get(each))]
        if (found := _arms(db, pair)) is None:
            warnings.append(
                f"{name!r} and {names[0]!r} never served at the same time, so they are not compared"
            )
            continue
        arm, baseline, since, until = found
        gap, interval, verdict = difference(arm, baseline, len(names) - 1)
        lift = gap / baseline.rate if baseline.rate else None
        comparisons.append(ArmComparison(name, names[0], since, until, gap, interval, lift, verdict))
        if name in shares and names[0] in shares:
            share = shares[name] / (shares[name] + shares[names[0]])
            if not fits_share(arm.users, baseline.users, share):
                warnings.append(
                    f"the arms' sizes do not fit their weights: {name!r} has {arm.users:,} users and "
                    f"{names[0]!r} has {baseline.users:,}, where the first should have {share:.0%}. "
                    "Impressions may be getting lost on one side, so do not trust the verdict"
                )
    return comparisons


def _arms(db: Database, pair: list) -> tuple[Arm, Arm, str, str] | None:
    """pair: a model and its stored share, then the baseline and its share."""
    sides = [f"(model = ${at} AND (${at + 1}::DOUBLE IS NULL OR traffic_share = ${at + 1}))" for at in (1, 3)]
    spans = f"SELECT min(timestamp) AS first, max(timestamp) AS last FROM sums WHERE {' OR '.join(sides)}"
    [(first, last)] = db.execute(
        f"SELECT max(first), min(last) FROM ({spans} GROUP BY model)", pair
    ).fetchall()
    first, last = first - HOUR, last + HOUR
    rows = f"FROM sums WHERE ({' OR '.join(sides)}) AND timestamp BETWEEN {first} AND {last}"
    totals = [f"sum(if({side}, {count}, 0))::DOUBLE" for side in sides for count in ("shown", "clicks")]
    by_user = db.execute(f"SELECT {', '.join(totals)} {rows} GROUP BY user_id", pair).fetchnumpy()
    columns = [np.asarray(column) for column in by_user.values()]
    arm, baseline = Arm(*columns[:2]), Arm(*columns[2:])
    if not (arm.users and baseline.users):
        return None
    [(since, until)] = db.execute(f"SELECT min(timestamp), max(timestamp) {rows}", pair).fetchall()
    return arm, baseline, iso_time(since), iso_time(until)


def _periods(db: Database, names: list[str | None]) -> list[Period]:
    [span] = one_row(db, "SELECT max(timestamp) - min(timestamp) FROM sums")
    length = next((each for each in PERIODS if span < each * MOST_POINTS), span // MOST_POINTS)
    rows = db.execute(f"""
        SELECT model, timestamp // {length} * {length}, sum(shown), sum(clicks) / sum(shown),
            sum(predicted) / sum(scored)
        FROM sums GROUP BY 1, 2 ORDER BY 2, 1""").fetchall()
    return [Period(model, iso_time(start), *rest) for model, start, *rest in rows if model in names]
