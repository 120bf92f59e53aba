"""Events of one user that share a time: count them, or order them by a second column."""

import numpy as np

from penchant.errors import UserError
from penchant.files.database import Database, one_row

ORDER_TYPES = ("DECIMAL(38, 9)", "TIMESTAMPTZ", "TIME")
MOMENT = "hash(user_id, timestamp)"
ROWS_PER_PASS = 2**22  # bounds the memory


def count_ties(db: Database, table: str, rows: int) -> tuple[int, int]:
    """The distinct clicks that share their user and time, and the rows that merely repeat a click.

    Clicks only: the items shown on one page share their time by nature.
    NumPy sorts hashes four times as fast as DuckDB groups them.
    """
    tied, repeats, passes = 0, 0, rows // ROWS_PER_PASS + 1
    for share in range(passes):
        clicks = f"FROM {table} WHERE label IS DISTINCT FROM 0" + f" AND {MOMENT} % {passes} = {share}" * (
            passes > 1
        )
        moments = _hashes(db, MOMENT, clicks)
        if np.diff(np.sort(moments)).all():
            continue
        _, firsts = np.unique(_hashes(db, f"hash({MOMENT}, item_id, behavior)", clicks), return_index=True)
        _, sizes = np.unique(moments[firsts], return_counts=True)
        tied += int(sizes[sizes > 1].sum())
        repeats += len(moments) - len(firsts)
    return tied, repeats


def _hashes(db: Database, value: str, rows: str) -> np.ndarray:
    return np.asarray(db.execute(f"SELECT {value} AS value {rows}").fetchnumpy()["value"])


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
