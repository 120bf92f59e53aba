"""A user's newest rows, as a request needs them."""

import numpy as np

from penchant.bundles.steps import tie_ranks
from penchant.records.history import Activity, Event, HistoryRule
from penchant.stores.base import Store
from penchant.stores.encoding import MalformedHistory, distinct_events
from penchant.stores.parsing import TIME, parse_events, parse_pages
from penchant.system.keyed_ids import KeyedIds


class ActivityReader:
    """A model wants so many items shown, but a store has pages. This learns how many pages that takes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._items_a_page = 8.0

    async def __call__(
        self, user_id: str, *rules: HistoryRule, every_event: bool = False
    ) -> tuple[KeyedIds, Activity]:
        """Enough for models with these rules. No event is read from further back than the store looks."""
        most, shown = self._store.options.look_back, max(rule.impressions for rule in rules)
        events = most if every_event else min(most, max(rule.events for rule in rules))
        items, activity = await self.newest(user_id, events, shown)
        for rule in rules:
            while rule.behaviors is not None and events < most:
                kept = len(rule.select(items, activity)[0])
                if kept >= rule.events or len(items) < events:
                    break
                events = min(most, 2 * events * rule.events // max(kept, 1))  # twice the estimated need
                items, activity = await self.newest(user_id, events, shown)
        return items, activity

    async def newest(self, user_id: str, events: int, shown: int) -> tuple[KeyedIds, Activity]:
        """The items of the newest `events` events, and with them the newest `shown` items shown."""
        pages = int(1.25 * shown / self._items_a_page) + 2 if shown else 0
        rows = await self._store.newest(user_id, max(events, 1), pages)
        did = parse_events([rows])
        if did.malformed:
            raise MalformedHistory
        if did.table.shape[1] < events == rows.event_count():  # one event lay there in two spellings
            did = parse_events([await self._store.newest(user_id, 2 * events, 0)])
            did = did._replace(table=did.table[:, -events:])
        if not rows.pages:
            return did.items(), Activity(did.behaviors(), did.table[TIME], ())
        while (count := len((saw := parse_pages([rows])).items())) < shown and len(rows.pages) == pages:
            self._items_a_page = max(count / pages, 1.0)
            rows = await self._store.newest(user_id, 1, pages := 2 * pages * shown // count)
        self._items_a_page += 0.01 * (max(count / max(len(rows.pages), 1), 1.0) - self._items_a_page)
        items, times = saw.items(), saw.table[TIME]
        if count > shown and times[-shown - 1] == times[-1]:  # of so long a page, read what training does
            items = items[np.lexsort((tie_ranks(items), times))]
        return did.items(), Activity(did.behaviors(), did.table[TIME], items[-shown:], times[-shown:])


async def events_of(store: Store, user_id: str, limit: int | None = None) -> list[Event]:
    """The newest `limit`, or by default as many as the store looks back. Oldest first."""
    rows = await store.newest(user_id, limit or store.options.look_back, 0)
    return sorted(distinct_events(user_id, rows.members()), key=lambda event: event[:4])
