"""The one path for what users did and were shown: to the store, then to the counters and the metrics.

A write waits only for the store. The rest is done for many writes at once, or when a request needs it.
"""

import time
from collections import deque
from collections.abc import Sequence

from penchant.records.history import Event, Impression
from penchant.serving import metrics
from penchant.serving.live_counters import LiveCounters
from penchant.serving.model_registry import ModelRegistry
from penchant.stores import Store
from penchant.stores.base import MOST_ROWS_RECOUNTED, MalformedHistory
from penchant.stores.counting import WrittenRows
from penchant.stores.deletions import Deletions
from penchant.stores.writes import Written, all_added

MOST_ROWS_WAITING = 20_000  # so that counting them holds up no request for long
MOST_REMEMBERED = 100_000
LOOKUPS_AT_ONCE = 1000
SECOND_LOOKS = (1.0, 60.0)  # seconds after an impression, and again when its attribution ends


class Recorder:
    def __init__(self, store: Store, registry: ModelRegistry, counters: LiveCounters) -> None:
        self.deletions = Deletions(store)
        self._store, self._registry, self._counters = store, registry, counters
        self._written: list[Written] = []
        self._rows_waiting = 0
        self._clicked: deque[tuple[str, int, str]] = deque(maxlen=MOST_REMEMBERED)  # user, time and item
        self._streamed = False  # another program writes events too
        self._second_looks: dict[float, deque[tuple[float, str, int]]] = {
            delay: deque() for delay in (*SECOND_LOOKS, store.options.attribution / 1000)
        }

    async def add_events(self, timed: Sequence[Event], untimed: Sequence[Event]) -> None:
        if timed := self.deletions.surviving(timed):
            self._note(await self._store.add(timed))
        if untimed:  # last, because only these would be stored twice by a retry
            self._note(await self._store.append(untimed))

    async def add_impressions(self, impressions: Sequence[Impression]) -> None:
        if impressions := self.deletions.surviving(impressions):
            self._note(await self._store.add((), impressions))

    async def add_ranking(self, page: Impression) -> Impression:
        """Returns it, or if its request is a retry, the page that the first attempt stored."""
        if page.request_hash:
            [stored] = await self._store.impressions_at([page[:2]])
            if first := next((each for each in stored if each.request_hash == page.request_hash), None):
                return first
        await self.add_impressions([page])
        return page

    async def delete_user(self, user_id: str) -> None:
        """What they added to the items' counters goes too, so that a bot or a load test leaves no trace."""
        rows = await self._rows_of(user_id)
        await self.deletions.delete(user_id)
        if rows.added:
            self._counters.add(WrittenRows.of([rows]), -1)

    async def merge_users(self, source: str, target: str) -> None:
        """The counters follow, because one's click may belong to the other's impression."""
        moved, own = await self._rows_of(source), await self._rows_of(target)
        await self._store.merge_users(source, target)
        items = {row[0] for row in moved.added}
        if earlier := [row for row in own.added if row[0] in items]:
            self._counters.add(WrittenRows.of([moved._replace(earlier=earlier)]))
            self._counters.add(WrittenRows.of([moved]), -1)

    async def _rows_of(self, user_id: str) -> Written:
        try:
            most = MOST_ROWS_RECOUNTED
            return all_added(user_id, *await self._store.activity(user_id, most, most))
        except MalformedHistory:  # deleting the user is the remedy for that
            return Written(user_id, (), ())

    def _note(self, written: list[Written]) -> None:
        self._written += written
        for each in written:
            self._rows_waiting += len(each.earlier) + len(each.added)
            self._streamed |= each.streamed
            for page in each.impressions:
                self._count_shown(page)
        if self._rows_waiting > MOST_ROWS_WAITING:
            self.count()

    def _count_shown(self, page: Impression) -> None:
        label = self._label(page)
        metrics.SHOWN_ITEMS.labels(label).inc(len(page.items))
        loaded = self._registry.serving.get(label)
        if page.scores and loaded and loaded.model.manifest.labels == "impressions":
            metrics.PREDICTED_CLICKS.labels(label).inc(sum(page.scores))
        for looks in self._second_looks.values():
            looks.append((time.monotonic(), page.user_id, page.timestamp))

    def _label(self, page: Impression) -> str:
        if page.model is None:
            return metrics.NO_MODEL
        return page.model if page.model in self._registry.serving else metrics.UNKNOWN

    def count(self) -> None:
        """Bring this worker's counters up to its own writes."""
        if not self._written:
            return
        written, self._written, self._rows_waiting = self._written, [], 0
        rows = WrittenRows.of(written)
        self._counters.add(rows)
        if rows.is_event.any() and not rows.is_event.all():
            for at in rows.newly_clicked(self._store.options.attribution):
                user_id = written[rows.writes[at]].user_id
                self._clicked.append((user_id, int(rows.times[at]), rows.ids[rows.items[at]]))

    async def flush(self) -> None:
        await self._look_again()
        self.count()
        await self._counters.send()
        while self._clicked:
            clicked = [self._clicked.popleft() for _ in range(min(len(self._clicked), LOOKUPS_AT_ONCE))]
            found = await self._store.impressions_at([click[:2] for click in clicked])
            for (_, _, item_id), pages in zip(clicked, found, strict=True):
                if page := next((page for page in pages if item_id in page.items), None):
                    metrics.CLICKS.labels(self._label(page)).inc()

    async def _look_again(self) -> None:
        """A stream job's clicks are found at their user's next impression, but some users never return."""
        due = {}
        for delay, looks in self._second_looks.items():
            # Under heavy traffic a look comes early, rather than never.
            while len(looks) > MOST_REMEMBERED or (looks and looks[0][0] + delay < time.monotonic()):
                _, user_id, timestamp = looks.popleft()
                due[user_id] = timestamp
        if moments := list(due.items())[: None if self._streamed else 10]:  # a sample tells if there is one
            self._note(await self._store.find_streamed(moments))
