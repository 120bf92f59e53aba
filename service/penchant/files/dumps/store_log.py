"""A store's contents as DuckDB tables, with each event joined to its showing.

    pages    page, user_id, timestamp, request_id, model, version, traffic_share, test, arm, predicts,
             context (JSON, in one order), tie (orders pages of one time by their contents)
    shown    showing, page, user_id, timestamp, item_id, position, score, goals, features, explored
    events   event, user_id, timestamp, item_id, behavior, request_id, value, is_click,
             showing (or NULL), shown_at, delay (never negative)

Repeats are dropped here, where DuckDB can spill to disk: a page may be sent twice, and a scan of Redis may
return a member twice.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import orjson

from penchant.files.database import Database, among, has_row, spooled
from penchant.files.outcomes import Warn, count_behaviors, find_owners, settle_clicks
from penchant.records.feedback import FeedbackRule
from penchant.records.history import Event

EVENT = """{user_id: 'VARCHAR', timestamp: 'BIGINT', item_id: 'VARCHAR', behavior: 'VARCHAR',
    request_id: 'VARCHAR', value: 'DOUBLE'}"""
PAGE = """{page: 'BIGINT', user_id: 'VARCHAR', timestamp: 'BIGINT', items: 'VARCHAR[]',
    positions: 'INTEGER[]', scores: 'DOUBLE[]', context: 'JSON', request_id: 'VARCHAR',
    model: 'VARCHAR', version: 'BIGINT', traffic_share: 'DOUBLE', test: 'VARCHAR', arm: 'VARCHAR',
    predicts: 'VARCHAR', goals: 'MAP(VARCHAR, DOUBLE[])', features: 'MAP(VARCHAR, VARCHAR[])',
    explored: 'MAP(VARCHAR, DOUBLE)'}"""
SENDING = "user_id, tie, if(request_id IS NULL, timestamp, 0)"  # alike in a page sent twice


@dataclass(frozen=True)
class StoreLog:
    """Batches, as a store gives them."""

    events: Iterable[Sequence[Event]]
    impressions: Iterable[Sequence[tuple[str, str]]] = ()
    rule: FeedbackRule = field(default_factory=FeedbackRule)
    now: int = 2**62

    @property
    def young_from(self) -> int:
        """Impressions from this timestamp on may yet get their clicks."""
        return self.now - self.rule.attribution


def load_store_log(db: Database, log: StoreLog, scratch: Path, warn: Warn | None = None) -> FeedbackRule:
    """The rows go through files in `scratch`. Returns the rule, as `settle_clicks` leaves it."""
    # Impressions first, so that a click is not missed because it came between the two readings.
    _load_pages(db, spooled(scratch / "pages", _page_lines(log.impressions), PAGE))
    (scratch / "pages").unlink()
    db.execute(f"""CREATE TABLE stored_events AS
        SELECT user_id, timestamp, item_id, behavior, max(request_id) AS request_id, max(value) AS value
        FROM {spooled(scratch / "events", _event_lines(log.events), EVENT)} GROUP BY ALL""")
    (scratch / "events").unlink()
    rule = settle_clicks(log.rule, count_behaviors(db, "stored_events"), warn)
    events = f"SELECT rowid AS event, *, {among('behavior', rule.clicks)} AS is_click FROM stored_events"
    find_owners(
        db,
        """SELECT showing AS id, shown.* EXCLUDE (goals, features), request_id, tie
            FROM shown JOIN pages USING (page)""",
        f"SELECT *, event AS id, behavior AS tie FROM ({events}) WHERE {has_row(db, 'shown', 'true')}",
        rule,
    )
    db.execute(f"""CREATE VIEW events AS
        SELECT *, greatest(timestamp, shown_at) - shown_at AS delay
        FROM ({events}) LEFT JOIN owners USING (event)""")
    return rule


def _load_pages(db: Database, pages: str) -> None:
    goals, features = (
        f"map(map_keys({name}), list_transform(map_values({name}), lambda each: each[place])) AS {name}"
        for name in ("goals", "features")
    )
    db.execute(f"""
        CREATE TABLE pages AS SELECT * EXCLUDE (items, positions, scores, goals, features, explored),
            hash(context, request_id) AS tie, list_unique(items) < len(items) AS has_repeats FROM {pages};
        CREATE TABLE crowded AS SELECT page, tie, request_id, model FROM pages
            QUALIFY count(*) OVER (PARTITION BY {SENDING}) > 1 OR has_repeats;
        CREATE VIEW listed AS
            SELECT (page << 32) + place AS showing, page, user_id, timestamp, item_id,
                if(positions IS NULL, place - 1, positions[place])::INTEGER AS position,
                scores[place] AS score, {goals}, {features}, explored[item_id] AS explored
            FROM (SELECT *, unnest(items) AS item_id, generate_subscripts(items, 1) AS place FROM {pages});
        CREATE TABLE shown AS FROM listed ANTI JOIN crowded USING (page);
        INSERT INTO shown SELECT listed.* FROM listed JOIN crowded USING (page)
            QUALIFY 1 = row_number() OVER (
                PARTITION BY {SENDING}, item_id, position ORDER BY timestamp, model, score, showing);
        DROP VIEW listed""")


def _page_lines(batches: Iterable[Sequence[tuple[str, str]]]) -> Iterator[bytes]:
    for number, (user_id, text) in enumerate(chain.from_iterable(batches)):
        page = orjson.loads(text) | {"page": number, "user_id": user_id}
        page["context"] = {name: value for name, value in (page.get("context") or {}).items() if value}
        yield orjson.dumps(page, option=orjson.OPT_SORT_KEYS | orjson.OPT_APPEND_NEWLINE)


def _event_lines(batches: Iterable[Sequence[Event]]) -> Iterator[bytes]:
    for event in chain.from_iterable(batches):
        yield orjson.dumps(dict(zip(Event._fields, event, strict=False)), option=orjson.OPT_APPEND_NEWLINE)
