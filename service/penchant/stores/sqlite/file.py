"""An SQLite file that several processes share: quick reads, and writes off the event loop."""

import asyncio
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from penchant.errors import StoreUnavailable, UserError
from penchant.stores.sqlite.schema import check_format, migrate

LOCK_WAIT_SECONDS = 5.0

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
        self._files = [path, Path(f"{path.resolve()}-wal")]
        self._opened_inodes = self._inodes()
        self._replaced = False
        self._waiting: deque[tuple[Change, Future[Any]]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="penchant-sqlite")

    def read(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """On the caller's thread: a reader never waits for a writer, and takes less than a thread hop."""
        if not self._replaced:
            try:
                return self._reader.execute(query, parameters).fetchall()
            except sqlite3.DatabaseError as error:
                raise self._read_error(error) from None
        raise self._replaced_error()

    @contextmanager
    def rows(self, query: str, parameters: Sequence[object]) -> Iterator[sqlite3.Cursor]:
        """As `read`, for a caller that may stop early."""
        if self._replaced:
            raise self._replaced_error()
        try:
            with closing(self._reader.execute(query, parameters)) as rows:
                yield rows
        except sqlite3.DatabaseError as error:
            raise self._read_error(error) from None

    def _read_error(self, error: sqlite3.DatabaseError) -> StoreUnavailable:
        return StoreUnavailable(f"cannot read the store {self._path}: {_explain(error)}")

    async def check_in_place(self) -> None:
        """Raise if the file was deleted or replaced. Every write checks this too."""
        if self._replaced or self._inodes() != self._opened_inodes:
            await asyncio.wrap_future(self._thread.submit(self._require_in_place))

    async def write(self, change: Change) -> Any:
        """Returns what `change` did, when that is on disk."""
        done: Future[Any] = Future()
        self._waiting.append((change, done))
        self._thread.submit(self._commit_waiting)
        return await asyncio.wrap_future(done)

    async def close(self) -> None:
        with suppress(StoreUnavailable):
            await self.check_in_place()
        await asyncio.to_thread(self._thread.shutdown)
        self._reader.close()
        self._writer.close()

    def _commit_waiting(self) -> None:
        """Changes that arrived during the last commit share the next, and so one flush of the disk."""
        group = [self._waiting.popleft() for _ in range(len(self._waiting))]
        self._commit([(change, done) for change, done in group if done.set_running_or_notify_cancel()])

    def _commit(self, group: list[tuple[Change, Future[Any]]]) -> None:
        if not group:
            return
        try:
            self._require_in_place()
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                results = [change(self._writer) for change, _ in group]
            self._require_in_place()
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
            for (_, done), result in zip(group, results, strict=True):
                done.set_result(result)

    def _require_in_place(self) -> None:
        """SQLite goes on writing to a deleted file without an error, and those writes are lost."""
        was_replaced, self._replaced = self._replaced, self._inodes() != self._opened_inodes
        if self._replaced:
            if not was_replaced:
                # Empty the write-ahead log into the old file, or it would corrupt the new one.
                with suppress(sqlite3.DatabaseError):
                    self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            raise self._replaced_error()

    def _replaced_error(self) -> StoreUnavailable:
        return StoreUnavailable(
            f"the store {self._path} or its -wal file was deleted or replaced while it was open. "
            "Stop every server that uses it, and then start them again"
        )

    def _inodes(self) -> list[int] | None:
        try:
            return [file.stat().st_ino for file in self._files]
        except OSError:
            return None

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA journal_size_limit = 67108864")
        return db

    def _prepare(self) -> None:
        check_format(self._writer, self._path)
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
        migrate(self._writer)


def _explain(error: sqlite3.Error) -> str:
    remedy = REMEDIES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
    return f"{error}. {remedy}" if remedy else str(error)
