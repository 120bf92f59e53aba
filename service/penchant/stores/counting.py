"""From what writes report to the store's counters, and a recount from all that it holds."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import numpy as np

from penchant.signals.counters import EMPTY, IDLE_LIMIT, NEWEST, OVERALL, SHOWN, merged, records_of
from penchant.signals.credits import NO_IMPRESSION, Credits, attribute, credits_of
from penchant.stores.base import Store
from penchant.stores.writes import Written

# A mark. It names the last whole count, or says that a load is under way. Absent, it asks for a recount.
COUNTED, LOADING = "counted", "loading"
LOADER = "loader"  # a mark that names the load or recount that began last. Only that one writes its counts
LOADING_SECONDS = 60.0  # then the mark of a load that has died lapses
RECORDS_PER_WRITE = 500
MOST_CREDITS_HELD = 4_000_000


class WrittenRows(NamedTuple):
    """The N rows of some writes. A pair is one item in one user's write."""

    ids: list[str]
    writes: np.ndarray  # [N] places among the writes
    items: np.ndarray  # [N] places in `ids`
    pairs: np.ndarray
    times: np.ndarray
    is_event: np.ndarray
    earlier: np.ndarray  # the places of the rows that were stored before

    @classmethod
    def of(cls, written: Sequence[Written]) -> "WrittenRows":
        rows = [row for each in written for part in (each.earlier, each.added) for row in part]
        sizes = [len(part) for each in written for part in (each.earlier, each.added)]
        names, times, kinds = zip(*rows, strict=True) if rows else ((), (), ())
        places = {name: at for at, name in enumerate(dict.fromkeys(names))}
        items = np.fromiter(map(places.__getitem__, names), np.int64, len(rows))
        parts = np.arange(len(sizes)).repeat(sizes)
        pairs = np.unique(parts // 2 * len(places) + items, return_inverse=True)[1] if written[1:] else items
        earlier = np.flatnonzero(parts % 2 == 0)
        return cls(
            list(places), parts // 2, items, pairs, np.array(times, float), np.array(kinds, bool), earlier
        )

    def credit_changes(self, attribution: float) -> np.ndarray:
        """[N, 3] of -1, 0 and 1: shown, clicked and events."""
        changes = np.zeros((len(self.items), 3), np.int8)
        for sign, rows in self._after_and_before():
            credits = credits_of(self.pairs[rows], self.times[rows], self.is_event[rows], attribution)
            changes[rows[credits.rows]] += credits.amounts * np.int8(sign)
        return changes

    def newly_clicked(self, attribution: float) -> np.ndarray:
        """The places of the impressions that have just got their first event."""
        clicked = np.zeros(len(self.items), bool)
        for sign, rows in self._after_and_before():
            rows = rows[np.lexsort((self.is_event[rows], self.times[rows]))]
            pairs, times, is_event = self.pairs[rows], self.times[rows], self.is_event[rows]
            owners = attribute(pairs, times, is_event, float(attribution), len(self.items))
            clicked[rows[owners[owners != NO_IMPRESSION]]] = sign > 0
        return np.flatnonzero(clicked)

    def _after_and_before(self) -> list[tuple[int, np.ndarray]]:
        return [(1, np.arange(len(self.items))), *([(-1, self.earlier)] if len(self.earlier) else [])]


class CounterChanges:
    """Changes to the counters, by item. They are summed in order of time, as training sums them."""

    def __init__(self, attribution: float) -> None:
        self._attribution = attribution
        self._places: dict[str, int] = {}
        self._records = EMPTY[None].copy()  # the last is the overall one
        self._held: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._held_count = 0

    def add(self, rows: WrittenRows, sign: int = 1) -> None:
        """A sign of -1 takes the rows back."""
        changes = rows.credit_changes(self._attribution) * np.int8(sign)
        changed = np.flatnonzero(changes.any(1))
        places = np.array([self._places.setdefault(id_, len(self._places)) for id_ in rows.ids], np.int32)
        # One row from a clock that runs ahead would otherwise fade all the others.
        times = np.minimum(rows.times[changed], time.time() * 1000)
        self._held.append((places[rows.items[changed]], times, changes[changed]))
        self._held_count += len(changed)
        if self._held_count > MOST_CREDITS_HELD:
            self._sum()

    def totals(self) -> tuple[list[str], np.ndarray]:
        """The ids that are not idle, least recent first and then `OVERALL`, and their records."""
        self._sum()
        newest = self._records[:, NEWEST]
        order = np.argsort(newest, kind="stable")
        order = order[(newest[order] >= newest[-1] - IDLE_LIMIT) & (newest[order] > -np.inf)]
        ids = [*self._places, OVERALL]
        return [ids[at] for at in order.tolist()], self._records[order]

    def _sum(self) -> None:
        if not self._held:
            return
        items, times, changes = map(np.concatenate, zip(*self._held, strict=True))
        self._held, self._held_count = [], 0
        order, count = np.argsort(times, kind="stable"), len(self._places)
        records = np.tile(EMPTY, (count + 1, 1))
        records[: len(self._records) - 1], records[-1] = self._records[:-1], self._records[-1]
        for sign in (1, -1):
            rows = order[(changes == sign).any(1)[order]]
            if len(rows):
                part = records_of(items, count, Credits(rows, times[rows], changes[rows] == sign))
                part[:, SHOWN:] *= sign
                records = merged(records, part)
        self._records = records


class CounterWriter:
    """Sends changes to the store. After a failure, the next `send` goes on, and nothing counts twice."""

    def __init__(self, store: Store) -> None:
        self._store, self._name, self._number = store, secrets.token_hex(8), 0
        self._queue: deque[tuple[Sequence[str], np.ndarray, int]] = deque()

    def queue(self, ids: Sequence[str], records: np.ndarray) -> None:
        for start in range(0, len(ids), RECORDS_PER_WRITE):
            self._number = max(self._number + 1, time.time_ns() // 1000)
            part = slice(start, start + RECORDS_PER_WRITE)
            self._queue.append((ids[part], records[part], self._number))

    async def send(self) -> None:
        while self._queue:
            ids, records, number = self._queue[0]
            await self._store.counters.add(ids, records, self._name, number)
            self._queue.popleft()


class CountedLoad:
    """Many writes, counted as one."""

    def __init__(self, store: Store) -> None:
        self.changes = CounterChanges(store.options.attribution)
        self._store, self._name, self._renewed = store, secrets.token_hex(8), time.monotonic()

    async def begin(self) -> str | None:
        """Returns what the mark `COUNTED` was."""
        await self._store.set_mark(LOADER, self._name)
        return await self._store.set_mark(COUNTED, LOADING, LOADING_SECONDS)

    async def is_latest(self) -> bool:
        return await self._store.mark(LOADER) in (self._name, None)

    async def add(self, written: Iterable[Written]) -> None:
        if rows := [each for each in written if each.added]:
            await asyncio.to_thread(lambda: self.changes.add(WrittenRows.of(rows)))
        if time.monotonic() > self._renewed + LOADING_SECONDS / 4 and await self.is_latest():
            self._renewed = time.monotonic()
            await self._store.set_mark(COUNTED, LOADING, LOADING_SECONDS)

    async def finish(self, count_name: str | None) -> int:
        """With the name of the count that this adds to, or else in the place of all that was counted."""
        ids, records = await asyncio.to_thread(self.changes.totals)
        if await self.is_latest():  # or else the later one ends in a recount, which finds these rows too
            await self._store.set_mark(COUNTED, LOADING, LOADING_SECONDS)
            if count_name is None:
                await self._store.counters.clear()
            writer = CounterWriter(self._store)
            writer.queue(ids, records)
            await writer.send()
            await self._store.set_mark(COUNTED, count_name or self._name)
        return max(len(ids) - 1, 0)


@asynccontextmanager
async def counted_load(store: Store) -> AsyncIterator[CountedLoad]:
    """A recount follows if the store was not wholly counted, or the load is cut off or overlaps another."""
    before = await (load := CountedLoad(store)).begin()
    whole = before not in (None, LOADING) or await _is_empty(store)
    yield load
    if whole and await load.is_latest():
        await load.finish(None if before in (None, LOADING) else before)
    else:
        await recount(store)


async def recount(store: Store) -> int:
    """Rebuild the counters from the stored rows, and return how many items have any."""
    await (load := CountedLoad(store)).begin()
    async for written in store.all_rows():
        await load.add(written)
    return await load.finish(None)


async def _is_empty(store: Store) -> bool:
    async for written in store.all_rows():
        if written:
            return False
    return True
