"""Load a file into a DuckDB table under our names, with every value checked."""

import lzma
import re
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb

from penchant.errors import UserError
from penchant.history import MAX_ID_BYTES
from penchant.logs.database import Database, among, literal, one_row, quoted, refusal, rewrite
from penchant.logs.files import File
from penchant.logs.layout import EVENTS, ITEMS, USERS, Kind, Layout
from penchant.logs.sources import Column, Source, readings, trimmed
from penchant.logs.times import plain_time, settle_times

IDS = ("user_id", "item_id")
NEEDED = {"user_id": "no user", "item_id": "no item", "timestamp": "no time", "label": "no label"}
YES = ("1", "1.0", "true", "t", "yes", "y")
NO = ("0", "0.0", "false", "f", "no", "n")
NOT_TEXT = "this is not {} text. Name its encoding, such as --encoding cp1252 or --encoding utf-16."
USUAL = Layout()


@dataclass(frozen=True)
class Table:
    name: str  # of a table in the database, safe to put in SQL
    extras: tuple[str, ...]  # the further columns: VARCHAR, NULL when blank
    rows: int
    skipped: Mapping[str, int]  # reason -> rows left out
    labelled: bool = False  # the events have a label column

    def summary(self) -> str:
        read = f"read {self.rows:,} row{'s' * (self.rows != 1)}"
        reasons = ", ".join(f"{rows:,} with {reason}" for reason, rows in self.skipped.items())
        return f"{read}; skipped {reasons}" if reasons else read


def read_events(db: Database, path: str | Path, layout: Layout = USUAL) -> Table:
    """user_id, item_id, timestamp (ms), behavior ('' if none), label (1 if none), then the extras."""
    return _read(db, Path(path), layout, EVENTS)


def read_items(db: Database, path: str | Path, layout: Layout = USUAL) -> Table:
    """item_id, then the extras. An id's last row wins. `available` is 'true', 'false' or NULL."""
    return _read(db, Path(path), layout, ITEMS)


def read_users(db: Database, path: str | Path, layout: Layout = USUAL) -> Table:
    """user_id, then the extras. An id's last row wins."""
    return _read(db, Path(path), layout, USERS)


def _read(db: Database, path: Path, layout: Layout, kind: Kind) -> Table:
    table = f"{kind.name}_{uuid.uuid4().hex}"
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
    encoding = layout.encoding_of(suffixes)
    with _explained(path, encoding), tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
        file = File.at(path, encoding, Path(scratch))
        source, names = _load_first(db, table, readings(db, file, suffixes, layout, kind), layout, kind)
        skipped = _remove_skipped(db, table)
        if not source.typed:
            _remove_points(db, table, [name for name in (*IDS, "category") if name in names])
        if kind is EVENTS:
            settle_times(db, table, layout.date_order)
            db.execute(f'ALTER TABLE {table} DROP COLUMN "time text"')
        elif repeats := _keep_last(db, table, kind.required[0]):
            skipped["an id that a later row repeats"] = repeats
    ours = kind.required + (kind.optional if kind is EVENTS else ())
    extras = tuple(name for name in names if name not in ours)
    (rows,) = one_row(db, f"SELECT count(*) FROM {table}")
    return Table(table, extras, rows, skipped, labelled=kind is EVENTS and "label" in names)


def _load_first(
    db: Database, table: str, sources: Iterator[Source], layout: Layout, kind: Kind
) -> tuple[Source, list[str]]:
    """Load the first reading of the file that parses, and name its columns."""
    for source in sources:
        positions = layout.positions([column.name for column in source.columns], kind)
        columns = {name: source.columns[at] for name, at in positions.items()}
        try:
            db.execute(f"CREATE TABLE {table} AS {_query(source, columns, kind)}")
            return source, list(columns)
        except duckdb.InvalidInputException as error:
            failure = error
            if "CSV" not in str(error):
                break
    raise failure


def _query(source: Source, columns: Mapping[str, Column], kind: Kind) -> str:
    """The file's rows, but for empty ones. Helper columns hold a space, which no normalised name does."""
    cells = [f"{column.text} AS {quoted(name)}" for name, column in columns.items()]
    needed = [name for name in NEEDED if name in columns and name in kind.required + kind.optional]
    # R and pandas write these for a missing value. In a further column they may be a country or a colour.
    blank = "{0} IS NULL" if source.typed else "{0} IS NULL OR {0} = 'NA' OR {0} = 'nan' OR {0} = 'None'"
    reasons = " ".join(f"WHEN {blank.format(name)} THEN '{NEEDED[name]}'" for name in needed)
    if not source.typed:
        header = " AND ".join(f"{name} = {literal(columns[name].name)}" for name in kind.required)
        reasons += f" WHEN {header} THEN 'a repeated header'"

    values = {name: _id(name) for name in kind.required if name in IDS}
    cells += [f'{columns[name].rounded} AS "{name} rounded"' for name in values]
    if kind is EVENTS:
        time = columns["timestamp"]
        cells.append(f'{time.milliseconds or "NULL"} AS "typed time"')
        values["timestamp"] = '"typed time"' if time.milliseconds else plain_time("timestamp")
        values["behavior"] = f"coalesce({_bounded('behavior')}, '')" if "behavior" in columns else "''"
        values["label"] = f"({_truth('label') if 'label' in columns else 1})::TINYINT"
    elif kind is ITEMS and "available" in columns:
        values["available"] = f"({_truth('available')})::VARCHAR"
    tidy: Callable[[str], str] = (lambda cell: f"nullif({trimmed(cell)}, '')") if source.typed else str
    values |= {name: tidy(quoted(name)) for name in columns if name not in values}

    # A row that is left out, such as a total, is not checked.
    kept = {name: f'CASE WHEN "skipped for" IS NULL THEN {value} END' for name, value in values.items()}
    order = [*values] if kind is EVENTS else [*columns]
    selected = ", ".join(f"{kept[name]} AS {quoted(name)}" for name in order)
    query = f"""WITH cells AS (SELECT {", ".join(cells)} FROM {source.rows}),
        judged AS (SELECT *, CASE {reasons} END AS "skipped for" FROM cells)
        SELECT {selected}, CASE WHEN coalesce({", ".join(map(quoted, columns))}) IS NULL THEN ''
            ELSE "skipped for" END AS "skipped for" """
    if kind is not EVENTS:
        return f"{query} FROM judged"
    return f"""SELECT * REPLACE (CASE WHEN timestamp IS NULL THEN "time text" END AS "time text")
        FROM ({query}, timestamp AS "time text" FROM judged)"""


def _id(name: str) -> str:
    lost = " was saved as a floating-point number, and has lost digits. Export the column as text."
    return f'CASE WHEN "{name} rounded" THEN {refusal(f"the {name}", name, lost)} ELSE {_bounded(name)} END'


def _bounded(name: str) -> str:
    too_long = f" is over {MAX_ID_BYTES} bytes. Shorten or hash such values, or check --column."
    return f"""CASE WHEN strlen({name}) > {MAX_ID_BYTES} THEN {refusal(f"the {name}", name, too_long)}
        WHEN contains({name}, chr(0)) THEN {refusal(f"the {name}", name, " holds a NUL. Remove it.")}
        ELSE {name} END"""


def _truth(name: str) -> str:
    neither = refusal(f"the {name} value", name, " is neither 1 nor 0. Write 1 or 0, or true or false.")
    return f"""CASE WHEN {among(f"lower({name})", YES)} THEN true WHEN {among(f"lower({name})", NO)} THEN false
        WHEN {name} IS NOT NULL THEN {neither} END"""


def _remove_skipped(db: Database, table: str) -> dict[str, int]:
    """Count the rows that were left out, by reason. An empty row has the empty reason, and is no row."""
    skipped = f'FROM {table} WHERE "skipped for" IS NOT NULL'
    counts = db.execute(f'SELECT "skipped for", count(*) {skipped} GROUP BY 1 ORDER BY 2 DESC, 1').fetchall()
    db.execute(f'DELETE {skipped}; ALTER TABLE {table} DROP COLUMN "skipped for"')
    return {reason: rows for reason, rows in counts if reason}


def _remove_points(db: Database, table: str, names: list[str]) -> None:
    """Turn 17850.0 into 17850, in a column that holds only whole numbers: 1.0 beside 1.1 is a name."""

    def has(condition: str) -> bool:
        return one_row(db, f"SELECT EXISTS (FROM {table} WHERE {condition})")[0]

    floats = [
        name
        for name in names
        if has(f"contains({name}, '.0')") and not has(f"NOT regexp_full_match({name}, '-?\\d+(\\.0+)?')")
    ]
    if floats:
        rewrite(db, table, ", ".join(f"split_part({name}, '.', 1) AS {name}" for name in floats))


def _keep_last(db: Database, table: str, key: str) -> int:
    last = f"SELECT max(rowid) FROM {table} GROUP BY {key}"
    return one_row(db, f"DELETE FROM {table} WHERE rowid NOT IN ({last})")[0]


@contextmanager
def _explained(path: Path, encoding: str) -> Iterator[None]:
    """Name the file in every error, and put DuckDB's in the user's terms."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except UnicodeError:
        raise UserError(f"{path}: {NOT_TEXT.format(encoding)}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"{path} cannot be read: {cause}. Check the path, and that the file is whole."
        ) from None
    except duckdb.Error as error:
        if isinstance(error, duckdb.InterruptException):
            raise
        raise UserError(f"{path}: {_cause(str(error), encoding)}") from None


def _cause(message: str, encoding: str) -> str:
    if re.search(r"(?i)invalid (unicode|utf-?8)|utf-16", message):
        return NOT_TEXT.format(encoding)
    return re.sub(r"^[\w ]*Error: ", "", message).split("\nPossible")[0].split("\n\n")[0]
