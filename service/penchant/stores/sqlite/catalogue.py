"""The live catalogue in SQLite."""

import sqlite3
import time
from collections.abc import Sequence
from functools import partial

import orjson

from penchant.records.history import DELETED, MOST_ATTRIBUTES, Item
from penchant.stores.base import BYTES_PER_PAGE, ITEMS_PER_PAGE, Cursor, too_many_attributes
from penchant.stores.sqlite.file import SqliteFile

CHANGED_ITEMS = f"""
    SELECT item_id, attributes, available, revision FROM items
    WHERE namespace = ? AND revision > ? ORDER BY revision LIMIT {ITEMS_PER_PAGE}"""


class SqliteCatalogue:
    def __init__(self, file: SqliteFile, namespace: str) -> None:
        self._file, self._namespace = file, namespace

    async def put(self, items: Sequence[Item]) -> list[str]:
        return await self._file.write(partial(self._merge, items))

    def _merge(self, items: Sequence[Item], db: sqlite3.Connection) -> list[str]:
        namespace, still_deleted = self._namespace, []
        [newest] = db.execute("SELECT max(revision) FROM items WHERE namespace = ?", (namespace,)).fetchone()
        first_revision = max(newest or 0, time.time_ns() // 1000) + 1
        for revision, item in enumerate(items, first_revision):
            key = (namespace, item.item_id)
            stored = db.execute(
                "SELECT attributes, available FROM items WHERE namespace = ? AND item_id = ?", key
            ).fetchone()
            text, available = stored or ("{}", None)
            before = orjson.loads(text)
            if before.get(DELETED) and not (item.is_deletion or item.available):
                still_deleted.append(item.item_id)
                continue
            if item.is_deletion or before.get(DELETED):
                before, available = dict.fromkeys(before if item.is_deletion else ()) | {DELETED: False}, True
            after = {**before, **item.attributes}
            if len(after) > max(MOST_ATTRIBUTES, len(before), len(item.attributes)):
                raise too_many_attributes(item.item_id)
            merged = (orjson.dumps(after).decode(), available if item.available is None else item.available)
            if merged != stored:
                db.execute("REPLACE INTO items VALUES (?, ?, ?, ?, ?)", (*key, *merged, revision))
        return still_deleted

    async def get(self, item_id: str) -> Item | None:
        query = "SELECT attributes, available FROM items WHERE namespace = ? AND item_id = ?"
        return next(
            (_item(item_id, *row) for row in self._file.read(query, (self._namespace, item_id))), None
        )

    async def changes(self, cursor: Cursor) -> tuple[list[Item], Cursor]:
        await self._file.check_in_place()
        still_stored = "SELECT 1 FROM items WHERE namespace = ? AND revision >= ? AND item_id = ?"
        if not self._file.read(still_stored, (self._namespace, *cursor)):
            cursor = Cursor()
        items, size = [], 0
        with self._file.rows(CHANGED_ITEMS, (self._namespace, cursor.revision)) as rows:
            for item_id, attributes, available, revision in rows:
                items.append(_item(item_id, attributes, available))
                cursor = Cursor(revision, item_id)
                if (size := size + len(attributes)) >= BYTES_PER_PAGE:
                    break
        return items, cursor


def _item(item_id: str, attributes: str, available: int | None) -> Item:
    return Item(item_id, orjson.loads(attributes), None if available is None else bool(available))
