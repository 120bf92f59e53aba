"""A store's contents as DuckDB tables, with each event joined to its impression.

    pages    page, user_id, timestamp, request_id, model, version, traffic_share, context
    shown    page, user_id, timestamp, item_id, position, score
    events   user_id, timestamp, item_id, behavior, shown_at (or NULL), is_click (its impression's first)

Repeats are dropped here, where DuckDB can spill to disk, because a scan of Redis may return a member twice.
"""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson

from penchant.files.database import Database, literal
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
    """The rows go through files in `scratch`: DuckDB binds Python values far more slowly than it parses."""
    # Impressions first, so that a click is not missed because it came between the two readings.
    pages, events = scratch / "pages", scratch / "events"
    _spool_pages(pages, log.impressions)
    _spool_events(events, log.events)
    db.execute(f"""
        CREATE TABLE pages AS SELECT * EXCLUDE (items, positions, scores),
            list_unique(items) < len(items) AS has_repeats FROM {_read(pages, PAGE)};
        CREATE TABLE crowded AS
            SELECT user_id, timestamp FROM pages GROUP BY ALL HAVING count(*) > 1 OR bool_or(has_repeats);
        CREATE VIEW listed AS SELECT page, user_id, timestamp, unnest(items) AS item_id,
            unnest(coalesce(positions, range(len(items))))::INTEGER AS position, unnest(scores) AS score
            FROM {_read(pages, PAGE)};
        CREATE TABLE shown AS FROM listed ANTI JOIN crowded USING (user_id, timestamp);
        INSERT INTO shown FROM listed SEMI JOIN crowded USING (user_id, timestamp)
            QUALIFY row_number() OVER (PARTITION BY user_id, timestamp, item_id ORDER BY page, position) = 1;
        CREATE TABLE stored_events AS SELECT DISTINCT * FROM {_read(events, EVENT)}""")
    pages.unlink()
    events.unlink()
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


def _read(path: Path, columns: str) -> str:
    name = literal(glob.escape(str(path)))
    return f"read_json({name}, format = 'newline_delimited', hive_partitioning = false, columns = {columns})"


def _spool_pages(path: Path, batches: Iterable[Sequence[tuple[str, str]]]) -> None:
    pages = (page for batch in batches for page in batch)
    with path.open("wb") as spool:
        spool.writelines(
            b'{"page":%d,"user_id":%b,%b\n' % (number, orjson.dumps(user_id), text[1:].encode())
            for number, (user_id, text) in enumerate(pages)
        )


def _spool_events(path: Path, batches: Iterable[Sequence[Event]]) -> None:
    with path.open("wb") as spool:
        for batch in batches:
            spool.writelines(
                orjson.dumps(
                    {"user_id": user, "item_id": item, "timestamp": time, "behavior": behavior},
                    option=orjson.OPT_APPEND_NEWLINE,
                )
                for user, time, item, behavior, *_ in batch
            )
