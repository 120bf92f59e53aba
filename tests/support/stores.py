"""A blocking view of a store, so that tests read as plain steps."""

import asyncio
import time
from contextlib import suppress

from penchant.errors import StoreUnavailable
from penchant.stores import StoreOptions, open_store
from penchant.stores.writes import page_of


class BlockingStore:
    """Has every method of `Store`. The default timeout is long, for a busy machine."""

    def __init__(self, url, **options):
        self.store = open_store(url, StoreOptions(**{"timeout": 20, **options}))
        self._runner = asyncio.Runner()
        self.run = self._runner.run

    def __getattr__(self, name):
        return lambda *arguments: self.run(getattr(self.store, name)(*arguments))

    def everything(self):
        """Every stored event, sorted."""

        async def read():
            return sorted([event async for batch in self.store.all_events() for event in batch])

        return self.run(read())

    def impressions(self):
        """Every stored page, by user and time."""

        async def read():
            return [page_of(*page) async for batch in self.store.all_impressions(-(2**62)) for page in batch]

        return sorted(self.run(read()), key=lambda page: page[:2])

    def catch_up(self, cursor=None):
        """The items changed since `cursor`, by id, and the next cursor."""
        changed = {}
        while True:
            items, cursor = self.changed_items(cursor)
            if not items:
                return changed, cursor
            changed |= {item.item_id: item for item in items}

    def add_when_it_recovers(self, events, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(StoreUnavailable):
                return self.add(events)
            self.run(asyncio.sleep(0.05))
        raise AssertionError(f"the store did not recover within {seconds} s")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._runner:
            self.close()
