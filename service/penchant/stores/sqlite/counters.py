"""The items' counters in SQLite. The primary key is the revision, so following them is a range scan."""

import sqlite3
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from penchant.signals.counters import EMPTY, FIELDS, IDLE_LIMIT, NEWEST, OVERALL, merged
from penchant.stores.base import RECORDS_PER_PAGE, CounterPage, StoredCounters
from penchant.stores.sqlite.file import SqliteFile

RECORD = "SELECT record FROM counters WHERE namespace = ? AND item_id = ?"
CHANGED = f"""
    SELECT item_id, record, revision FROM counters
    WHERE namespace = ? AND revision > ? ORDER BY revision LIMIT {RECORDS_PER_PAGE}"""


class SqliteCounters(StoredCounters):
    def __init__(self, file: SqliteFile, namespace: str) -> None:
        self._file, self._namespace = file, namespace

    async def add(self, ids: Sequence[str], records: np.ndarray, writer: str, number: int) -> None:
        """A transaction that fails has changed nothing, so a repeat needs no check."""
        await self._file.write(partial(self._add, ids, records))

    def _add(self, ids: Sequence[str], records: np.ndarray, db: sqlite3.Connection) -> None:
        namespace = self._namespace
        stored = [db.execute(RECORD, (namespace, item_id)).fetchone() for item_id in ids]
        totals = merged(_records([row[0] if row else _bytes(EMPTY) for row in stored]), records)
        [last] = db.execute("SELECT max(revision) FROM counters WHERE namespace = ?", (namespace,)).fetchone()
        first = max(last or 0, time.time_ns() // 1000) + 1
        rows = [(namespace, first + at, item_id, _bytes(totals[at])) for at, item_id in enumerate(ids)]
        db.executemany("REPLACE INTO counters VALUES (?, ?, ?, ?)", rows)

    async def changed(self, revision: int) -> CounterPage:
        rows = self._file.read(CHANGED, (self._namespace, revision))
        ids, records, revisions = zip(*rows, strict=True) if rows else ((), (), (revision,))
        return CounterPage(list(ids), _records(records), revisions[-1])

    async def forget_idle(self) -> None:
        for (overall,) in self._file.read(RECORD, (self._namespace, OVERALL)):
            limit = _records([overall])[0, NEWEST] - IDLE_LIMIT
            while True:  # the idle ones are those that were written longest ago
                page = await self.changed(0)
                idle = np.flatnonzero(page.records[:, NEWEST] < limit)
                if not len(idle):
                    return
                rows = [(self._namespace, page.ids[at], page.revision) for at in idle]
                await self._file.write(partial(_forget, rows))

    async def clear(self) -> None:
        await self._file.write(
            lambda db: db.execute("DELETE FROM counters WHERE namespace = ?", (self._namespace,))
        )


def _forget(rows: list[tuple[str, str, int]], db: sqlite3.Connection) -> None:
    db.executemany("DELETE FROM counters WHERE namespace = ? AND item_id = ? AND +revision <= ?", rows)


def _bytes(record: np.ndarray) -> bytes:
    return record.astype("<f8", copy=False).tobytes()


def _records(stored: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(stored), "<f8").reshape(-1, FIELDS)
