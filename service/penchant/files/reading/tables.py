"""Read events, items or users into a DuckDB table, and account for every row and column."""

import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from penchant.errors import UserError
from penchant.files.database import Database, has_row, one_row, quoted, rewrite
from penchant.files.dumps.columns import KIND
from penchant.files.reading.labels import (
    check_clicked,
    check_facts,
    refuse_disguised_impressions,
    settle_labels,
)
from penchant.files.reading.layout import EVENTS, FACTS, ITEMS, USERS, Kind, Layout
from penchant.files.reading.lines import explained_with_line
from penchant.files.reading.loading import Part, load_files
from penchant.files.reading.nested import LISTS_NOTE
from penchant.files.reading.numbers import gaps, settle_numbers
from penchant.files.reading.paths import Paths, find_files
from penchant.files.reading.rows import IDS
from penchant.files.reading.ties import break_ties, count_ties
from penchant.files.reading.times import settle_times
from penchant.records.names import column_name, is_code

USUAL = Layout()


@dataclass(frozen=True)
class LoadedTable:
    name: str  # of a table in the database, safe to put in SQL
    extras: tuple[str, ...]  # the further columns: VARCHAR, NULL when blank
    rows: int
    skipped: Mapping[str, int]  # reason -> rows left out
    facts: tuple[str, ...] = ()  # which of position, value and request_id the user's own rows give
    has_attributes: bool = False  # its files also list the items and the users
    ignored: tuple[str, ...] = ()  # the columns that --ignore-column left out
    merged: int = 0  # rows that went into another row of the same item or user
    tied: int = 0  # clicks that share their user and time with another
    repeats: int = 0  # clicks that an earlier row already gives
    latest: str | None = None  # the cell of the latest time, if that is in the future
    notes: tuple[str, ...] = ()

    def summary(self) -> str:
        clauses = [f"read {self.rows:,} row{'s' * (self.rows != 1)}"]
        if self.skipped:
            clauses.append("skipped " + ", ".join(f"{n:,} with {why}" for why, n in self.skipped.items()))
        if self.merged:
            clauses.append(f"merged {self.merged:,} more into another row of the same id")
        if self.repeats:
            clauses.append(
                f"{self.repeats:,} of those read {'are repeats' if self.repeats > 1 else 'is a repeat'}"
            )
        if self.tied:
            clauses.append(
                f"{self.tied:,} events are tied in time with another of their user. "
                "If a column gives their order, pass --column order=NAME"
            )
        return "; ".join([*clauses, *self.notes])


def read_events(
    db: Database, paths: Paths, layout: Layout = USUAL, features: Collection[str] = ()
) -> LoadedTable:
    """user_id, item_id, timestamp (ms), behavior ('' if none), label (NULL if none), then the extras.

    features: the extras that will be used. Their numbers are made plain, and none is taken for a label.
    """
    with explained_with_line(paths, layout, EVENTS):
        table, parts = _read(db, paths, layout, EVENTS)
        if not all("label" in part.names for part in parts):
            unused = [name for name in table.extras if name not in features]
            refuse_disguised_impressions(db, table.name, unused, layout, LISTS_NOTE in table.notes)
        if "clicked" in layout.columns:
            check_clicked(db, table.name, layout.columns["clicked"])
        latest = settle_times(
            db, table.name, layout.date_order or layout.preset.date_order, all(part.typed for part in parts)
        )
        notes = list(table.notes)
        if "order" in layout.columns:
            notes.append(f"the order column moved {break_ties(db, table.name):,} tied times apart")
            table = replace(table, extras=tuple(name for name in table.extras if name != "order"))
        own = {name for part in parts if KIND not in part.names for name in part.names}
        amounts = {*features, *own & {"value"}}
        numeric = settle_numbers(db, table.name, _measures(table, amounts), layout.decimal_mark)
        notes += [note for name in numeric if name in features for note in gaps(db, table.name, name)]
        facts = [name for name in FACTS if name in own]
        if "value" in facts and "value" not in (*numeric, *layout.columns):  # it is some other value
            facts.remove("value")
        check_facts(db, table.name, [name for name in facts if name not in features])
        tied, repeats = count_ties(db, table.name, table.rows)
    return replace(table, facts=tuple(facts), tied=tied, repeats=repeats, latest=latest, notes=tuple(notes))


def read_items(
    db: Database, paths: Paths, layout: Layout = USUAL, features: Collection[str] | None = None
) -> LoadedTable:
    """item_id, then the extras. `available` is 'true', 'false' or NULL.

    features: the extras whose numbers are made plain. Default: all.
    """
    return _read_attributes(db, paths, layout.of(ITEMS), ITEMS, features)


def read_users(
    db: Database, paths: Paths, layout: Layout = USUAL, features: Collection[str] | None = None
) -> LoadedTable:
    """user_id, then the extras."""
    return _read_attributes(db, paths, layout.of(USERS), USERS, features)


def _read_attributes(
    db: Database, paths: Paths, layout: Layout, kind: Kind, features: Collection[str] | None
) -> LoadedTable:
    with explained_with_line(paths, layout, kind):
        table, _ = _read(db, paths, layout, kind)
        numeric = settle_numbers(db, table.name, _measures(table, features), layout.decimal_mark)
        merged = _merge(db, table, kind.required[0])
        notes = (*table.notes, *(note for name in numeric for note in gaps(db, table.name, name)))
    return replace(table, rows=table.rows - merged, merged=merged, notes=notes)


def _read(db: Database, paths: Paths, layout: Layout, kind: Kind) -> tuple[LoadedTable, list[Part]]:
    name, files = f"{kind.name}_{uuid.uuid4().hex}", find_files(paths)
    parts = load_files(db, name, files, layout, kind)
    names = dict.fromkeys(column for part in parts for column in part.names)
    for flagged in layout.flagged(kind):
        if flagged not in (*names, "clicked"):
            raise UserError(layout.missing(flagged, parts[0].header, kind))
    if kind is EVENTS:
        settle_labels(db, name, layout)
    skipped = _remove_skipped(db, name)
    headings = [heading for part in parts for heading in part.header]
    ours = kind.required + (kind.optional if kind is EVENTS else ())
    table = LoadedTable(
        name,
        extras=tuple(column for column in names if column not in ours),
        rows=one_row(db, f"SELECT count(*) FROM {name}")[0],
        skipped=skipped,
        has_attributes=all(part.has_attributes for part in parts) and all(map(Path.is_file, files)),
        ignored=tuple(dict.fromkeys(map(column_name, filter(layout.ignores, headings)))),
        notes=(
            *([f"they come from {len(files):,} files"] if files[1:] else []),
            *dict.fromkeys(note for part in parts for note in part.notes),
        ),
    )
    if skipped and not table.rows:
        raise UserError(f"nothing could be loaded: {table.summary()}. Check the file and --column.")
    for column in {column for part in parts for column in part.followed}:
        if table.rows and not has_row(db, name, f"{quoted(column)}::VARCHAR != ''"):
            raise UserError(f"no row has a value at {layout.columns.get(column, column)!r}. Check the path.")
    if not all(part.typed for part in parts):
        _remove_points(db, name, [column for column in (*IDS, "category") if column in names])
    return table, parts


def _measures(table: LoadedTable, features: Collection[str] | None) -> list[str]:
    """The extras that may hold amounts."""
    used = [name for name in table.extras if features is None or name in features]
    return [name for name in used if name not in ITEMS.optional and not is_code(name)]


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


def _merge(db: Database, table: LoadedTable, key: str) -> int:
    """Give each id one row, with the last value of each column that is not blank. Counts the rows saved."""
    repeated = f"SELECT {key} FROM {table.name} GROUP BY {key} HAVING count(*) > 1"
    if not db.execute(f"{repeated} LIMIT 1").fetchall():
        return 0
    values = "".join(f", arg_max({quoted(name)}, rowid)" for name in table.extras)
    db.execute(f"""CREATE OR REPLACE TABLE {table.name} AS SELECT * EXCLUDE ("last row") FROM (
        SELECT *, rowid AS "last row" FROM {table.name} ANTI JOIN ({repeated}) USING ({key})
        UNION ALL
        SELECT {key} {values}, max(rowid) FROM {table.name} SEMI JOIN ({repeated}) USING ({key})
        GROUP BY {key}) ORDER BY "last row\"""")
    return table.rows - one_row(db, f"SELECT count(*) FROM {table.name}")[0]
