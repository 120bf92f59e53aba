"""Events of one user that share a time: count them, or order them by a second column."""

from penchant.datafiles.database import Database, one_row
from penchant.errors import UserError

ORDER_TYPES = ("DECIMAL(38, 9)", "TIMESTAMPTZ", "TIME")


def count_ties(db: Database, table: str) -> tuple[int, int]:
    """The distinct clicks that share their user and time, and the rows that merely repeat a click.

    Clicks only: the items shown on one page share their time by nature. Hashes are far faster to group.
    """
    clicks = f"FROM {table} WHERE label = 1"
    if not one_row(db, f"SELECT count(*) > count(DISTINCT hash(user_id, timestamp)) {clicks}")[0]:
        return 0, 0
    events = f"""SELECT hash(user_id, timestamp) AS moment, count(*) AS rows {clicks}
        GROUP BY moment, hash(item_id, behavior)"""
    moments = f"SELECT count(*) AS events, sum(rows) AS rows FROM ({events}) GROUP BY moment"
    return one_row(db, f"SELECT sum(if(events > 1, events, 0)), sum(rows - events) FROM ({moments})")


def break_ties(db: Database, table: str) -> int:
    """Move tied events to successive milliseconds, by the column `order`, and count those that moved."""
    misfits = one_row(
        db,
        "SELECT "
        + ", ".join(f'min("order") FILTER (TRY_CAST("order" AS {type_}) IS NULL)' for type_ in ORDER_TYPES)
        + f" FROM {table}",
    )
    if None not in misfits:
        raise UserError(f"--column order takes numbers or ISO 8601 times, but it holds {misfits[0][:60]!r}.")
    order = f'"order"::{ORDER_TYPES[misfits.index(None)]}'
    # An event is at least one millisecond after the one before it, even if that passes a later time.
    db.execute(f"""CREATE OR REPLACE TABLE {table} AS
        WITH ranked AS (
            SELECT *, rowid AS "row number",
                dense_rank() OVER (PARTITION BY user_id ORDER BY timestamp, {order}) AS "user step"
            FROM {table})
        SELECT * EXCLUDE ("order", "row number", "user step") REPLACE (
            "user step" + max(timestamp - "user step") OVER (PARTITION BY user_id ORDER BY "user step")
            AS timestamp), timestamp AS "time read"
        FROM ranked ORDER BY "row number\"""")
    (moved,) = one_row(db, f'SELECT count_if(timestamp != "time read") FROM {table}')
    db.execute(f'ALTER TABLE {table} DROP COLUMN "time read"')
    return moved
