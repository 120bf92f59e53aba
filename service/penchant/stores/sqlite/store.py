"""Histories in an SQLite file. The primary key is the history order, so a read is one short range scan."""

import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path

from penchant.records.history import Event, Impression, Item
from penchant.records.timestamps import now_ms
from penchant.stores.base import (
    APPEND_HORIZON_MS,
    DELETIONS_PER_PAGE,
    MOST_ROWS_COUNTED,
    Cursor,
    Merge,
    Store,
    StoreOptions,
    stamped,
)
from penchant.stores.encoding import (
    StoredRows,
    event_facts,
    event_of,
    event_with,
    page_bytes,
    page_of,
    page_text,
)
from penchant.stores.ledger import LIVE, QUIET
from penchant.stores.sqlite.catalogue import SqliteCatalogue
from penchant.stores.sqlite.file import SqliteFile
from penchant.stores.sqlite.ledger import SqliteLedger

EVENTS_PER_BATCH = 20_000
IMPRESSIONS_PER_BATCH = 2000
IDLE_USERS_PER_BATCH = 200  # few enough that other writes find gaps between the transactions
IDLE_BATCHES_PER_CALL = 500

USER = "namespace = ?1 AND user_id = ?2"
NEWEST = f"FROM events WHERE {USER} ORDER BY timestamp DESC, item_id DESC, behavior DESC"
# One row, because sqlite3 releases and retakes the GIL for every row. Its text functions stop at a NUL.
EVENTS = f"""
    SELECT CAST(group_concat(item_id || x'fe' || behavior || x'fe' || timestamp || facts, x'ff') AS BLOB)
    FROM (SELECT * {NEWEST} LIMIT ?3)"""
PAGE = "CAST(page AS BLOB)"  # one of format 1 is text
PAGES = f"SELECT {PAGE} FROM impressions WHERE {USER}"
ADD_EVENT = """
    INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET facts = excluded.facts WHERE excluded.facts > facts"""
SAME_PAGE = f"{USER} AND timestamp = ?3 AND {PAGE} = ?4"
ADD_PAGE = f"""
    INSERT INTO impressions SELECT ?1, ?2, ?3, ?4
    WHERE NOT EXISTS (SELECT 1 FROM impressions WHERE {SAME_PAGE})"""
PAGES_AFTER = f"""
    SELECT timestamp, rowid, user_id, {PAGE} FROM impressions
    WHERE namespace = ?1 AND timestamp >= ?2 AND (timestamp > ?2 OR rowid > ?3)
    ORDER BY timestamp, rowid LIMIT {IMPRESSIONS_PER_BATCH}"""
OLD_PAGES = f"""
    SELECT user_id FROM impressions WHERE namespace = ? AND timestamp < ? LIMIT {IDLE_USERS_PER_BATCH}"""
NOTE = "SELECT value FROM notes WHERE namespace = ? AND name = ? AND coalesce(lapses_at > ?, 1)"
MERGES = "SELECT session, account, timestamp FROM merges WHERE namespace = ?"
DELETION_COUNT = "SELECT coalesce(max(place) + 1, 0) FROM deletions WHERE namespace = ?1"
LAST_AHEAD = f"SELECT max(timestamp) FROM events WHERE {USER} AND timestamp BETWEEN ?3 AND ?4"
TRIM = f"""
    DELETE FROM events WHERE {USER} AND (timestamp, item_id, behavior) <= (
        SELECT timestamp, item_id, behavior {NEWEST} LIMIT 1 OFFSET ?3)"""
IDLE = f"SELECT user_id FROM users WHERE namespace = ? AND written_at < ? LIMIT {IDLE_USERS_PER_BATCH}"
EVENTS_AFTER = f"""
    SELECT user_id, timestamp, item_id, behavior, facts FROM events
    WHERE namespace = ? AND (user_id, timestamp, item_id, behavior) > (?, ?, ?, ?)
    ORDER BY user_id, timestamp, item_id, behavior LIMIT {EVENTS_PER_BATCH}"""


class SqliteStore(Store):
    ledger: SqliteLedger

    def __init__(self, path: Path, options: StoreOptions) -> None:
        path = path.absolute()
        self.description = f"sqlite:///{path}"
        self.options = options
        self._namespace = options.namespace
        self._file = SqliteFile(path)
        self._catalogue = SqliteCatalogue(self._file, options.namespace)
        self.ledger = SqliteLedger(self._file, options.namespace)

    async def newest(self, user_id: str, events: int, pages: int) -> StoredRows:
        user = self._namespace, user_id
        [(newest_first,)] = self._file.read(EVENTS, (*user, events))
        members = (newest_first or b"").replace(b"\xfe", b"\0").split(b"\xff")
        found = self._file.read(f"{PAGES} ORDER BY timestamp DESC LIMIT ?3", (*user, pages)) if pages else []
        return StoredRows(b"\xff".join(reversed(members)), [page for (page,) in reversed(found)])

    async def whole(self, users: Sequence[str]) -> list[StoredRows]:
        return [await self.newest(user_id, MOST_ROWS_COUNTED, MOST_ROWS_COUNTED) for user_id in users]

    async def pages_at(self, user_id: str, timestamp: int) -> list[bytes]:
        found = self._file.read(f"{PAGES} AND timestamp = ?3", (self._namespace, user_id, timestamp))
        return [page for (page,) in found]

    async def add(
        self, events: Sequence[Event], impressions: Sequence[Impression] = (), kind: str = LIVE
    ) -> int | None:
        return await self._file.write(
            partial(self._insert, events, self.options.unexpired(impressions), kind)
        )

    async def append(self, events: Sequence[Event]) -> None:
        await self._file.write(partial(self._append, events))

    def _append(self, events: Sequence[Event], db: sqlite3.Connection) -> None:
        now, firsts = now_ms(), {}
        for user_id in {event.user_id for event in events}:
            [last] = db.execute(
                LAST_AHEAD, (self._namespace, user_id, now, now + APPEND_HORIZON_MS)
            ).fetchone()
            firsts[user_id] = now if last is None else last + 1
        self._insert(stamped(events, firsts), (), LIVE, db)

    def _insert(
        self, events: Sequence[Event], pages: Sequence[Impression], kind: str, db: sqlite3.Connection
    ) -> int:
        namespace, active, now = self._namespace, {event[0] for event in events}, time.time()
        db.executemany(ADD_EVENT, [(namespace, *event[:4], event_facts(event)) for event in events])
        db.executemany(ADD_PAGE, [(namespace, *page[:2], page_bytes(page)) for page in pages])
        db.executemany("REPLACE INTO users VALUES (?, ?, ?)", [(namespace, id_, now) for id_ in active])
        if keep := self.options.keep_events:
            db.executemany(TRIM, [(namespace, user_id, keep) for user_id in active])
        self.ledger.marking(active.union(page.user_id for page in pages), kind, db)
        return db.execute(DELETION_COUNT, (namespace,)).fetchone()[0]

    async def remove(self, user_id: str, events: Sequence[bytes], pages: Sequence[bytes]) -> None:
        def change(db: sqlite3.Connection) -> None:
            user = self._namespace, user_id
            query = f"DELETE FROM events WHERE {USER} AND (timestamp, item_id, behavior) = (?3, ?4, ?5)"
            db.executemany(query, [(user[0], *event_of(user_id, member)[:4]) for member in events])
            rows = [(*user, page_of(user_id, page).timestamp, page) for page in pages]
            db.executemany(f"DELETE FROM impressions WHERE {SAME_PAGE}", rows)
            db.execute(f"DELETE FROM users WHERE {USER} AND NOT EXISTS (SELECT 1 {NEWEST})", user)
            self.ledger.marking([user_id], QUIET, db)

        await self._file.write(change)

    async def delete_user(self, user_id: str) -> None:
        await self._file.write(partial(self._delete, ("events", "users", "impressions"), "1", [user_id]))

    def _delete(
        self, tables: Sequence[str], condition: str, users: list[str], db: sqlite3.Connection
    ) -> None:
        rows = [(self._namespace, user_id) for user_id in users]
        for table in tables:
            db.executemany(f"DELETE FROM {table} WHERE {USER} AND {condition}", rows)
        self.ledger.marking(users, QUIET, db)

    async def _write_each(self, query: str, rows: Sequence[Sequence[object]]) -> None:
        await self._file.write(lambda db: db.executemany(query, [(self._namespace, *row) for row in rows]))

    async def add_merges(self, merges: Sequence[Merge]) -> None:
        await self._write_each("INSERT OR IGNORE INTO merges VALUES (?, ?, ?, ?)", merges)

    async def drop_merges(self, merges: Sequence[Merge]) -> None:
        query = "DELETE FROM merges WHERE (namespace, session, account, timestamp) = (?, ?, ?, ?)"
        await self._write_each(query, merges)

    async def merges_of(self, sessions: Sequence[str]) -> list[Merge]:
        found = (self._file.read(f"{MERGES} AND session = ?", (self._namespace, id_)) for id_ in sessions)
        return [Merge(*row) for rows in found for row in rows]

    async def merges_into(self, account: str) -> list[Merge]:
        return [
            Merge(*row) for row in self._file.read(f"{MERGES} AND account = ?", (self._namespace, account))
        ]

    async def add_deletions(self, deletions: Sequence[str]) -> None:
        query = f"INSERT INTO deletions VALUES (?1, ({DELETION_COUNT}), ?2)"
        await self._write_each(query, [(deletion,) for deletion in deletions])

    async def deletions(self, start: int) -> list[str]:
        query = "SELECT deletion FROM deletions WHERE namespace = ? AND place >= ? ORDER BY place LIMIT ?"
        return [text for (text,) in self._file.read(query, (self._namespace, start, DELETIONS_PER_PAGE))]

    async def notes(self, *names: str) -> list[str | None]:
        found = (self._file.read(NOTE, (self._namespace, name, time.time())) for name in names)
        return [rows[0][0] if rows else None for rows in found]

    async def set_note(
        self, name: str, value: str, seconds: float | None = None, *, replace: bool = True
    ) -> str | None:
        def change(db: sqlite3.Connection) -> str | None:
            now = time.time()
            before = db.execute(NOTE, (self._namespace, name, now)).fetchone()
            if replace or not before:
                row = (self._namespace, name, value, seconds and now + seconds)
                db.execute("REPLACE INTO notes VALUES (?, ?, ?, ?)", row)
            return before and before[0]

        return await self._file.write(change)

    async def put_items(self, items: Sequence[Item]) -> list[str]:
        return await self._catalogue.put(items)

    async def item(self, item_id: str) -> Item | None:
        return await self._catalogue.get(item_id)

    async def changed_items(self, cursor: Cursor | None) -> tuple[list[Item], Cursor]:
        return await self._catalogue.changes(cursor or Cursor())

    async def sample_users(self, limit: int) -> list[str]:
        return self._users_after("users", "", limit)

    async def all_users(self, *, with_pages_alone: bool = False) -> AsyncIterator[list[str]]:
        for table in ("users", "impressions") if with_pages_alone else ("users",):
            users = [""]
            while users := self._users_after(table, users[-1], IMPRESSIONS_PER_BATCH):
                yield users

    def _users_after(self, table: str, last: str, limit: int) -> list[str]:
        query = f"SELECT DISTINCT user_id FROM {table} WHERE namespace = ? AND user_id > ? ORDER BY 1 LIMIT ?"
        return [user_id for (user_id,) in self._file.read(query, (self._namespace, last, limit))]

    async def ping(self) -> None:
        await self.sample_users(1)

    async def expire(self) -> None:
        if (seconds := self.options.expire_idle_seconds) is not None:
            await self._drop(IDLE, time.time() - seconds, partial(self._delete, ("events", "users"), "1"))
        if (oldest := self.options.oldest_impression()) is not None:
            await self._drop(
                OLD_PAGES, oldest, partial(self._delete, ["impressions"], f"timestamp < {oldest}")
            )

    async def _drop(
        self, users: str, limit: float, drop: Callable[[list[str], sqlite3.Connection], None]
    ) -> None:
        values = (self._namespace, limit)
        for _ in range(IDLE_BATCHES_PER_CALL):
            if not self._file.read(users, values):
                return
            # Chosen again under the write lock, in case one of them has just come back.
            await self._file.write(lambda db: drop([user for (user,) in db.execute(users, values)], db))

    async def all_events(self) -> AsyncIterator[list[Event]]:
        last = ("", -(2**63), "", "")
        while rows := self._file.read(EVENTS_AFTER, (self._namespace, *last)):
            last = rows[-1][:4]
            yield [event_with(*row) for row in rows]

    async def all_impressions(self, since: int) -> AsyncIterator[list[tuple[str, str]]]:
        last = (since, 0)
        while rows := self._file.read(PAGES_AFTER, (self._namespace, *last)):
            last = rows[-1][:2]
            yield [(user_id, page_text(page_of(user_id, page))) for _, _, user_id, page in rows]

    async def close(self) -> None:
        await self._file.close()
