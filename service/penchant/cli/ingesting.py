"""Load the user's files into a store."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from duckdb import IOException

from penchant.cli.progress import counted, place_of, progress_bar, stderr
from penchant.counting.pipeline import Counting
from penchant.errors import StoreUnavailable, UserError
from penchant.files import Layout, LoadedTable, Log, connect, named, read_items, read_log
from penchant.files.batches import log_batches, table_items
from penchant.files.database import Database, one_row
from penchant.files.dumps.catalogue import is_catalogue_dump, read_catalogue
from penchant.records.history import Item
from penchant.stores import Store, check_timestamp
from penchant.stores.ledger import QUIET

ITEMS_PER_BATCH = 200


async def ingest_files(
    store: Store,
    events: list[Path],
    items: list[Path],
    layout: Layout,
    context: Sequence[str] = (),
    features: Sequence[str] = (),
    *,
    impressions: bool = True,
) -> None:
    """All files are read and checked whole before anything is written."""
    async with store:
        await store.ping()
        with connect() as db:
            with stderr.status("reading"):
                log = read_log(db, events, layout, context=context, per_item=features) if events else None
                if log and log.has_attributes and not items:
                    items = events
                dump = next(filter(is_catalogue_dump, items), None)
                if dump and items[1:]:
                    raise UserError(f"{dump} is a dump of a catalogue. Ingest it without other --items")
                dumped = sum(1 for _ in read_catalogue(dump)) if dump else 0
                item_table = read_items(db, items, layout) if items and not dump else None
            if log:
                impressions &= log.has_impressions
                _check_times(db, events, log, impressions)
                kept = {*log.context, *log.features} if impressions else ()
                _report(events, log.table, [name for name in log.unused if name not in kept])
            if item_table:
                _report(items, item_table)
                if not item_table.rows and not log:  # a backup's catalogue may well be empty
                    raise UserError(f"{named(items)}: nothing could be loaded, for it lists no items")
            try:
                if dump:
                    await _load_items(store, read_catalogue(dump), dumped)
                if item_table:
                    await _load_items(store, table_items(db, item_table), item_table.rows)
                if log:
                    await _load_log(store, db, log, impressions)
            except (StoreUnavailable, IOException) as error:  # the latter: no room to sort on disk
                again = "Part of the data may be stored: run the same command again to finish"
                raise StoreUnavailable(f"{error}. {again}") from None


def _report(paths: list[Path], table: LoadedTable, unused: Sequence[str] = ()) -> None:
    ignored = ", ".join([*unused, *table.ignored])
    stderr.print(f"{named(paths)}: {table.summary()}" + (f"; ignored columns: {ignored}" if ignored else ""))


def _check_times(db: Database, paths: list[Path], log: Log, impressions: bool) -> None:
    times = f"SELECT timestamp FROM events UNION ALL SELECT timestamp FROM shown WHERE {impressions}"
    [newest] = one_row(db, f"SELECT max(timestamp) FROM ({times})")
    if newest is None:
        cause = "every label is 0, and a history holds only clicks" if log.table.rows else "there are no rows"
        raise UserError(f"{named(paths)}: nothing could be loaded, for {cause}")
    try:
        check_timestamp(newest)
    except UserError:
        raise UserError(
            f"{named(paths)}: the timestamp {log.table.latest!r} is more than a day in the future: "
            "check its unit and the clock that made it. Nothing was stored"
        ) from None


async def _load_log(store: Store, db: Database, log: Log, impressions: bool) -> None:
    counting = Counting(store)
    deletions = counting.users.deletions
    before = await store.feedback(with_flags=False)
    await store.set_feedback(rule := log.rule(store.options.feedback, before))
    if rule.clicks != before.clicks:
        stderr.print(
            f"the store's clicks are now: {', '.join(name or 'no behaviour' for name in rule.clicks)}"
        )
    await deletions.restore(log.deletions)
    await counting.catch_up()
    [rows] = one_row(db, "SELECT count(*) FROM events")
    if impressions:
        rows += one_row(db, "SELECT count(*) FROM shown")[0]
    elif rows < log.table.rows:
        stderr.print(
            f"left out {counted(log.table.rows - rows, 'row')} with label 0: a history holds only clicks"
        )
    events_stored = shown_stored = pages_stored = deleted = 0
    with progress_bar() as progress:
        task = progress.add_task("rows", total=rows)
        for events, pages, size in log_batches(db, log, impressions):
            await deletions.follow()
            kept_events, kept_pages = deletions.surviving(events), deletions.surviving(pages)
            deleted += len(events) + len(pages) - len(kept_events) - len(kept_pages)
            kept_pages = store.options.unexpired(kept_pages)
            await store.add(kept_events, kept_pages, QUIET)
            events_stored += len({event[:4] for event in kept_events})
            pages_stored += len(kept_pages)
            shown_stored += sum(len(page.items) for page in kept_pages)
            progress.advance(task, size)
    with stderr.status("counting"):
        # A deletion may cover any user that an older log brought.
        await counting.finish_load(rows, every_user=bool(log.deletions))
    await store.mark_loaded()
    if deleted:
        stderr.print(f"left out {deleted:,} of the events and pages, whose users were deleted afterwards")
    print(f"ingested {counted(events_stored, 'event')} into {place_of(store)}")
    if impressions:
        print(f"ingested {counted(shown_stored, 'impression')}, on {counted(pages_stored, 'page')}")


async def _load_items(store: Store, items: Iterator[Item], total: int) -> None:
    with progress_bar() as progress:
        task = progress.add_task("items", total=total)
        done = dropped = 0
        while batch := list(itertools.islice(items, ITEMS_PER_BATCH)):
            try:
                dropped += len(await store.put_items(batch))
            except UserError as error:
                stored = f"The first {counted(done, 'item')} and no events were stored"
                raise UserError(f"{error}, and run this again. {stored}") from None
            done += len(batch)
            progress.advance(task, len(batch))
    print(f"ingested {counted(total - dropped, 'item')} into {place_of(store)}")
    if dropped:
        print(
            f"passed over {counted(dropped, 'deleted item')}: only a row with available true brings one back"
        )
