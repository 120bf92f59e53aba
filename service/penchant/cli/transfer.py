"""Move events and items between the user's files and a store."""

import asyncio
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from duckdb import DuckDBPyConnection, IOException
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from penchant.datafiles import (
    Layout,
    LoadedTable,
    connect,
    named,
    quoted,
    read_events,
    read_items,
    write_events,
)
from penchant.datafiles.catalogue_dump import is_catalogue_dump, read_catalogue, write_catalogue
from penchant.errors import StoreUnavailable, UserError
from penchant.history import Event, Item
from penchant.stores import Store, check_timestamp

EVENTS_PER_BATCH = 20_000  # few enough that a server's writes find gaps between the batches
ITEMS_PER_BATCH = 200

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


async def ingest_files(store: Store, events: list[Path], items: list[Path], layout: Layout) -> None:
    """All files are read and checked whole before anything is written."""
    async with store:
        await store.ping()
        with connect() as db:
            with stderr.status("reading"):
                event_table = _checked_events(db, events, layout) if events else None
                dump = next(filter(is_catalogue_dump, items), None)
                if dump and items[1:]:
                    raise UserError(f"{dump} is a dump of a catalogue. Ingest it without other --items")
                dumped = sum(1 for _ in read_catalogue(dump)) if dump else 0
                item_table = read_items(db, items, layout) if items and not dump else None
            if event_table:
                _report(events, event_table, unused=event_table.extras)
            if item_table:
                _report(items, item_table)
                if not item_table.rows and not event_table:  # a backup's catalogue may well be empty
                    raise UserError(f"{named(items)}: nothing could be loaded, for it lists no items")
            try:
                if dump:
                    await _load_items(store, read_catalogue(dump), dumped)
                if item_table:
                    await _load_items(store, _table_items(db, item_table), item_table.rows)
                if event_table:
                    await _load_events(store, db, event_table)
            except (StoreUnavailable, IOException) as error:  # the latter: no room to sort on disk
                again = "Part of the data may be stored: run the same command again to finish"
                raise StoreUnavailable(f"{error}. {again}") from None


def _report(paths: list[Path], table: LoadedTable, unused: tuple[str, ...] = ()) -> None:
    ignored = ", ".join([*unused, *table.ignored])
    stderr.print(f"{named(paths)}: {table.summary()}" + (f"; ignored columns: {ignored}" if ignored else ""))


def _checked_events(db: DuckDBPyConnection, paths: list[Path], layout: Layout) -> LoadedTable:
    table = read_events(db, paths, layout)
    [(newest, clicks)] = db.execute(f"SELECT max(timestamp), sum(label) FROM {table.name}").fetchall()
    if not clicks:
        cause = "every label is 0, and a history holds only clicks" if table.rows else "there are no rows"
        raise UserError(f"{named(paths)}: nothing could be loaded, for {cause}")
    try:
        check_timestamp(newest)
    except UserError:
        raise UserError(
            f"{named(paths)}: the timestamp {table.latest!r} is more than a day in the future: "
            "check its unit and the clock that made it. Nothing was stored"
        ) from None
    return table


async def _load_events(store: Store, db: DuckDBPyConnection, table: LoadedTable) -> None:
    clicks = f"SELECT {', '.join(Event._fields)} FROM {table.name} WHERE label = 1"
    [(clicked,)] = db.execute(f"SELECT count(*) FROM ({clicks})").fetchall()
    if clicked < table.rows:
        stderr.print(
            f"left out {_count(table.rows - clicked, 'row')} with label 0: a history holds only clicks"
        )
    with _progress() as progress:
        task = progress.add_task("events", total=clicked)
        # Newest first, because Redis looks for a member's place from the oldest end of a small set.
        rows = db.execute(f"{clicks} ORDER BY user_id, timestamp DESC")
        while batch := rows.fetchmany(EVENTS_PER_BATCH):
            await store.add(cast(list[Event], batch))
            progress.advance(task, len(batch))
    await store.mark_loaded()
    print(f"ingested {_count(clicked - table.repeats, 'event')} into {_place(store)}")


async def _load_items(store: Store, items: Iterator[Item], total: int) -> None:
    with _progress() as progress:
        task = progress.add_task("items", total=total)
        while batch := list(itertools.islice(items, ITEMS_PER_BATCH)):
            await store.put_items(batch)
            progress.advance(task, len(batch))
    print(f"ingested {_count(total, 'item')} into {_place(store)}")


def _table_items(db: DuckDBPyConnection, table: LoadedTable) -> Iterator[Item]:
    rows = db.execute(f"SELECT item_id, {', '.join(map(quoted, table.extras))} FROM {table.name}")
    while batch := rows.fetchmany(ITEMS_PER_BATCH):
        yield from (_item(item_id, table.extras, values) for item_id, *values in batch)


def _item(item_id: str, names: tuple[str, ...], values: list[str | None]) -> Item:
    # A blank cell says nothing: in JSON Lines it cannot be told from a key that the row does not have.
    attributes = {name: value for name, value in zip(names, values, strict=True) if value is not None}
    available = attributes.pop("available", None)
    return Item(item_id, attributes, None if available is None else available == "true")


def dump_files(store: Store, events: Path, items: Path | None) -> None:
    if items and (items.suffix != ".jsonl" or items.resolve() == events.resolve()):
        raise UserError("--items needs a file of its own, with a name that ends in .jsonl")
    with asyncio.Runner() as runner:
        try:
            batches = _event_batches(store, runner)
            # A wrong URL or namespace must not put an empty file in the place of a good backup.
            first = next(filter(None, batches), None)
            if first is None:
                raise UserError(f"{_place(store)} holds no events: check --store and --namespace")
            written = write_events(events, _with_progress(itertools.chain([first], batches)))
            print(f"wrote {_count(written, 'event')} to {events}")
            if items:
                written = write_catalogue(items, _items(store, runner))
                print(f"wrote {_count(written, 'item')} to {items}")
        finally:
            runner.run(store.close())


def _event_batches(store: Store, runner: asyncio.Runner) -> Iterator[list[Event]]:
    batches = store.all_events()

    async def next_batch() -> list[Event] | None:
        return await anext(batches, None)

    return iter(lambda: runner.run(next_batch()), None)


def _with_progress(batches: Iterator[list[Event]]) -> Iterator[list[Event]]:
    with _progress() as progress:
        task = progress.add_task("events", total=None)
        for batch in batches:
            yield batch
            progress.advance(task, len(batch))


def _items(store: Store, runner: asyncio.Runner) -> Iterator[Item]:
    page, cursor = runner.run(store.changed_items(None))
    while page:
        yield from page
        page, cursor = runner.run(store.changed_items(cursor))


def _progress() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=stderr, refresh_per_second=4, redirect_stdout=False)


def _place(store: Store) -> str:
    namespace = store.options.namespace
    return store.description + ("" if namespace == "default" else f", namespace {namespace}")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
