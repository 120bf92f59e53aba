"""The ledger in SQLite, where a commit is a transaction."""

import sqlite3
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from functools import partial

from penchant.stores.ledger import (
    ENTRIES_PER_READ,
    MARKS_PER_READ,
    QUIET,
    SHARES,
    USERS_PER_PAGE,
    Commit,
    Ledger,
    Pending,
    QueueEntry,
    deltas_queue,
    marks_for,
    marks_queue,
)
from penchant.stores.sqlite.file import SqliteFile

QUEUE = "namespace = ?1 AND queue = ?2"
APPEND = f"""
    INSERT INTO queues SELECT ?1, ?2, max(coalesce(max(place), 0) + 1, ?3), ?4 FROM queues WHERE {QUEUE}
    RETURNING place"""
TRIM = f"DELETE FROM queues WHERE {QUEUE} AND place <= ?3"
SHARE = "namespace = ?1 AND share = ?2"
HEAD = f"SELECT head, held_until FROM shares WHERE {SHARE}"


class SqliteLedger(Ledger):
    def __init__(self, file: SqliteFile, namespace: str) -> None:
        self._file, self._namespace = file, namespace

    def marking(self, users: Iterable[str], kind: str, db: sqlite3.Connection) -> None:
        for share, content in marks_for(users, kind).items():
            self._append(marks_queue(share), content.encode(), db)

    async def mark(self, users: Iterable[str], kind: str = QUIET) -> None:
        await self._file.write(partial(self.marking, users, kind))

    async def oldest_marks(self) -> list[int | None]:
        return self._first_marks("min")

    async def newest_marks(self) -> list[int | None]:
        return self._first_marks("max")

    def _first_marks(self, end: str) -> list[int | None]:
        query = f"SELECT {end}(place) FROM queues WHERE {QUEUE}"
        return [
            self._file.read(query, (self._namespace, marks_queue(share)))[0][0] for share in range(SHARES)
        ]

    async def pending(self, share: int) -> Pending:
        [(head, held_until)] = self._file.read(HEAD, (self._namespace, share)) or [(0, 0)]
        [marks] = await self.entries({marks_queue(share): 0}, MARKS_PER_READ)
        return Pending(head, [] if held_until > time.time() else marks)

    async def states(self, share: int, users: Sequence[str]) -> list[bytes]:
        query = f"SELECT state FROM states WHERE {SHARE} AND user_id = ?3"
        found = (self._file.read(query, (self._namespace, share, user_id)) for user_id in users)
        return [rows[0][0] if rows else b"" for rows in found]

    async def all_states(self, share: int) -> AsyncIterator[Mapping[str, bytes]]:
        query = f"SELECT user_id, state FROM states WHERE {SHARE} AND user_id > ?3 ORDER BY 1 LIMIT ?4"
        rows = [("", b"")]
        while rows := self._file.read(query, (self._namespace, share, rows[-1][0], USERS_PER_PAGE)):
            yield dict(rows)

    async def commit(self, commit: Commit) -> int | None:
        return await self._file.write(partial(self._commit, commit))

    def _commit(self, commit: Commit, db: sqlite3.Connection) -> int | None:
        share = self._namespace, commit.share
        if (db.execute(HEAD, share).fetchone() or [0])[0] != commit.head:
            return None
        kept = [(*share, user_id, state) for user_id, state, _ in commit.users if state]
        db.executemany("REPLACE INTO states VALUES (?, ?, ?, ?)", kept)
        gone = [(*share, user_id) for user_id, state, _ in commit.users if not state]
        db.executemany(f"DELETE FROM states WHERE {SHARE} AND user_id = ?3", gone)
        db.execute(TRIM, (self._namespace, marks_queue(commit.share), commit.last_mark))
        head = self._append(deltas_queue(commit.share), commit.entry(), db, commit.head)
        held_until = commit.hold_seconds and time.time() + commit.hold_seconds
        db.execute("REPLACE INTO shares VALUES (?, ?, ?, ?)", (*share, head, held_until))
        return head

    async def append(self, queue: str, content: bytes) -> int:
        return await self._file.write(partial(self._append, queue, content))

    def _append(self, queue: str, content: bytes, db: sqlite3.Connection, after: int = 0) -> int:
        [(place,)] = db.execute(APPEND, (self._namespace, queue, max(time.time_ns(), after + 1), content))
        return place

    async def entries(self, after: Mapping[str, int], most: int = ENTRIES_PER_READ) -> list[list[QueueEntry]]:
        query = f"SELECT place, content FROM queues WHERE {QUEUE} AND place > ?3 ORDER BY place LIMIT ?4"
        found = (self._file.read(query, (self._namespace, *start, most)) for start in after.items())
        return [list(map(QueueEntry._make, rows)) for rows in found]

    async def trim(self, through: Mapping[str, int]) -> None:
        await self._file.write(
            lambda db: db.executemany(TRIM, [(self._namespace, *e) for e in through.items()])
        )
