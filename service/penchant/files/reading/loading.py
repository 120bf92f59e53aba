"""Load one or more files into one table, under our names and with each cell checked."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb

from penchant.files.database import Database, literal, quoted
from penchant.files.reading.delimited import delimited_sources
from penchant.files.reading.files import File, is_parquet
from penchant.files.reading.layout import EVENTS, Kind, Layout, letters
from penchant.files.reading.messages import explained, located
from penchant.files.reading.metarank import is_metarank, metarank_source
from penchant.files.reading.nested import follow_paths, row_per_item
from penchant.files.reading.pages import page_rows
from penchant.files.reading.paths import named, partition_names
from penchant.files.reading.rows import NESTED, rows_query
from penchant.files.reading.sources import PARQUET_PATH, Source, json_source, parquet_source, partition_column


@dataclass(frozen=True)
class Part:
    """What one file, or one run of like Parquet files, has put in the table."""

    names: Sequence[str]
    header: Sequence[str]
    followed: Sequence[str]  # the names that a path filled
    typed: bool
    has_attributes: bool
    notes: Sequence[str]


def load_files(db: Database, table: str, files: Sequence[Path], layout: Layout, kind: Kind) -> list[Part]:
    parts: list[Part] = []
    for run in _runs(db, files):
        with explained(named(run)), tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
            file = File.at(run[0], layout, Path(scratch))
            with located(file):
                sources = (_with_partitions(source, run) for source in _sources(db, file, run, layout, kind))
                part = _load_first(db, f"{table}_part" if parts else table, sources, layout, kind)
            if parts:
                _append(db, table, f"{table}_part", part.names)
        parts.append(replace(part, notes=[*file.notes, *part.notes]))
    return parts


def _runs(db: Database, files: Sequence[Path]) -> Iterator[list[Path]]:
    """Parquet files of one schema are read in one query, which takes longer to plan than a part to read."""

    def shape(path: Path) -> object:
        with explained(str(path)):
            if len(files) == 1 or not is_parquet(path):
                return path
            schema = f"SELECT * EXCLUDE (file_name) FROM parquet_schema({File.pattern(path)})"
            return partition_names(path), db.execute(schema).fetchall()

    return (list(run) for _, run in itertools.groupby(files, shape))


def _sources(db: Database, file: File, run: list[Path], layout: Layout, kind: Kind) -> Iterable[Source]:
    """Ways to read the file, the fastest first."""
    if file.packing == "parquet":
        return [parquet_source(db, [file.path, *run[1:]])]
    if file.is_delimited():
        return delimited_sources(file, layout, kind)
    if layout.format == "metarank" and is_metarank(file):
        return [metarank_source(db, file, kind)]
    return [json_source(db, file, layout, kind)]


def _with_partitions(source: Source, run: list[Path]) -> Source:
    path = quoted(PARQUET_PATH) if run[1:] else literal(str(run[0].absolute()))
    own = {letters(column.name) for column in source.columns}
    names = [name for name in dict.fromkeys(partition_names(run[0])) if letters(name) not in own]
    return replace(source, columns=[*source.columns, *(partition_column(name, path) for name in names)])


def _load_first(db: Database, table: str, sources: Iterable[Source], layout: Layout, kind: Kind) -> Part:
    """Load the first source that parses."""
    for source in sources:
        try:
            return _load(db, table, follow_paths(source, layout), layout, kind)
        except duckdb.InvalidInputException as error:
            failure = error
            if "CSV" not in str(error):
                break
    raise failure


def _load(db: Database, table: str, source: Source, layout: Layout, kind: Kind) -> Part:
    header = [column.name for column in source.columns]
    columns = {name: source.columns[at] for name, at in layout.positions(header, kind).items()}
    followed = [name for name, column in columns.items() if column.root]
    is_mind = layout.format == "mind" and not source.typed and source.is_header == "false"
    if kind is EVENTS and (is_mind or "clicked" in layout.columns):
        source, columns = page_rows(source, columns, layout)
    try:
        db.execute(f"CREATE TABLE {table} AS {rows_query(source, columns, kind)}")
    except duckdb.InvalidInputException as error:
        if NESTED not in str(error) or "item_id" not in kind.required:
            raise
        source, columns = row_per_item(source, columns, layout)  # slower, so only for lists
        db.execute(f"CREATE TABLE {table} AS {rows_query(source, columns, kind)}")
    return Part(list(columns), header, followed, source.typed, source.has_attributes, source.notes)


def _append(db: Database, table: str, part: str, names: Sequence[str]) -> None:
    present = db.table(table).columns
    for name in names:
        if name not in present:
            db.execute(f"ALTER TABLE {table} ADD COLUMN {quoted(name)} VARCHAR")
    db.execute(f"INSERT INTO {table} BY NAME FROM {part}; DROP TABLE {part}")
