"""Write a store to files."""

import asyncio
import itertools
from collections.abc import Iterator
from pathlib import Path

from penchant.cli.progress import counted, place_of, progress_bar
from penchant.datafiles import write_events
from penchant.datafiles.catalogue_dump import write_catalogue
from penchant.errors import UserError
from penchant.history import Event, Item
from penchant.stores import Store


def dump_files(store: Store, events: Path, items: Path | None) -> None:
    if items and (items.suffix != ".jsonl" or items.resolve() == events.resolve()):
        raise UserError("--items needs a file of its own, with a name that ends in .jsonl")
    with asyncio.Runner() as runner:
        try:
            batches = _event_batches(store, runner)
            # A wrong URL or namespace must not put an empty file in the place of a good backup.
            first = next(filter(None, batches), None)
            if first is None:
                raise UserError(f"{place_of(store)} holds no events: check --store and --namespace")
            written = write_events(events, _with_progress(itertools.chain([first], batches)))
            print(f"wrote {counted(written, 'event')} to {events}")
            if items:
                written = write_catalogue(items, _items(store, runner))
                print(f"wrote {counted(written, 'item')} to {items}")
        finally:
            runner.run(store.close())


def _event_batches(store: Store, runner: asyncio.Runner) -> Iterator[list[Event]]:
    batches = store.all_events()

    async def next_batch() -> list[Event] | None:
        return await anext(batches, None)

    return iter(lambda: runner.run(next_batch()), None)


def _with_progress(batches: Iterator[list[Event]]) -> Iterator[list[Event]]:
    with progress_bar() as progress:
        task = progress.add_task("events", total=None)
        for batch in batches:
            yield batch
            progress.advance(task, len(batch))


def _items(store: Store, runner: asyncio.Runner) -> Iterator[Item]:
    page, cursor = runner.run(store.changed_items(None))
    while page:
        yield from page
        page, cursor = runner.run(store.changed_items(cursor))
