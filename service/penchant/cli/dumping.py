"""Read a whole store: into files for `dump`, and into figures for `results`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from penchant.cli.progress import counted, place_of, progress_bar
from penchant.errors import UserError
from penchant.files import StoreLog, write_dump
from penchant.files.dumps.catalogue import write_catalogue
from penchant.records.history import Event, Item
from penchant.records.timestamps import moment, now_ms
from penchant.stores import Store
from penchant.stores.deletions import Deletions

Row = TypeVar("Row")


@contextmanager
def reading(store: Store, since: str | None) -> Iterator[tuple[StoreLog, asyncio.Runner]]:
    """The log is read as it is used. An empty one is an error: a wrong URL must not empty a backup."""
    rows_read = 0

    def read(batches: AsyncIterator[list[Row]], name: str) -> Iterator[list[Row]]:
        async def next_batch() -> list[Row] | None:
            return await anext(batches, None)

        nonlocal rows_read
        with progress_bar(transient=True) as progress:
            task = progress.add_task(name, total=None)
            while (batch := runner.run(next_batch())) is not None:
                yield batch
                rows_read += len(batch)
                progress.advance(task, len(batch))

    async def events_since() -> AsyncIterator[list[Event]]:
        async for batch in store.all_events():
            yield [event for event in batch if event.timestamp >= first]

    def events() -> Iterator[list[Event]]:
        yield from read(events_since() if since else store.all_events(), "events")
        if not rows_read:
            period = f" since {since}" if since else ""
            raise UserError(f"{place_of(store)} holds no events{period}: check --store and --namespace")

    with asyncio.Runner() as runner:
        try:
            first = _first_moment(since)
            runner.run(store.ping())
            pages = read(store.all_impressions(first), "pages")
            yield StoreLog(events(), pages, runner.run(store.feedback()), now_ms()), runner
        finally:
            runner.run(store.close())


def dump_files(store: Store, out: Path, items: Path | None, since: str | None) -> None:
    if items and (items.suffix != ".jsonl" or items.resolve() == out.resolve()):
        raise UserError("--items needs a file of its own, with a name that ends in .jsonl")
    with reading(store, since) as (log, runner):
        runner.run((deletions := Deletions(store)).follow())
        events, impressions, young = write_dump(out, log, deletions.all())
        shown = f" and {counted(impressions, 'impression')}" if impressions else ""
        print(f"wrote {counted(events, 'event')}{shown} to {out}")
        if young:
            print(
                f"marked {counted(young, 'impression')} as too young to have their clicks, for train to skip"
            )
        if items:
            print(f"wrote {counted(write_catalogue(items, _items(store, runner)), 'item')} to {items}")


def _first_moment(since: str | None) -> int:
    try:
        first = moment(since)
    except UserError as error:
        raise UserError(f"--since: {error}") from None
    return -(2**62) if first is None else first


def _items(store: Store, runner: asyncio.Runner) -> Iterator[Item]:
    page, cursor = runner.run(store.changed_items(None))
    while page:
        yield from page
        page, cursor = runner.run(store.changed_items(cursor))
