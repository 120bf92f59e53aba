"""Write a store's log to a file that reads back exactly, and that `train` reads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import duckdb

from penchant.errors import UserError
from penchant.files.database import Database, connect, literal, one_row, quoted
from penchant.files.dumps import columns as dumps
from penchant.files.dumps.store_log import StoreLog, load_store_log
from penchant.files.formulas import defused
from penchant.system.atomic import atomic_write

DELIMITED = "FORMAT csv, HEADER"
FORMATS = {
    ".csv": DELIMITED,
    ".tsv": f"{DELIMITED}, DELIMITER '\t'",
    ".jsonl": "FORMAT json",
    ".ndjson": "FORMAT json",
    ".json": "FORMAT json",
    ".parquet": "FORMAT parquet",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}

# CSV has no types. The reader knows ours by this header, with all names quoted but one,
# and takes its ids as written, where it would tidy " a" or "17850.0" in another file.
DUMP_HEADER = re.compile(r'"user_id"[,\t]"item_id"[,\t]timestamp[,\t]"behavior"([,\t].*)?\r?$')
MOST_CONTEXT_COLUMNS = 1000
DELETIONS_PER_ROW = 1000


class DumpCounts(NamedTuple):
    events: int
    impressions: int
    young: int


def write_dump(path: str | Path, log: StoreLog, deletions: Sequence[str] = ()) -> DumpCounts:
    """By user and time, in the format that the suffix names. A failure leaves no file."""
    path = Path(path)
    options = copy_options(path, always_quoted="user_id, item_id, behavior")
    time = "make_timestamp_ms(timestamp)"
    time = f"{time}::TIMESTAMPTZ" if "parquet" in options else f"strftime({time}, '%Y-%m-%dT%H:%M:%S.%gZ')"
    with draft_of(path) as draft, connect() as db:
        load_store_log(db, log, draft.parent)
        shown = f"SELECT count(*), count(*) FILTER (timestamp >= {log.young_from}) FROM shown"
        counts = DumpCounts(*one_row(db, "SELECT count(*) FROM events"), *one_row(db, shown))
        rows, order = "SELECT user_id, item_id, timestamp, behavior FROM events", ""
        if counts.impressions:
            rows, order = _joined_rows(db, log.young_from), "label IS NULL, position,"
        if deletions:
            rows = _with_deletions(db, rows, deletions)
        cells = [f"{time} AS timestamp"]
        if "csv" in options:
            columns = db.execute(f"DESCRIBE {rows}").fetchall()
            texts = [quoted(name) for name, type_, *_ in columns if type_ == "VARCHAR"]
            cells += [f"{defused(name)} AS {name}" for name in texts]
        db.execute(f"""COPY (
            SELECT * REPLACE ({", ".join(cells)}) FROM ({rows}) AS log
            ORDER BY log.user_id, log.timestamp, {order} log.item_id, log.behavior
        ) TO {literal(str(draft))} ({options})""")
    return counts


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """It takes the place of `path` if all goes well."""
    try:
        with atomic_write(path.absolute()) as draft:
            yield draft
    except (OSError, duckdb.IOException) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be written: {cause}. Check the folder and its free space.") from None


def _joined_rows(db: Database, young_from: int) -> str:
    names = db.execute("SELECT DISTINCT unnest(map_keys(context)) FROM pages ORDER BY 1").fetchall()
    if len(names) > MOST_CONTEXT_COLUMNS:
        raise UserError(
            f"the impressions have {len(names):,} context names, and a dump takes {MOST_CONTEXT_COLUMNS:,}. "
            "Mend the program that sends them, and dump with --since"
        )
    context = "".join(
        f"context[{literal(name)}] AS {quoted(dumps.context_column(name))}, " for (name,) in names
    )
    return f"""
        SELECT shown.user_id, shown.item_id, shown.timestamp, coalesce(behavior, '') AS behavior,
            (behavior IS NOT NULL)::TINYINT AS label, position, {context} score,
            {", ".join(dumps.PAGE_COLUMNS)},
            clicks.timestamp - shown_at AS {dumps.DELAY},
            if(shown.timestamp >= {young_from}, '{dumps.YOUNG}', '{dumps.IMPRESSION}') AS {dumps.KIND}
        FROM shown JOIN pages USING (page) LEFT JOIN (FROM events WHERE is_click) AS clicks
            ON clicks.user_id = shown.user_id AND clicks.item_id = shown.item_id
            AND shown_at = shown.timestamp
        UNION ALL BY NAME
        SELECT user_id, item_id, timestamp, behavior, timestamp - shown_at AS {dumps.DELAY},
            if(shown_at IS NULL, '{dumps.EVENT}', '{dumps.FOLLOW_UP}') AS {dumps.KIND}
        FROM events WHERE NOT is_click"""


def _with_deletions(db: Database, rows: str, deletions: Sequence[str]) -> str:
    keys = "user_id, timestamp, item_id"
    first = f"SELECT DISTINCT {keys} FROM (FROM ({rows}) LIMIT {len(deletions) // DELETIONS_PER_ROW + 1})"
    carriers = db.execute(first).fetchall()
    db.execute(f"CREATE TABLE carriers AS SELECT {keys}, '' AS {dumps.DELETIONS} FROM events LIMIT 0")
    for at, carrier in enumerate(carriers):
        db.execute(
            "INSERT INTO carriers VALUES (?, ?, ?, ?)", [*carrier, " ".join(deletions[at :: len(carriers)])]
        )
    return f"FROM ({rows}) LEFT JOIN carriers USING ({keys})"


def copy_options(path: Path, always_quoted: str = "") -> str:
    """For DuckDB's COPY, in the format that the suffix names."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    suffix = (path.with_suffix("") if compression else path).suffix.lower()
    if suffix not in FORMATS:
        raise UserError(
            f"the name {path} does not say which format to write. "
            "End it in .csv, .tsv, .jsonl or .parquet, and then in .gz or .zst to compress it."
        )
    quoting = f", FORCE_QUOTE ({always_quoted})" if always_quoted and "csv" in FORMATS[suffix] else ""
    return FORMATS[suffix] + quoting + (f", COMPRESSION {compression}" if compression else "")
