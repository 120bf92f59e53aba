"""An SQLite file that several processes share: its format, quick reads, and writes off the event loop."""

import asyncio
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from penchant.errors import StoreUnavailable, UserError

APPLICATION_ID = int.from_bytes(b"Pnch")
FORMAT_VERSION = 1
LOCK_WAIT_SECONDS = 5.0

SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS events (
    namespace TEXT, user_id TEXT, timestamp INTEGER, item_id TEXT, behavior TEXT,
    PRIMARY KEY (namespace, user_id, timestamp, item_id, behavior)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS users (
    namespace TEXT, user_id TEXT, written_at REAL NOT NULL,
    PRIMARY KEY (namespace, user_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS idle_users ON users (namespace, written_at);
CREATE TABLE IF NOT EXISTS items (
    namespace TEXT, item_id TEXT, attributes TEXT NOT NULL, available INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    PRIMARY KEY (namespace, item_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS changed_items ON items (namespace, revision);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

REMEDIES = {
    sqlite3.SQLITE_FULL: "Free some disk space",
    sqlite3.SQLITE_IOERR: "Check that the disk is not full or failing",
    sqlite3.SQLITE_BUSY: "Another program is holding its write lock",
    sqlite3.SQLITE_READONLY: "Make the file and its folder writable",
    sqlite3.SQLITE_CANTOPEN: "Check that its folder exists and is writable",
    sqlite3.SQLITE_NOTADB: "Name another file",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup",
}

Change = Callable[[sqlite3.Connection], object]


class SqliteFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._writer = self._connect()
            self._prepare()
            self._reader = self._connect()
        except sqlite3.Error as error:
            raise UserError(f"cannot open the store {path}: {_explain(error)}") from None
        self._waiting: deque[tuple[Change, Future[None]]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="penchant-sqlite")

    def read(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """On the caller's thread: a reader never waits for a writer, and takes less than a thread hop."""
        try:
            return self._reader.execute(query, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            raise StoreUnavailable(f"cannot read the store {self._path}: {_explain(error)}") from None

    async def write(self, change: Change) -> None:
        """Returns when `change` is on disk."""
        done: Future[None] = Future()
        self._waiting.append((change, done))
        self._thread.submit(self._commit_waiting)
        await asyncio.wrap_future(done)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        self._reader.close()
        self._writer.close()

    def _commit_waiting(self) -> None:
        """Changes that arrived during the last commit share the next, and so one flush of the disk."""
        group = [self._waiting.popleft() for _ in range(len(self._waiting))]
        self._commit([(change, done) for change, done in group if done.set_running_or_notify_cancel()])

    def _commit(self, group: list[tuple[Change, Future[None]]]) -> None:
        if not group:
            return
        try:
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                for change, _ in group:
                    change(self._writer)
        except sqlite3.DatabaseError as error:
            message = f"cannot write to the store {self._path}: {_explain(error)}"
            for _, done in group:
                done.set_exception(StoreUnavailable(message))
        except Exception as error:
            if len(group) == 1:
                group[0][1].set_exception(error)
            else:  # one caller's bad value must not fail the others
                for member in group:
                    self._commit([member])
        else:
            for _, done in group:
                done.set_result(None)

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA journal_size_limit = 67108864")
        return db

    def _prepare(self) -> None:
        application, version, tables = self._writer.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != APPLICATION_ID:
            raise UserError(f"{self._path} is another program's database: name another file as the store")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self._path} has store format {version}, from a newer release: upgrade Penchant"
            )
        # Workers that start together all ask for this, and SQLite does not wait for the lock that it needs.
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while True:
            try:
                self._writer.execute("PRAGMA journal_mode = WAL").fetchall()
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        if not tables:
            self._writer.executescript(SCHEMA)


def _explain(error: sqlite3.Error) -> str:
    remedy = REMEDIES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
    return f"{error}. {remedy}" if remedy else str(error)
