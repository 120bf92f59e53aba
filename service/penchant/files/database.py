"""The DuckDB connection that holds a log, and the spelling of values in its SQL."""

import glob
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

Database = duckdb.DuckDBPyConnection


@contextmanager
def connect(memory_limit: str = "512MB") -> Iterator[Database]:
    """An empty database that spills to a temporary folder once it holds `memory_limit`."""
    with (
        tempfile.TemporaryDirectory(prefix="penchant-") as spill,
        duckdb.connect(
            config={
                "memory_limit": memory_limit,
                "temp_directory": spill,
                "autoinstall_known_extensions": False,
            }
        ) as db,
    ):
        db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")
        # Each thread needs buffers of its own, so a large machine would exhaust a small limit.
        db.execute("SET threads = least(current_setting('threads'), 4)")
        # This optimiser turns IN into a join, which loses the order of the rows.
        db.execute("SET disabled_optimizers = 'in_clause'")
        try:
            yield db
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # how DuckDB reports Ctrl-C
                raise KeyboardInterrupt from None
            raise


def quoted(column: str) -> str:
    """An SQL identifier."""
    return '"' + column.replace('"', '""') + '"'


def literal(text: str) -> str:
    """An SQL string."""
    return "'" + text.replace("'", "''") + "'"


def json_pointer(key: str) -> str:
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))


def spooled(path: Path, lines: Iterable[bytes], columns: str) -> str:
    """SQL for these JSON Lines, which go through `path`: DuckDB parses far faster than it binds values."""
    with path.open("wb") as spool:
        spool.writelines(lines)
    name = literal(glob.escape(str(path)))
    return f"read_json({name}, format = 'newline_delimited', hive_partitioning = false, columns = {columns})"


def among(value: str, choices: Iterable[str]) -> str:
    listed = ", ".join(map(literal, choices))
    return f"{value} IN ({listed})" if listed else "false"


def one_row(db: Database, query: str) -> tuple[Any, ...]:
    return db.execute(query).fetchall()[0]


def stream(db: Database, query: str) -> Iterator[tuple[Any, ...]]:
    """A query's rows, a few at a time, while the database runs other queries."""
    rows = db.cursor().execute(query)
    return itertools.chain.from_iterable(iter(lambda: rows.fetchmany(10_000), []))


def has_row(db: Database, table: str, condition: str) -> bool:
    return bool(db.execute(f"SELECT 1 FROM {table} WHERE {condition} LIMIT 1").fetchall())


def rewrite(db: Database, table: str, replacements: str) -> None:
    """Replace whole columns. Unlike UPDATE, this keeps no undo log in memory."""
    db.execute(f"CREATE OR REPLACE TABLE {table} AS SELECT * REPLACE ({replacements}) FROM {table}")
