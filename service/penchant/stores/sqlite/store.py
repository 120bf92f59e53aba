"""Histories in an SQLite file. The primary key is the history order, so a read is one short range scan."""

import math
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path

import orjson

from penchant.records.history import DELETED, MOST_ATTRIBUTES, Activity, Event, HistoryRule, Impression, Item
from penchant.stores.base import (
    APPEND_HORIZON_MS,
    BYTES_PER_PAGE,
    DELETIONS_PER_PAGE,
    ITEMS_PER_PAGE,
    MOST_ROWS_RECOUNTED,
    Cursor,
    Store,
    StoreOptions,
    stamped,
    too_many_attributes,
)
from penchant.stores.sqlite.counters import SqliteCounters
from penchant.stores.sqlite.file import SqliteFile
from penchant.stores.writes import (
    MOST_EARLIER_ROWS,
    Row,
    UserWrite,
    Written,
    all_added,
    by_user,
    page_of,
    page_text,
)

EVENTS_PER_BATCH = 20_000
IMPRESSIONS_PER_BATCH = 2000
USERS_PER_BATCH = 100
IDLE_USERS_PER_BATCH = 200  # few enough that other writes find gaps between the transactions
IDLE_BATCHES_PER_CALL = 500

OF_PAGES = ("shown", "impressions")  # tables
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
ACTIVITY = f"""
    SELECT * FROM
        (SELECT json_group_array(item_id), json_group_array(behavior), json_group_array(timestamp)
            FROM ({NEWEST})),
        (SELECT json_group_array(item_id), json_group_array(timestamp) FROM (
            SELECT item_id, timestamp FROM shown WHERE {USER}
            ORDER BY timestamp DESC, item_id DESC LIMIT ?4))"""
NEAR = f"{USER} AND timestamp BETWEEN ?3 AND ?4 ORDER BY timestamp DESC LIMIT {MOST_EARLIER_ROWS}"
EARLIER = f"""
    SELECT json_group_array(json_array(item_id, timestamp, is_event)) FROM (
        SELECT * FROM (SELECT item_id, timestamp, 1 AS is_event FROM events WHERE {NEAR}) UNION ALL
        SELECT * FROM (SELECT item_id, timestamp, 0 FROM shown WHERE {NEAR}))
    WHERE item_id IN (SELECT value FROM json_each(?5))"""
PAGES_AT = f"SELECT page FROM impressions WHERE {USER} AND timestamp = ?3"
PAGES_AFTER = f"""
    SELECT timestamp, rowid, user_id, page FROM impressions
    WHERE namespace = ?1 AND timestamp >= ?2 AND (timestamp > ?2 OR rowid > ?3)
    ORDER BY timestamp, rowid LIMIT {IMPRESSIONS_PER_BATCH}"""
OLD_PAGES = f"""
    SELECT user_id FROM impressions WHERE namespace = ? AND timestamp < ? LIMIT {IDLE_USERS_PER_BATCH}"""
USERS_AFTER = f"""
    SELECT user_id FROM users WHERE namespace = ?1 AND user_id > ?2 UNION
    SELECT user_id FROM impressions WHERE namespace = ?1 AND user_id > ?2
    ORDER BY 1 LIMIT {USERS_PER_BATCH}"""
MARK = "SELECT value FROM marks WHERE namespace = ? AND name = ? AND coalesce(lapses_at > ?, 1)"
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
        self.counters = SqliteCounters(self._file, options.namespace)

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

    async def activity(self, user_id: str, events: int, shown: int) -> tuple[list[str], Activity]:
        [columns] = self._file.read(ACTIVITY, (self._namespace, user_id, events, shown))
        items, *rest = (orjson.loads(column)[::-1] for column in columns)
        return items, Activity(*rest)

    async def impressions_at(self, moments: Sequence[tuple[str, int]]) -> list[list[Impression]]:
        return [
            [page_of(user_id, text) for (text,) in self._file.read(PAGES_AT, (self._namespace, user_id, at))]
            for user_id, at in moments
        ]

    async def add(self, events: Sequence[Event], impressions: Sequence[Impression] = ()) -> list[Written]:
        return await self._file.write(partial(self._insert, events, self.options.unexpired(impressions)))

    async def append(self, events: Sequence[Event]) -> list[Written]:
        return await self._file.write(partial(self._append, events))

    def _append(self, events: Sequence[Event], db: sqlite3.Connection) -> list[Written]:
        now, firsts = time.time_ns() // 1_000_000, {}
        for user_id in {event.user_id for event in events}:
            [last] = db.execute(
                LAST_AHEAD, (self._namespace, user_id, now, now + APPEND_HORIZON_MS)
            ).fetchone()
            firsts[user_id] = now if last is None else last + 1
        return self._insert(stamped(events, firsts), (), db)

    def _insert(
        self, events: Sequence[Event], impressions: Sequence[Impression], db: sqlite3.Connection
    ) -> list[Written]:
        written = [self._insert_own(write, db) for write in by_user(events, impressions)]
        return [each for each in written if each.added]

    def _insert_own(self, write: UserWrite, db: sqlite3.Connection) -> Written:
        user, reach = (self._namespace, write.user_id), self.options.reach
        items = orjson.dumps(list(write.items())).decode()
        [near] = db.execute(EARLIER, (*user, write.first - reach, write.last + reach, items)).fetchone()
        earlier: list[Row] = list(map(tuple, orjson.loads(near)))
        changed, oldest = False, None
        for page in write.impressions:
            rows = [(*user, page.timestamp, item) for item in page.items]
            if db.executemany("INSERT OR IGNORE INTO shown VALUES (?, ?, ?, ?)", rows).rowcount:
                db.execute("INSERT INTO impressions VALUES (?, ?, ?, ?)", (*user, page[1], page_text(page)))
                changed = True
        if write.events:
            acts = [(user[0], *event[:4]) for event in write.events]
            changed |= (
                db.executemany("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?)", acts).rowcount > 0
            )
            oldest = self._retain(write.user_id, db)
        return write.outcome(earlier, oldest) if changed else Written(write.user_id, (), ())

    def _retain(self, user_id: str, db: sqlite3.Connection) -> int | None:
        """What follows a write of events. Returns the oldest timestamp that is left, if any event went."""
        user, keep = (self._namespace, user_id), self.options.keep_events
        db.execute("REPLACE INTO users VALUES (?, ?, ?)", (*user, time.time()))
        if keep and db.execute(TRIM, (*user, keep)).rowcount:
            return db.execute(f"SELECT min(timestamp) FROM events WHERE {USER}", user).fetchone()[0]
        return None

    async def merge_users(self, source: str, target: str) -> None:
        def move(db: sqlite3.Connection) -> None:
            for table in ("events", *OF_PAGES):
                query = f"UPDATE OR REPLACE {table} SET user_id = ?3 WHERE {USER}"
                if db.execute(query, (self._namespace, source, target)).rowcount and table == "events":
                    self._retain(target, db)
            self._delete(("users",), [source], db)

        await self._file.write(move)

    async def delete_user(self, user_id: str, before: int | None = None) -> None:
        def delete(db: sqlite3.Connection) -> None:
            self._drop_before(("events", *OF_PAGES), math.inf if before is None else before, [user_id], db)
            if not db.execute(NEWEST, (self._namespace, user_id, 1)).fetchall():
                self._delete(("users",), [user_id], db)

        await self._file.write(delete)

    def _delete(self, tables: Sequence[str], users: list[str], db: sqlite3.Connection) -> None:
        for table in tables:
            db.executemany(f"DELETE FROM {table} WHERE {USER}", [(self._namespace, user) for user in users])

    async def add_deletions(self, deletions: Sequence[str]) -> None:
        query = """INSERT INTO deletions
            SELECT ?1, coalesce(max(place) + 1, 0), ?2 FROM deletions WHERE namespace = ?1"""
        await self._file.write(lambda db: db.executemany(query, [(self._namespace, d) for d in deletions]))

    async def deletions(self, start: int) -> list[str]:
        query = "SELECT deletion FROM deletions WHERE namespace = ? AND place >= ? ORDER BY place LIMIT ?"
        return [text for (text,) in self._file.read(query, (self._namespace, start, DELETIONS_PER_PAGE))]

    async def mark(self, name: str) -> str | None:
        rows = self._file.read(MARK, (self._namespace, name, time.time()))
        return rows[0][0] if rows else None

    async def set_mark(
        self, name: str, value: str, seconds: float | None = None, *, replace: bool = True
    ) -> str | None:
        def change(db: sqlite3.Connection) -> str | None:
            now = time.time()
            before = db.execute(MARK, (self._namespace, name, now)).fetchone()
            if replace or not before:
                row = (self._namespace, name, value, seconds and now + seconds)
                db.execute("REPLACE INTO marks VALUES (?, ?, ?, ?)", row)
            return before and before[0]

        return await self._file.write(change)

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

    async def all_users(self) -> AsyncIterator[list[str]]:
        query = "SELECT user_id FROM users WHERE namespace = ? AND user_id > ? ORDER BY user_id LIMIT ?"
        users = [""]
        while users := [
            user for (user,) in self._file.read(query, (self._namespace, users[-1], EVENTS_PER_BATCH))
        ]:
            yield users

    async def ping(self) -> None:
        await self.sample_users(1)

    async def expire(self) -> None:
        if (seconds := self.options.expire_idle_seconds) is not None:
            await self._sweep(IDLE, time.time() - seconds, partial(self._delete, ("events", "users")))
        if (oldest := self.options.oldest_impression()) is not None:
            await self._sweep(OLD_PAGES, oldest, partial(self._drop_before, OF_PAGES, oldest))

    async def _sweep(
        self, users: str, limit: float, drop: Callable[[list[str], sqlite3.Connection], None]
    ) -> None:
        values = (self._namespace, limit)
        for _ in range(IDLE_BATCHES_PER_CALL):
            if not self._file.read(users, values):
                return
            # Chosen again under the write lock, in case one of them has just come back.
            await self._file.write(lambda db: drop([user for (user,) in db.execute(users, values)], db))

    def _drop_before(
        self, tables: Sequence[str], before: float, users: list[str], db: sqlite3.Connection
    ) -> None:
        rows = [(self._namespace, user, before) for user in users]
        for table in tables:
            db.executemany(f"DELETE FROM {table} WHERE {USER} AND timestamp < ?3", rows)

    async def all_events(self) -> AsyncIterator[list[Event]]:
        last = Event("", -(2**63), "")
        while batch := [Event(*row) for row in self._file.read(EVENTS_AFTER, (self._namespace, *last[:4]))]:
            last = batch[-1]
            yield batch

    async def all_impressions(self, since: int) -> AsyncIterator[list[tuple[str, str]]]:
        last = (since, 0)
        while rows := self._file.read(PAGES_AFTER, (self._namespace, *last)):
            last = rows[-1][:2]
            yield [row[2:] for row in rows]

    async def all_rows(self) -> AsyncIterator[list[Written]]:
        last = ""
        while users := self._file.read(USERS_AFTER, (self._namespace, last)):
            [last], most = users[-1], MOST_ROWS_RECOUNTED
            yield [all_added(user, *await self.activity(user, most, most)) for (user,) in users]

    async def close(self) -> None:
        await self._file.close()


def _item(item_id: str, attributes: str, available: int | None) -> Item:
    return Item(item_id, orjson.loads(attributes), None if available is None else bool(available))
