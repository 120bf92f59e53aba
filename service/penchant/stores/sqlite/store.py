"""Histories in an SQLite file. The primary key is the history order, so a read is one short range scan."""

import sqlite3
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path

import orjson

from penchant.history import DELETED, MOST_ATTRIBUTES, Event, HistoryRule, Item
from penchant.stores.base import (
    APPEND_HORIZON_MS,
    BYTES_PER_PAGE,
    ITEMS_PER_PAGE,
    Cursor,
    Store,
    StoreOptions,
    stamped,
    too_many_attributes,
)
from penchant.stores.sqlite.file import SqliteFile

EVENTS_PER_BATCH = 20_000
IDLE_USERS_PER_BATCH = 200  # few enough that other writes find gaps between the transactions
IDLE_BATCHES_PER_CALL = 500

USER = "namespace = ?1 AND user_id = ?2"
NEWEST = f"""
    SELECT timestamp, item_id, behavior FROM events WHERE {USER}
    ORDER BY timestamp DESC, item_id DESC, behavior DESC LIMIT ?3"""
# One JSON row, because sqlite3 releases and retakes the GIL for every row.
HISTORY = f"SELECT json_group_array(item_id) FROM ({NEWEST})"
FILTERED_HISTORY = f"""
    SELECT json_group_array(item_id) FROM (
        SELECT item_id FROM ({NEWEST})
        WHERE behavior = '' OR behavior IN (SELECT value FROM json_each(?4)) LIMIT ?5)"""
EVENTS = f"SELECT json_group_array(json_array(timestamp, item_id, behavior)) FROM ({NEWEST})"
LAST_AHEAD = f"SELECT max(timestamp) FROM events WHERE {USER} AND timestamp BETWEEN ?3 AND ?4"
TRIM = f"""
    DELETE FROM events WHERE {USER} AND (timestamp, item_id, behavior) <= (
        {NEWEST.replace("LIMIT ?3", "LIMIT 1 OFFSET ?3")})"""
IDLE = f"SELECT user_id FROM users WHERE namespace = ? AND written_at < ? LIMIT {IDLE_USERS_PER_BATCH}"
EVENTS_AFTER = f"""
    SELECT user_id, timestamp, item_id, behavior FROM events
    WHERE namespace = ? AND (user_id, timestamp, item_id, behavior) > (?, ?, ?, ?)
    ORDER BY user_id, timestamp, item_id, behavior LIMIT {EVENTS_PER_BATCH}"""
CHANGED_ITEMS = f"""
    SELECT item_id, attributes, available, revision FROM items
    WHERE namespace = ? AND revision > ? ORDER BY revision LIMIT {ITEMS_PER_PAGE}"""


class SqliteStore(Store):
    def __init__(self, path: Path, options: StoreOptions) -> None:
        path = path.absolute()
        self.description = f"sqlite:///{path}"
        self.options = options
        self._namespace = options.namespace
        self._file = SqliteFile(path)

    async def history(self, user_id: str, rule: HistoryRule) -> list[str]:
        look_back = self.options.look_back
        if rule.behaviors is None:
            rows = self._file.read(HISTORY, (self._namespace, user_id, min(rule.length, look_back)))
        else:
            kept = orjson.dumps(rule.behaviors).decode()
            rows = self._file.read(FILTERED_HISTORY, (self._namespace, user_id, look_back, kept, rule.length))
        return orjson.loads(rows[0][0])[::-1]

    async def events(self, user_id: str, limit: int | None = None) -> list[Event]:
        count = self.options.look_back if limit is None else max(limit, 0)
        [(newest,)] = self._file.read(EVENTS, (self._namespace, user_id, count))
        return [Event(user_id, *row) for row in reversed(orjson.loads(newest))]

    async def add(self, events: Sequence[Event]) -> None:
        await self._file.write(partial(self._insert, events))

    async def append(self, events: Sequence[Event]) -> None:
        await self._file.write(partial(self._append, events))

    def _append(self, events: Sequence[Event], db: sqlite3.Connection) -> None:
        now, firsts = time.time_ns() // 1_000_000, {}
        for user_id in {event.user_id for event in events}:
            [last] = db.execute(
                LAST_AHEAD, (self._namespace, user_id, now, now + APPEND_HORIZON_MS)
            ).fetchone()
            firsts[user_id] = now if last is None else last + 1
        self._insert(stamped(events, firsts), db)

    def _insert(self, events: Sequence[Event], db: sqlite3.Connection) -> None:
        namespace, now = self._namespace, time.time()
        users = sorted({event[0] for event in events})
        rows = [(namespace, *event) for event in sorted(events)]  # in key order, each page is written once
        db.executemany("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?)", rows)
        db.executemany("REPLACE INTO users VALUES (?, ?, ?)", [(namespace, user, now) for user in users])
        if keep := self.options.keep_events:
            db.executemany(TRIM, [(namespace, user, keep) for user in users])

    async def delete_user(self, user_id: str) -> None:
        await self._file.write(partial(self._delete, [user_id]))

    def _delete(self, users: list[str], db: sqlite3.Connection) -> None:
        for table in ("events", "users"):
            db.executemany(f"DELETE FROM {table} WHERE {USER}", [(self._namespace, user) for user in users])

    async def put_items(self, items: Sequence[Item]) -> None:
        await self._file.write(partial(self._merge, items))

    def _merge(self, items: Sequence[Item], db: sqlite3.Connection) -> None:
        namespace = self._namespace
        [newest] = db.execute("SELECT max(revision) FROM items WHERE namespace = ?", (namespace,)).fetchone()
        first_revision = max(newest or 0, time.time_ns() // 1000) + 1
        for revision, item in enumerate(items, first_revision):
            key = (namespace, item.item_id)
            stored = db.execute(
                "SELECT attributes, available FROM items WHERE namespace = ? AND item_id = ?", key
            ).fetchone()
            text, available = stored or ("{}", None)
            before = orjson.loads(text)
            if item.is_deletion or before.get(DELETED):
                before, available = {DELETED: False}, True
            after = {**before, **item.attributes}
            if len(after) > max(MOST_ATTRIBUTES, len(before), len(item.attributes)):
                raise too_many_attributes(item.item_id)
            merged = (orjson.dumps(after).decode(), available if item.available is None else item.available)
            if merged != stored:
                db.execute("REPLACE INTO items VALUES (?, ?, ?, ?, ?)", (*key, *merged, revision))

    async def item(self, item_id: str) -> Item | None:
        query = "SELECT attributes, available FROM items WHERE namespace = ? AND item_id = ?"
        return next(
            (_item(item_id, *row) for row in self._file.read(query, (self._namespace, item_id))), None
        )

    async def changed_items(self, cursor: Cursor | None) -> tuple[list[Item], Cursor]:
        await self._file.check_in_place()
        still_stored = "SELECT 1 FROM items WHERE namespace = ? AND revision >= ? AND item_id = ?"
        if cursor is None or not self._file.read(still_stored, (self._namespace, *cursor)):
            cursor = Cursor()
        items, size = [], 0
        with self._file.rows(CHANGED_ITEMS, (self._namespace, cursor.revision)) as rows:
            for item_id, attributes, available, revision in rows:
                items.append(_item(item_id, attributes, available))
                cursor = Cursor(revision, item_id)
                if (size := size + len(attributes)) >= BYTES_PER_PAGE:
                    break
        return items, cursor

    async def sample_users(self, limit: int) -> list[str]:
        query = "SELECT user_id FROM users WHERE namespace = ? ORDER BY user_id LIMIT ?"
        return [user for (user,) in self._file.read(query, (self._namespace, limit))]

    async def ping(self) -> None:
        await self.sample_users(1)

    async def expire(self) -> None:
        if self.options.expire_idle_seconds is None:
            return
        idle = (self._namespace, time.time() - self.options.expire_idle_seconds)
        for _ in range(IDLE_BATCHES_PER_CALL):
            if not self._file.read(IDLE, idle):
                return
            # Chosen again under the write lock, in case one of them has just come back.
            await self._file.write(lambda db: self._delete([user for (user,) in db.execute(IDLE, idle)], db))

    async def all_events(self) -> AsyncIterator[list[Event]]:
        last = Event("", -(2**63), "")
        while batch := [Event(*row) for row in self._file.read(EVENTS_AFTER, (self._namespace, *last))]:
            last = batch[-1]
            yield batch

    async def close(self) -> None:
        await self._file.close()


def _item(item_id: str, attributes: str, available: int | None) -> Item:
    return Item(item_id, orjson.loads(attributes), None if available is None else bool(available))
