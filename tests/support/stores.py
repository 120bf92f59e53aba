"""A blocking view of a store, so that tests read as plain steps."""

import asyncio
import time
from contextlib import suppress

import orjson

from penchant.counting.pipeline import Counting
from penchant.errors import StoreUnavailable
from penchant.records.history import Activity, Impression
from penchant.stores import StoreOptions, open_store
from penchant.stores.reading import ActivityReader, events_of


async def history_of(store, user_id, rule):
    """The item ids that a model with this rule reads."""
    items, _ = rule.select(*await ActivityReader(store)(user_id, rule))
    return list(items)[max(len(items) - rule.length, 0) :]


class BlockingStore:
    """Has every method of `Store`. The default timeout is long, for a busy machine."""

    def __init__(self, url, **options):
        self.store = open_store(url, StoreOptions(**{"timeout": 20, **options}))
        self._runner = asyncio.Runner()
        self.run = self._runner.run

    def __getattr__(self, name):
        return lambda *arguments: self.run(getattr(self.store, name)(*arguments))

    def history(self, user_id, rule):
        return self.run(history_of(self.store, user_id, rule))

    def events(self, user_id, limit=None):
        return self.run(events_of(self.store, user_id, limit))

    def activity(self, user_id, events, shown):
        items, activity = self.run(ActivityReader(self.store).newest(user_id, events, shown))
        return list(items), Activity(*map(list, activity))

    def counting(self):
        return Counting(self.store)

    def everything(self):
        """Every stored event, sorted."""

        async def read():
            return sorted([event async for batch in self.store.all_events() for event in batch])

        return self.run(read())

    def impressions(self):
        """Every stored page, by user and time."""

        async def read():
            pages = [page async for batch in self.store.all_impressions(-(2**62)) for page in batch]
            return [Impression(user_id, **orjson.loads(text)) for user_id, text in pages]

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
