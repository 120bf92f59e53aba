"""Read a user's log, or a dump, as impressions and events. Every command that reads one starts here.

`read_log` leaves two views. Each also has the file's further columns, so ours have a space in their names.

    shown    "showing id", user_id, item_id, timestamp, "page place", "is young" (it may yet get its click)
    events   "showing id" (or NULL), user_id, item_id, timestamp, behavior
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from penchant.files.database import Database, has_row
from penchant.files.dumps import columns as dumps
from penchant.files.reading.layout import Layout
from penchant.files.reading.paths import Paths
from penchant.files.reading.tables import LoadedTable, read_events
from penchant.records.names import column_name


@dataclass(frozen=True)
class Log:
    table: LoadedTable  # the rows as they were read
    has_impressions: bool
    extras: tuple[str, ...]  # the further columns, less those that a dump has for itself
    deletions: Sequence[str]

    @property
    def is_dump(self) -> bool:
        return dumps.KIND in self.table.extras


def declared_columns(features: Iterable[str]) -> set[str]:
    """Every column that flags of the form `name` or `name:kind` may mean."""
    return {column_name(name) for text in features for name in (text, text.rpartition(":")[0])}


def read_log(db: Database, paths: Paths, layout: Layout, features: Iterable[str] = ()) -> Log:
    """features: the further columns that will be used, each `name` or `name:kind`."""
    table = read_events(db, paths, layout, declared_columns(features))

    def given(name: str) -> str:
        return name if name in table.extras else "NULL::VARCHAR"

    kind = given(dumps.KIND)
    # Outside a dump, a log with no label of 0 holds plain events.
    has_misses = has_row(db, table.name, f"label = 0 AND {kind} IS NULL")
    shown = f"(label IS NOT NULL AND ({has_misses} OR {kind} IS NOT NULL))"
    delay = f"if({kind} IS NULL, 0, coalesce(try_cast({given(dumps.DELAY)} AS UINTEGER), 0))"
    db.execute(f"""
        CREATE VIEW shown AS SELECT rowid AS "showing id", * EXCLUDE (behavior, label),
            try_cast({given("position")} AS INTEGER) AS "page place",
            {kind} IS NOT DISTINCT FROM '{dumps.YOUNG}' AS "is young"
        FROM {table.name} WHERE {shown};
        CREATE VIEW events AS SELECT if({shown}, rowid, NULL) AS "showing id", * EXCLUDE (label)
            REPLACE (timestamp + if(label = 1, {delay}, 0) AS timestamp)
        FROM {table.name} WHERE label IS DISTINCT FROM 0 AND {kind} IS DISTINCT FROM '{dumps.FOLLOW_UP}'
        UNION ALL SELECT "showing id", later.* EXCLUDE (label, "shown at")
        FROM (SELECT *, timestamp - {delay} AS "shown at" FROM {table.name}
            WHERE {kind} = '{dumps.FOLLOW_UP}') AS later
        LEFT JOIN shown ON (shown.user_id, shown.item_id) = (later.user_id, later.item_id)
            AND shown.timestamp = "shown at\"""")
    deletions = f"SELECT DISTINCT unnest(regexp_extract_all({given(dumps.DELETIONS)}, '{dumps.DELETION}'))"
    has_impressions = has_row(db, "shown", "true")
    own = dumps.OWN_COLUMNS if dumps.KIND in table.extras else (dumps.DELETIONS,)
    return Log(
        table,
        has_impressions,
        tuple(name for name in table.extras if name not in own),
        [text for (text,) in db.execute(f"{deletions} FROM {table.name}").fetchall()],
    )
