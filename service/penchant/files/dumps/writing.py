"""Write a store's log to a file that reads back exactly, and that `train` reads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import duckdb
import orjson

from penchant.errors import UserError
from penchant.files.database import Database, connect, has_row, json_pointer, literal, one_row, quoted
from penchant.files.dumps import columns as dumps
from penchant.files.dumps.store_log import StoreLog, load_store_log
from penchant.files.formulas import defused
from penchant.files.reading.labels import SHOWING_NAME
from penchant.records.feedback import FeedbackRule
from penchant.records.names import column_name
from penchant.system.atomic import atomic_write

DELIMITED = "FORMAT csv, HEADER"
FORMATS = {
    ".csv": DELIMITED,
    ".tsv": f"{DELIMITED}, DELIMITER '\t'",
    ".jsonl": "FORMAT json",
    ".ndjson": "FORMAT json",
    ".json": "FORMAT json",
    ".parquet": "FORMAT parquet, ROW_GROUP_SIZE 16384",  # a group is held in memory, and rows may be wide
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}

# CSV has no types. The reader knows ours by this header, with all names quoted but one,
# and takes its ids as written, where it would tidy " a" or "17850.0" in another file.
DUMP_HEADER = re.compile(r'"user_id"[,\t]"item_id"[,\t]timestamp[,\t]"behavior"([,\t].*)?\r?$')
MOST_NAMED_COLUMNS = 32  # of context, and of features. Rarer names share one column
DELETIONS_PER_ROW = 1000
WIDE_CONTEXT = 500  # bytes
FEATURES = "to_json(map_from_entries(list_filter(map_entries(features), lambda it: it.value != '')))"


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
        rows, order = "SELECT user_id, item_id, timestamp, behavior FROM events", "log.item_id, log.behavior"
        unusual = (
            f"request_id IS NOT NULL OR value IS NOT NULL OR regexp_full_match(behavior, '{SHOWING_NAME}')"
        )
        if counts.impressions or log.rule != FeedbackRule() or has_row(db, "events", unusual):
            rows, order = _joined_rows(db, log), f'label IS NULL, position, {order}, "page tie"'
        if deletions:
            rows = _with_deletions(db, rows, sorted(deletions))
        cells = []
        for name, type_, *_ in db.execute(f"DESCRIBE {rows}").fetchall():
            cell = time if name == "timestamp" else quoted(name)
            if name != "page tie":
                cells.append(
                    f"{defused(cell) if 'csv' in options and type_ == 'VARCHAR' else cell} AS {quoted(name)}"
                )
        if has_row(db, "pages", f"strlen(context) > {WIDE_CONTEXT}"):
            db.execute("SET threads = 1")  # several threads each hold 100,000 rows of text in memory
        db.execute(f"""COPY (
            SELECT {", ".join(cells)} FROM ({rows}) AS log ORDER BY log.user_id, log.timestamp, {order}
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


def _joined_rows(db: Database, log: StoreLog) -> str:
    contexts, more_context = _named_columns(db, "context", "pages SEMI JOIN shown USING (page)")
    names, more_features = _named_columns(db, FEATURES, "shown WHERE features IS NOT NULL")
    # One call for all the names, because each call parses the context again.
    of_page = f"context ->> [{', '.join(map(json_pointer, contexts or ['']))}] AS cells"
    columns = {dumps.context_column(name): f"cells[{at}]" for at, name in enumerate(contexts, 1)}
    features = {}
    for name in names:
        column = name
        while dumps.is_taken(column) or column in columns:
            column = dumps.FEATURE + column
        features[name], columns[column] = column, f"nullif(features[{literal(name)}], '')"
    if more_context:
        of_page, columns[dumps.MORE_CONTEXT] = f"{of_page}, {more_context} AS more", "pages.more"
    if more_features:
        columns[dumps.MORE_FEATURES] = more_features
    named = "".join(f"{cell} AS {quoted(column)}, " for column, cell in columns.items())
    feedback = {name: it for name, it in asdict(log.rule).items() if it != getattr(FeedbackRule, name)}
    form = {"version": dumps.VERSION, "feedback": feedback, "features": features}
    form_text = literal(orjson.dumps({name: it for name, it in form.items() if it}).decode())
    db.execute("""CREATE TABLE clicks AS FROM events WHERE is_click AND showing IS NOT NULL
        QUALIFY row_number() OVER (PARTITION BY showing ORDER BY timestamp, behavior) = 1""")
    return f"""SELECT *, {form_text} AS {dumps.FORM} FROM (
        SELECT shown.user_id, shown.item_id, shown.timestamp, coalesce(behavior, '') AS behavior,
            (behavior IS NOT NULL)::TINYINT AS label, position, {named} score,
            nullif(to_json(goals)::VARCHAR, '{{}}') AS goals, explored, pages.request_id,
            {", ".join(dumps.PAGE_COLUMNS)}, value, clicks.request_id AS click_request_id,
            clicks.timestamp - shown_at AS {dumps.DELAY},
            if(shown.timestamp >= {log.young_from}, '{dumps.YOUNG}', '{dumps.IMPRESSION}') AS {dumps.KIND},
            tie AS "page tie"
        FROM shown JOIN (SELECT * EXCLUDE (context), {of_page} FROM pages) AS pages USING (page)
            LEFT JOIN clicks USING (showing)
        UNION ALL BY NAME
        SELECT user_id, item_id, timestamp, behavior, request_id, value,
            timestamp - shown_at AS {dumps.DELAY},
            if(showing IS NULL, '{dumps.EVENT}', '{dumps.FOLLOW_UP}') AS {dumps.KIND}
        FROM events ANTI JOIN clicks USING (event))"""


def _named_columns(db: Database, values: str, table: str) -> tuple[list[str], str]:
    """The commonest names in these JSON objects that can head a column, and SQL for any others."""
    counted = f"SELECT name FROM (SELECT unnest(json_keys({values})) AS name FROM {table}) GROUP BY 1"
    names = [name for (name,) in db.execute(f"{counted} ORDER BY count(*) DESC, 1").fetchall()]
    # A spreadsheet would run a heading that starts like a formula.
    fit = [name for name in names if name == column_name(name) and name[:1] not in "=+@"]
    chosen = sorted(fit[:MOST_NAMED_COLUMNS])
    rest = f"json_merge_patch({values}, {literal(orjson.dumps(dict.fromkeys(chosen)).decode())})"
    return chosen, f"nullif({rest}::VARCHAR, '{{}}')" if len(chosen) < len(names) else ""


def _with_deletions(db: Database, rows: str, deletions: Sequence[str]) -> str:
    keys = "user_id, timestamp, item_id"
    first = (
        f"SELECT DISTINCT {keys} FROM ({rows}) ORDER BY ALL LIMIT {len(deletions) // DELETIONS_PER_ROW + 1}"
    )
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
