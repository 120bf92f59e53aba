"""Load the user's files into a store."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, cast

from duckdb import IOException

from penchant.bundles.features import spelling
from penchant.cli.progress import counted, place_of, progress_bar, stderr
from penchant.errors import StoreUnavailable, UserError
from penchant.files import Layout, LoadedTable, connect, named, quoted, read_events, read_items
from penchant.files.database import Database, has_row, one_row
from penchant.files.dumps import columns as dumps
from penchant.files.dumps.catalogue import is_catalogue_dump, read_catalogue
from penchant.records.history import Event, Impression, Item
from penchant.records.names import column_name
from penchant.stores import Store, check_timestamp
from penchant.stores.counting import counted_load, recount
from penchant.stores.deletions import DELETION, Deletions

ROWS_PER_BATCH = 10_000  # few enough that a server's writes find gaps between the batches
ITEMS_PER_BATCH = 200

Batch = tuple[list[Event], list[Impression], int]  # and the number of rows that they came from


@dataclass(frozen=True)
class Log:
    """A checked table of events and impressions."""

    table: LoadedTable
    shown: str | None  # SQL that is true for the impressions to store, if there are any
    context: Sequence[str]  # the columns to keep with them
    deletions: Sequence[str]

    @property
    def is_dump(self) -> bool:
        return dumps.KIND in self.table.extras

    def unused_columns(self) -> list[str]:
        own = dumps.OWN_COLUMNS if self.is_dump else ("position",) if self.shown else ()
        return [name for name in self.table.extras if name not in (*own, *self.context, dumps.DELETIONS)]


async def ingest_files(
    store: Store, events: list[Path], items: list[Path], layout: Layout, context: Sequence[str] | None
) -> None:
    """All files are read and checked whole before anything is written. A context of None: no impressions."""
    async with store:
        await store.ping()
        with connect() as db:
            with stderr.status("reading"):
                log = _read_log(db, events, layout, context) if events else None
                dump = next(filter(is_catalogue_dump, items), None)
                if dump and items[1:]:
                    raise UserError(f"{dump} is a dump of a catalogue. Ingest it without other --items")
                dumped = sum(1 for _ in read_catalogue(dump)) if dump else 0
                item_table = read_items(db, items, layout) if items and not dump else None
            if log:
                _report(events, log.table, log.unused_columns())
            if item_table:
                _report(items, item_table)
                if not item_table.rows and not log:  # a backup's catalogue may well be empty
                    raise UserError(f"{named(items)}: nothing could be loaded, for it lists no items")
            try:
                if dump:
                    await _load_items(store, read_catalogue(dump), dumped)
                if item_table:
                    await _load_items(store, _table_items(db, item_table), item_table.rows)
                if log:
                    await _load_log(store, db, log)
            except (StoreUnavailable, IOException) as error:  # the latter: no room to sort on disk
                again = "Part of the data may be stored: run the same command again to finish"
                raise StoreUnavailable(f"{error}. {again}") from None


def _report(paths: list[Path], table: LoadedTable, unused: Sequence[str] = ()) -> None:
    ignored = ", ".join([*unused, *table.ignored])
    stderr.print(f"{named(paths)}: {table.summary()}" + (f"; ignored columns: {ignored}" if ignored else ""))


def _read_log(db: Database, paths: list[Path], layout: Layout, context: Sequence[str] | None) -> Log:
    # `train` takes a kind after the name, and one set of flags should serve both commands.
    spellings = [(column_name(text), column_name(text.rpartition(":")[0])) for text in context or ()]
    table = read_events(db, paths, layout, set(itertools.chain(*spellings)))
    kept = [name if name in table.extras else bare or name for name, bare in spellings]
    if missing := [name for name in kept if name not in table.extras]:
        found = ", ".join(table.extras) or "none"
        raise UserError(f"--context {missing[0]}: there is no such column. The further columns are: {found}")
    if dumps.KIND in table.extras:
        kept += [name for name in table.extras if name not in dumps.OWN_COLUMNS]
    shown = dumps.was_shown(db, table.name, table.extras)
    has_impressions = context is not None and has_row(db, table.name, shown)
    if not has_impressions and not has_row(db, table.name, "label IS DISTINCT FROM 0"):
        cause = "every label is 0, and a history holds only clicks" if table.rows else "there are no rows"
        raise UserError(f"{named(paths)}: nothing could be loaded, for {cause}")
    try:
        newest = f"max(coalesce({dumps.event_time(table.extras)}, timestamp))"
        check_timestamp(one_row(db, f"SELECT {newest} FROM {table.name}")[0])
    except UserError:
        raise UserError(
            f"{named(paths)}: the timestamp {table.latest!r} is more than a day in the future: "
            "check its unit and the clock that made it. Nothing was stored"
        ) from None
    deletions = []
    if dumps.DELETIONS in table.extras:
        found = (
            f"SELECT DISTINCT unnest(regexp_extract_all({dumps.DELETIONS}, '{DELETION}')) FROM {table.name}"
        )
        deletions = [text for (text,) in db.execute(found).fetchall()]
    if has_impressions:
        return Log(table, shown, list(dict.fromkeys(kept)), deletions)
    return Log(table, None, (), deletions)


async def _load_log(store: Store, db: Database, log: Log) -> None:
    deletions = Deletions(store)
    if await deletions.restore(log.deletions) and await deletions.enforce():  # an older log came first
        await recount(store)
    stored = f"{log.shown or 'false'} OR label IS DISTINCT FROM 0"
    [rows] = one_row(db, f"SELECT count(*) FROM {log.table.name} WHERE {stored}")
    if rows < log.table.rows:
        stderr.print(
            f"left out {counted(log.table.rows - rows, 'row')} with label 0: a history holds only clicks"
        )
    events_stored = shown_stored = pages_stored = deleted = 0
    async with counted_load(store) as load:
        with progress_bar() as progress:
            task = progress.add_task("rows", total=rows)
            for events, pages, size in (_with_impressions if log.shown else _events_alone)(db, log):
                await deletions.follow()
                kept_events, kept_pages = deletions.surviving(events), deletions.surviving(pages)
                deleted += len(events) + len(pages) - len(kept_events) - len(kept_pages)
                kept_pages = store.options.unexpired(kept_pages)
                await load.add(await store.add(kept_events, kept_pages))
                events_stored += len(set(kept_events))
                pages_stored += len(kept_pages)
                shown_stored += sum(len(page.items) for page in kept_pages)
                progress.advance(task, size)
    await store.mark_loaded()
    if deleted:
        stderr.print(f"left out {deleted:,} of the events and pages, whose users were deleted afterwards")
    print(f"ingested {counted(events_stored, 'event')} into {place_of(store)}")
    if log.shown:
        print(f"ingested {counted(shown_stored, 'impression')}, on {counted(pages_stored, 'page')}")


def _events_alone(db: Database, log: Log) -> Iterator[Batch]:
    rows = db.execute(f"""
        SELECT user_id, {dumps.event_time(log.table.extras)}, item_id, behavior FROM {log.table.name}
        WHERE label IS DISTINCT FROM 0 ORDER BY 1, 2""")
    while batch := rows.fetchmany(ROWS_PER_BATCH):
        yield cast(list[Event], batch), [], len(batch)


def _with_impressions(db: Database, log: Log) -> Iterator[Batch]:
    """A user's rows of one time, with one context and from one reply, make a page."""

    def column(name: str, type_: str) -> str:
        given = name in log.table.extras and (log.is_dump or name == "position")
        return f"try_cast({name} AS {type_})" if given else f"NULL::{type_}"

    of_page = [
        *map(column, dumps.PAGE_COLUMNS, ("VARCHAR", "VARCHAR", "BIGINT", "DOUBLE")),
        *map(quoted, log.context),
    ]
    of_item = column("position", "INTEGER"), "item_id", column("score", "DOUBLE"), "behavior"
    columns = ["user_id", "timestamp", str(log.shown), *of_page, *of_item, dumps.event_time(log.table.extras)]
    cursor = db.execute(f"SELECT {', '.join(columns)} FROM {log.table.name} ORDER BY ALL")
    rows = itertools.chain.from_iterable(iter(lambda: cursor.fetchmany(ROWS_PER_BATCH), []))
    names, split = list(map(dumps.context_name, log.context)), 3 + len(of_page)
    events: list[Event] = []
    pages, size = [], 0
    for (user_id, timestamp, shown, *details), group in itertools.groupby(rows, itemgetter(slice(split))):
        own = [row[split:] for row in group]
        events += [
            Event(user_id, at, item_id, behavior) for _, item_id, _, behavior, at in own if at is not None
        ]
        if shown:
            context = {name: spelling(value) for name, value in zip(names, details[4:], strict=True) if value}
            pages.append(Impression(user_id, timestamp, *_page_items(own), context or None, *details[:4]))
        if (size := size + len(own)) >= ROWS_PER_BATCH:
            yield events, pages, size
            events, pages, size = [], [], 0
    yield events, pages, size


def _page_items(rows: list[tuple]) -> tuple[Any, Any, Any]:
    """The items, each at its first place, and their positions and scores."""
    first = {row[1]: row for row in reversed(rows)}
    positions, items, scores, *_ = zip(*(row for row in rows if first[row[1]] is row), strict=True)
    return (
        items,
        None if positions == tuple(range(len(items))) else positions,
        None if None in scores else scores,
    )


async def _load_items(store: Store, items: Iterator[Item], total: int) -> None:
    with progress_bar() as progress:
        task = progress.add_task("items", total=total)
        done = 0
        while batch := list(itertools.islice(items, ITEMS_PER_BATCH)):
            try:
                await store.put_items(batch)
            except UserError as error:
                stored = f"The first {counted(done, 'item')} and no events were stored"
                raise UserError(f"{error}, and run this again. {stored}") from None
            done += len(batch)
            progress.advance(task, len(batch))
    print(f"ingested {counted(total, 'item')} into {place_of(store)}")


def _table_items(db: Database, table: LoadedTable) -> Iterator[Item]:
    rows = db.execute(f"SELECT item_id, {', '.join(map(quoted, table.extras))} FROM {table.name}")
    while batch := rows.fetchmany(ITEMS_PER_BATCH):
        yield from (_item(item_id, table.extras, values) for item_id, *values in batch)


def _item(item_id: str, names: tuple[str, ...], values: list[str | None]) -> Item:
    # A blank cell says nothing: in JSON Lines it cannot be told from a key that the row does not have.
    attributes = {name: value for name, value in zip(names, values, strict=True) if value is not None}
    available = attributes.pop("available", None)
    return Item(item_id, attributes, None if available is None else available == "true")
