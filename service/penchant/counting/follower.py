"""A process's copy of the items' counters: the store's snapshot, and the deltas that have come since."""

import asyncio
import operator
import time
from dataclasses import replace

from penchant.counting.snapshots import SNAPSHOT, Snapshot, snapshot_lock
from penchant.counting.sums import WITHHELD, add_to, parts_of, size_of
from penchant.records.feedback import FeedbackRule
from penchant.signals.counters import ItemCounters
from penchant.stores.base import FEEDBACK, Store, rule_in
from penchant.stores.ledger import ENTRIES_PER_READ, SHARES, SNAPSHOTS, deltas_queue

QUEUES = [deltas_queue(share) for share in range(SHARES)]
# The least time between two snapshots. After half of it, every follower is past the deltas that one holds.
SNAPSHOT_SECONDS = 10.0
LEAST_BYTES_SAVED = 200_000
BYTES_PER_ENTRY = 100  # that a store needs beside a delta's own


class Follower:
    def __init__(self, store: Store) -> None:
        self.counters = ItemCounters()
        self.rule = FeedbackRule()
        self.snapshot: Snapshot | None = None
        #: False if the store was never counted, lacks a part, or has a new rule. The old counters serve on
        self.is_sound = False
        self._store = store
        self._build: str | None = None
        self._cursors = [0] * SHARES
        self._notes: list[str | None] = []
        self._noted_at, self._is_trimmed = 0.0, False
        self._unsaved = 0  # bytes
        self._awaits_replay = False
        self._turn = asyncio.Lock()

    async def follow(self) -> None:
        async with self._turn:
            await self._read_notes()
            is_current = self.snapshot and self.snapshot.build == self._build
            if not (is_current and await self._advance(self.counters, self._cursors)) or self._is_behind():
                self._build = None
                while self.snapshot and not await self._load(self.snapshot) and await self._read_notes():
                    pass
            is_whole = self._build and not self._awaits_replay
            self.is_sound = bool(is_whole and self.snapshot and self.snapshot.rule == self.rule)

    def _is_behind(self) -> bool:
        """If so, deltas were trimmed before this process had read them."""
        return bool(self.snapshot and any(map(operator.lt, self._cursors, self.snapshot.cursors)))

    async def _read_notes(self) -> bool:
        """Whether they have changed."""
        before, self._notes = self._notes, await self._store.notes(SNAPSHOT, FEEDBACK)
        if self._notes != before:
            self.snapshot, self.rule = Snapshot.of(self._notes[0]), rule_in(self._notes[1])
            self._noted_at, self._is_trimmed, self._unsaved = time.monotonic(), False, 0
        return self._notes != before

    async def _load(self, snapshot: Snapshot) -> bool:
        counters, cursors = ItemCounters(), list(snapshot.cursors)
        for place in snapshot.parts:
            [found] = await self._store.ledger.entries({SNAPSHOTS: place - 1}, 1)
            if not found or found[0].place != place:
                return False
            add_to(counters, found[0].content)
            await asyncio.sleep(0)
        self._awaits_replay = False
        if not await self._advance(counters, cursors):
            return False
        self.counters.replace(counters)
        self._build, self._cursors = snapshot.build, cursors
        return True

    async def _advance(self, counters: ItemCounters, cursors: list[int]) -> bool:
        """False if a delta is missing: this process fell behind a snapshot, or the store lost data."""
        while True:
            found = await self._store.ledger.entries(dict(zip(QUEUES, cursors, strict=True)))
            for share, entries in enumerate(found):
                for place, content in entries:
                    previous, delta = int.from_bytes(content[:8]), content[8:]
                    if previous != cursors[share]:
                        return False
                    if delta == WITHHELD:
                        self._awaits_replay = True
                    else:
                        add_to(counters, delta)
                    cursors[share] = place
                    self._unsaved += len(delta) + BYTES_PER_ENTRY
            if max(map(len, found)) < ENTRIES_PER_READ:
                return True

    async def forget_idle(self) -> None:
        async with self._turn:
            await asyncio.to_thread(self.counters.forget_idle)

    async def compact(self) -> None:
        """Once the deltas outweigh the counters, a new snapshot takes their place."""
        age = time.monotonic() - self._noted_at
        if not (self.is_sound and self.snapshot) or age < SNAPSHOT_SECONDS / 2:
            return
        if not self._is_trimmed:
            self._is_trimmed = True
            await self._store.ledger.trim(dict(zip(QUEUES, self.snapshot.cursors, strict=True)))
        if age > SNAPSHOT_SECONDS and self._unsaved > max(size_of(self.counters), LEAST_BYTES_SAVED):
            async with snapshot_lock(self._store) as is_held:
                await self.follow()
                if is_held and self.is_sound:
                    async with self._turn:
                        snapshot = replace(self.snapshot, cursors=list(self._cursors))
                        parts = await asyncio.to_thread(parts_of, self.counters)
                    await snapshot.save(self._store, parts)
