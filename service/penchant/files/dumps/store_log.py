"""A store's contents as DuckDB tables, with each event joined to its impression.

    pages    page, user_id, timestamp, request_id, model, version, traffic_share, context
    shown    page, user_id, timestamp, item_id, position, score
    events   user_id, timestamp, item_id, behavior, shown_at (or NULL), is_click (its impression's first)

Repeats are dropped here, where DuckDB can spill to disk, because a scan of Redis may return a member twice.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import orjson

from penchant.files.database import Database, spooled
from penchant.records.history import Event

EVENT = "{user_id: 'VARCHAR', item_id: 'VARCHAR', timestamp: 'BIGINT', behavior: 'VARCHAR'}"
PAGE = """{page: 'BIGINT', user_id: 'VARCHAR', timestamp: 'BIGINT', items: 'VARCHAR[]',
    positions: 'INTEGER[]', scores: 'DOUBLE[]', context: 'MAP(VARCHAR, VARCHAR)', request_id: 'VARCHAR',
    model: 'VARCHAR', version: 'BIGINT', traffic_share: 'DOUBLE'}"""


@dataclass(frozen=True)
class StoreLog:
    """Batches, as a store gives them."""

    events: Iterable[Sequence[Event]]
    impressions: Iterable[Sequence[tuple[str, str]]] = ()
    attribution: int = 0
    young_from: int = 2**62  # impressions from this timestamp on may yet get their clicks


def load_store_log(db: Database, log: StoreLog, scratch: Path) -> None:
    """The rows go through files in `scratch`."""
    # Impressions first, so that a click is not missed because it came between the two readings.
    pages = spooled(scratch / "pages", _page_lines(log.impressions), PAGE)
    events = spooled(scratch / "events", _event_lines(log.events), EVENT)
    db.execute(f"""
        CREATE TABLE pages AS SELECT * EXCLUDE (items, positions, scores),
            list_unique(items) < len(items) AS has_repeats FROM {pages};
        CREATE TABLE crowded AS
            SELECT user_id, timestamp FROM pages GROUP BY ALL HAVING count(*) > 1 OR bool_or(has_repeats);
        CREATE VIEW listed AS SELECT page, user_id, timestamp, unnest(items) AS item_id,
            unnest(coalesce(positions, range(len(items))))::INTEGER AS position, unnest(scores) AS score
            FROM {pages};
        CREATE TABLE shown AS FROM listed ANTI JOIN crowded USING (user_id, timestamp);
        INSERT INTO shown FROM listed SEMI JOIN crowded USING (user_id, timestamp)
            QUALIFY row_number() OVER (PARTITION BY user_id, timestamp, item_id ORDER BY page, position) = 1;
        CREATE TABLE stored_events AS SELECT DISTINCT * FROM {events}""")
    (scratch / "pages").unlink()
    (scratch / "events").unlink()
    if not db.execute("FROM shown LIMIT 1").fetchall():
        db.execute(
            "CREATE VIEW events AS SELECT *, NULL::BIGINT AS shown_at, false AS is_click FROM stored_events"
        )
        return
    db.execute(f"""
        CREATE TABLE events AS
        SELECT *, shown_at IS NOT NULL AND 1 = row_number() OVER (
            PARTITION BY user_id, item_id, shown_at ORDER BY timestamp, behavior) AS is_click
        FROM (
            SELECT stored_events.*,
                if(stored_events.timestamp - seen.timestamp <= {log.attribution}, seen.timestamp, NULL)
                AS shown_at
            FROM stored_events ASOF LEFT JOIN (
                SELECT user_id, item_id, timestamp FROM shown SEMI JOIN stored_events USING (user_id, item_id)
            ) AS seen USING (user_id, item_id, timestamp));
        DROP TABLE stored_events""")


def _page_lines(batches: Iterable[Sequence[tuple[str, str]]]) -> Iterator[bytes]:
    for number, (user_id, text) in enumerate(chain.from_iterable(batches)):
        yield b'{"page":%d,"user_id":%b,%b\n' % (number, orjson.dumps(user_id), text[1:].encode())


def _event_lines(batches: Iterable[Sequence[Event]]) -> Iterator[bytes]:
    for user, time, item, behavior, *_ in chain.from_iterable(batches):
        event = {"user_id": user, "item_id": item, "timestamp": time, "behavior": behavior}
        yield orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE)
