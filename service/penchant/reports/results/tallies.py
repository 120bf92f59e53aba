"""What each page showed, what came of it and what was predicted, as DuckDB tables.

sums       page, user_id, timestamp, model, version, traffic_share, test, arm, predicts, shown
acts       each event that has a showing: page, showing, behavior, outcome, value, delay
outcomes   page, outcome, amount: the items that led to the outcome, or for VALUE the events' values
forecasts  page, outcome, is_score, items, predicted, due (as much of it as should have come by now), real
"""

from typing import NamedTuple

import numpy as np

from penchant.files.database import Database, one_row
from penchant.records.delays import Delays
from penchant.records.feedback import CLICK, HOUR

VALUE = "value"
MOST_OUTCOMES = 20  # the commonest. A caller may put anything in a behaviour, a model or a test


class Span(NamedTuple):
    since: int
    until: int


def tally(db: Database, now: int) -> None:
    """From the tables of `load_store_log`."""
    db.execute(f"""
        CREATE TABLE sums AS
        SELECT page, user_id, timestamp, model, version, traffic_share, predicts, shown, arm,
            if(arm IS NULL, NULL, test) AS test
        FROM pages JOIN (SELECT page, count(*) AS shown FROM shown GROUP BY 1) USING (page);
        CREATE TABLE acts AS
        SELECT page, showing, behavior, value, delay, CASE
            WHEN is_click THEN '{CLICK}'
            WHEN behavior IN ('', '{CLICK}', '{VALUE}') THEN trim(behavior || ' event')
            ELSE behavior END AS outcome
        FROM events JOIN shown USING (showing);
        CREATE TABLE firsts AS SELECT page, showing, outcome, min(delay) AS delay FROM acts GROUP BY ALL;
        CREATE TABLE outcomes AS
        SELECT page, outcome, count(*)::DOUBLE AS amount FROM firsts GROUP BY ALL
        UNION ALL SELECT page, '{VALUE}', sum(value) FROM acts WHERE value IS NOT NULL GROUP BY ALL""")
    times = "SELECT timestamp FROM sums UNION ALL SELECT timestamp FROM events"
    [end] = one_row(db, f"SELECT least(max(timestamp), {now}) FROM ({times})")
    _tally_forecasts(db, end)


def _tally_forecasts(db: Database, end: int) -> None:
    db.execute("""
        CREATE TABLE arrivals (outcome VARCHAR, age DOUBLE, share DOUBLE);
        CREATE TABLE forecasts AS
        SELECT page, outcome, is_score, count(*) AS items, sum(chance) AS predicted, count(delay) AS real
        FROM (
            SELECT page, showing, predicts AS outcome, score AS chance, true AS is_score
            FROM shown JOIN sums USING (page)
            UNION ALL
            SELECT page, showing, unnest(map_keys(goals)), unnest(map_values(goals)), false FROM shown
        ) LEFT JOIN firsts USING (page, showing, outcome)
        WHERE outcome IS NOT NULL AND chance IS NOT NULL GROUP BY ALL""")
    for (outcome,) in db.execute("SELECT DISTINCT outcome FROM forecasts").fetchall():
        seen = f"SELECT delay, {end} - timestamp FROM firsts JOIN sums USING (page) WHERE outcome = $1"
        delays = Delays.fit(*db.execute(seen, [outcome]).fetchnumpy().values())
        ages = np.unique([0, *delays.quantiles])
        steps = [outcome, ages.tolist(), delays.arrived_share(ages).tolist()]
        db.execute("INSERT INTO arrivals SELECT $1, unnest($2), unnest($3)", steps)
    db.execute(f"""
        CREATE OR REPLACE TABLE forecasts AS
        SELECT page, outcome, is_score, items, predicted, predicted * share AS due, real
        FROM (SELECT forecasts.*, greatest({end} - timestamp, 0) AS age FROM forecasts JOIN sums USING (page))
        ASOF JOIN arrivals USING (outcome, age)""")


def spans(db: Database, key: str, most: int) -> dict[str, Span]:
    """When the pages with each value of `key` were shown, newest first.

    A wrong clock must move neither the dates nor the order. So the first and the last hundredth of the pages
    count only if they lie near the rest.
    """
    rows = db.execute(f"""
        WITH placed AS (
            SELECT {key} AS key, timestamp, count(*) OVER (PARTITION BY key) AS pages,
                row_number() OVER (PARTITION BY key ORDER BY timestamp) AS place
            FROM sums WHERE key IS NOT NULL
        ), bulk AS (
            SELECT key, min(timestamp) AS first, max(timestamp) AS last,
                greatest((last - first) // 10, {HOUR}) AS margin
            FROM placed WHERE least(place, pages + 1 - place) > (pages + 90) // 100 GROUP BY 1
        )
        SELECT key, min(timestamp), max(timestamp) FROM placed JOIN bulk USING (key)
        WHERE timestamp BETWEEN first - margin AND last + margin
        GROUP BY key, last ORDER BY last DESC, key LIMIT {most}""").fetchall()
    return {key: Span(*span) for key, *span in rows}
