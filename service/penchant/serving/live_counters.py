"""A worker's copy of the items' counters: the store's totals, and its own changes that are still unsent."""

import asyncio
import logging
import time
from contextlib import suppress
from weakref import WeakSet

import numpy as np

from penchant.errors import StoreUnavailable
from penchant.scoring.model import Model
from penchant.scoring.signal_reader import SignalReader
from penchant.signals.counters import EMPTY, ItemCounters, merged
from penchant.stores import Store
from penchant.stores.base import RECORDS_PER_PAGE
from penchant.stores.counting import (
    COUNTED,
    LOADING,
    LOADING_SECONDS,
    CounterChanges,
    CounterWriter,
    WrittenRows,
    recount,
)

log = logging.getLogger(__name__)


class LiveCounters:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._counters = ItemCounters()
        self._readers: WeakSet[SignalReader] = WeakSet()
        self._revision = 0
        self._count_name: str | None = None  # of the whole count that the copy goes on from
        self._unsent: dict[str, np.ndarray] = {}
        self._writer = CounterWriter(store)
        self._exchanging = asyncio.Lock()
        self._recount: asyncio.Task[None] | None = None
        self._recount_from = 0.0  # a pause after a failure

    def serve(self, model: Model) -> None:
        """Without a model that reads them, a worker adds to the counters but keeps no copy."""
        if model.signals:
            reader = model.signals.reader
            reader.counters, reader.attribution = self._counters, float(self._store.options.attribution)
            self._readers.add(reader)

    def add(self, rows: WrittenRows, sign: int = 1) -> None:
        changes = CounterChanges(self._store.options.attribution)
        changes.add(rows, sign)
        ids, records = changes.totals()
        if ids:
            self._unsent.update(zip(ids, self._with_unsent(ids, records), strict=True))
            if self._readers:
                self._counters.add(ids, records)

    def _with_unsent(self, ids: list[str], records: np.ndarray) -> np.ndarray:
        if self._unsent.keys().isdisjoint(ids):
            return records
        return merged(records, np.array([self._unsent.get(id_, EMPTY) for id_ in ids]))

    async def send(self) -> None:
        async with self._exchanging:
            await self._send()

    async def _send(self) -> None:
        if self._unsent:
            self._writer.queue(list(self._unsent), np.array(list(self._unsent.values())))
            self._unsent = {}
        await self._writer.send()

    async def follow(self, patience: float | None = 0.0) -> None:
        """patience: the seconds to wait for a recount, should the store need one."""
        if not self._readers:
            return
        await self._follow()
        if patience != 0 and self._count_name is None:
            if self._recount:
                await asyncio.wait([self._recount], timeout=patience)
                patience = 0 if not self._recount.done() else patience
            deadline = time.monotonic() + (LOADING_SECONDS if patience is None else patience)
            while await self._store.mark(COUNTED) == LOADING:  # another process is counting
                if time.monotonic() >= deadline:
                    break
                await asyncio.sleep(0.05)
            await self._follow()

    async def _follow(self) -> None:
        async with self._exchanging:
            await self._send()  # first, so that each change is in the totals or in `_unsent`, never both
            name = await self._store.mark(COUNTED)
            idle = not self._recount or self._recount.done()
            if name is None and idle and time.monotonic() > self._recount_from:
                self._recount = asyncio.create_task(self._recount_once())
            afresh = name not in (None, LOADING, self._count_name)
            counters, revision = (ItemCounters(), 0) if afresh else (self._counters, self._revision)
            while True:
                ids, records, revision = await self._store.counters.changed(revision)
                if ids:
                    counters.put(ids, records if afresh else self._with_unsent(ids, records))
                if len(ids) < RECORDS_PER_PAGE:
                    break
                await asyncio.sleep(0)
            self._revision = revision
            if afresh:
                if self._unsent:
                    counters.add(list(self._unsent), np.array(list(self._unsent.values())))
                self._counters, self._count_name = counters, name
                for reader in self._readers:
                    reader.counters = counters

    async def _recount_once(self) -> None:
        """For a store that an earlier release wrote, or whose load was cut short. One worker does it."""
        try:
            taken = await self._store.set_mark(COUNTED, LOADING, LOADING_SECONDS, replace=False)
            if not taken and (items := await recount(self._store)):
                log.info("counted the stored events and impressions of %d items", items)
        except StoreUnavailable as error:
            log.warning("the items' counters could not be rebuilt: %s", error)
            self._recount_from = time.monotonic() + LOADING_SECONDS

    async def forget_idle(self) -> None:
        await asyncio.to_thread(self._counters.forget_idle)
        await self._store.counters.forget_idle()

    async def close(self) -> None:
        if self._recount:
            self._recount.cancel()
            await asyncio.wait([self._recount])
        with suppress(StoreUnavailable):
            await self.send()
