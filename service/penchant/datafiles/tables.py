"""Load a file into a DuckDB table under our names, with every value checked."""

import io
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import duckdb

from penchant.datafiles.database import Database, has_row, one_row, rewrite
from penchant.datafiles.delimited import delimited_sources
from penchant.datafiles.files import File
from penchant.datafiles.layout import EVENTS, ITEMS, USERS, Kind, Layout
from penchant.datafiles.messages import explained
from penchant.datafiles.rows import IDS, rows_query
from penchant.datafiles.sources import Source, json_source, parquet_source
from penchant.datafiles.times import settle_times

START_LINES, START_CHARACTERS = 100, 2**18  # where the header must be
USUAL = Layout()


@dataclass(frozen=True)
class LoadedTable:
    name: str  # of a table in the database, safe to put in SQL
    extras: tuple[str, ...]  # the further columns: VARCHAR, NULL when blank
    rows: int
    skipped: Mapping[str, int]  # reason -> rows left out
    labelled: bool = False  # the events have a label column

    def summary(self) -> str:
        read = f"read {self.rows:,} row{'s' * (self.rows != 1)}"
        reasons = ", ".join(f"{rows:,} with {reason}" for reason, rows in self.skipped.items())
        return f"{read}; skipped {reasons}" if reasons else read


def read_events(db: Database, path: str | Path, layout: Layout = USUAL) -> LoadedTable:
    """user_id, item_id, timestamp (ms), behavior ('' if none), label (1 if none), then the extras."""
    return _read(db, Path(path), layout, EVENTS)


def read_items(db: Database, path: str | Path, layout: Layout = USUAL) -> LoadedTable:
    """item_id, then the extras. An id's last row wins. `available` is 'true', 'false' or NULL."""
    return _read(db, Path(path), layout, ITEMS)


def read_users(db: Database, path: str | Path, layout: Layout = USUAL) -> LoadedTable:
    """user_id, then the extras. An id's last row wins."""
    return _read(db, Path(path), layout, USERS)


def _read(db: Database, path: Path, layout: Layout, kind: Kind) -> LoadedTable:
    table = f"{kind.name}_{uuid.uuid4().hex}"
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
    encoding = layout.encoding_of(suffixes)
    with explained(path, encoding), tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
        file = File.at(path, encoding, Path(scratch))
        source, names = _load_first(db, table, _sources(db, file, suffixes, layout, kind), layout, kind)
        skipped = _remove_skipped(db, table)
        if not source.typed:
            _remove_points(db, table, [name for name in (*IDS, "category") if name in names])
        if kind is EVENTS:
            settle_times(db, table, layout.date_order)
        elif repeats := _keep_last(db, table, kind.required[0]):
            skipped["an id that a later row repeats"] = repeats
    ours = kind.required + (kind.optional if kind is EVENTS else ())
    extras = tuple(name for name in names if name not in ours)
    (rows,) = one_row(db, f"SELECT count(*) FROM {table}")
    return LoadedTable(table, extras, rows, skipped, labelled=kind is EVENTS and "label" in names)


def _sources(db: Database, file: File, suffixes: list[str], layout: Layout, kind: Kind) -> Iterator[Source]:
    """Ways to read the file, the fastest first."""
    if file.packing == "parquet":
        return iter([parquet_source(db, file)])
    with file.open() as text:
        lines = io.StringIO(text.read(START_CHARACTERS), newline="").readlines()[:START_LINES]
    if {".json", ".jsonl", ".ndjson"} & set(suffixes) or re.match(r'\s*(\[\s*)?\{\s*"', "".join(lines)):
        return iter([json_source(db, file, layout, kind)])
    return delimited_sources(file, lines, layout, kind)


def _load_first(
    db: Database, table: str, sources: Iterator[Source], layout: Layout, kind: Kind
) -> tuple[Source, list[str]]:
    """Load the first source that parses, and name its columns."""
    for source in sources:
        positions = layout.positions([column.name for column in source.columns], kind)
        columns = {name: source.columns[at] for name, at in positions.items()}
        try:
            db.execute(f"CREATE TABLE {table} AS {rows_query(source, columns, kind)}")
            return source, list(columns)
        except duckdb.InvalidInputException as error:
            failure = error
            if "CSV" not in str(error):
                break
    raise failure


def _remove_skipped(db: Database, table: str) -> dict[str, int]:
    """Count the rows that were left out, by reason. An empty row has the empty reason, and is no row."""
    skipped = f'FROM {table} WHERE "skipped for" IS NOT NULL'
    counts = db.execute(f'SELECT "skipped for", count(*) {skipped} GROUP BY 1 ORDER BY 2 DESC, 1').fetchall()
    db.execute(f'DELETE {skipped}; ALTER TABLE {table} DROP COLUMN "skipped for"')
    return {reason: rows for reason, rows in counts if reason}


def _remove_points(db: Database, table: str, names: list[str]) -> None:
    """Turn 17850.0 into 17850, in a column that holds only whole numbers: 1.0 beside 1.1 is a name."""
    floats = [
        name
        for name in names
        if has_row(db, table, f"contains({name}, '.0')")
        and not has_row(db, table, f"NOT regexp_full_match({name}, '-?\\d+(\\.0+)?')")
    ]
    if floats:
        rewrite(db, table, ", ".join(f"split_part({name}, '.', 1) AS {name}" for name in floats))


def _keep_last(db: Database, table: str, key: str) -> int:
    last = f"SELECT max(rowid) FROM {table} GROUP BY {key}"
    return one_row(db, f"DELETE FROM {table} WHERE rowid NOT IN ({last})")[0]
