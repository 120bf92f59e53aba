"""The items that a model knows: those in its bundle, and the changes that have come since."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from penchant.bundle import Bundle
from penchant.features import spelling
from penchant.history import Item
from penchant.vocabulary import RESERVED, UNKNOWN, Vocabulary


class Table:
    """A bundle's read-only table, under an overlay of changed and new rows."""

    def __init__(self, base: np.ndarray) -> None:
        self.base = base
        self._slots = np.zeros(0, np.intp)  # row -> its place in the overlay, 0 for none
        self._overlay = np.zeros((1, *base.shape[1:]), base.dtype)
        self._used = 1
        self._lock = threading.Lock()

    def take(self, rows: np.ndarray) -> np.ndarray:
        """rows: [C] -> [C, D]"""
        vectors = self.base.take(rows, axis=0, mode="clip")
        if self._used > 1:
            with self._lock:
                slots = self._slots.take(rows, mode="clip")
                changed = slots.nonzero()[0]
                vectors[changed] = self._overlay[slots[changed]]
        return vectors

    def span(self, start: int, stop: int) -> np.ndarray:
        """Rows start to stop, without a copy unless one of them has changed."""
        if self._slots[start:stop].any():
            return self.take(np.arange(start, stop))
        return self.base[start:stop]

    def put(self, row: int, vector: np.ndarray) -> None:
        with self._lock:
            # One spare slot at the end stays 0, for `take` to clip later rows to.
            self._slots = _with_room(self._slots, row + 2)
            if not self._slots[row]:
                self._overlay = _with_room(self._overlay, self._used + 1)
                self._slots[row] = self._used
                self._used += 1
            self._overlay[self._slots[row]] = vector


class Catalogue:
    """An item's vector is the sum of its id's and its attributes'. So a new item is the unknown item,
    with its blank attributes exchanged for real ones."""

    def __init__(self, bundle: Bundle) -> None:
        self.vocabulary = Vocabulary(bundle.ids("items"))
        self._tables = {
            name: Table(bundle.table(name)) for name in ("history", "candidate") if bundle.has(f"{name}.npy")
        }
        self.history = self._tables["history"]
        self.candidate = self._tables.get("candidate", self.history)
        self.prior = Table(bundle.table("prior"))
        self.unavailable: frozenset[str] = frozenset()
        self.unavailable_positions = self.positions([])
        self._bundle = bundle
        self._feature_tables = bundle.tensors("features")
        self._changes: dict[int, dict[str, Any]] = {}

    def __len__(self) -> int:
        return len(self.vocabulary.ids)

    def attributes(self, item_id: str) -> dict[str, Any]:
        row = self.vocabulary.row(item_id)
        return self._bundle.item_attributes(self._base_row(row)) | self._changes.get(row, {})

    def update(self, items: Iterable[Item]) -> None:
        """Safe beside scoring threads, but not beside another update."""
        availability = {}
        for item in items:
            self._set_attributes(item)
            if item.available is not None:
                availability[item.item_id] = item.available
        if availability:
            gone = {item_id for item_id, available in availability.items() if not available}
            self.unavailable = self.unavailable.difference(availability) | gone
            self.unavailable_positions = self.positions(list(self.unavailable))

    def positions(self, item_ids: Sequence[str]) -> np.ndarray:
        """Where the known ones among these stand in the catalogue's order."""
        rows = self.vocabulary.rows(item_ids)
        return rows[rows != UNKNOWN] - RESERVED

    def _set_attributes(self, item: Item) -> None:
        row = self.vocabulary.row(item.item_id)
        is_new = row == UNKNOWN
        row = self.vocabulary.size if is_new else row
        base_row = self._base_row(row)
        trained = self._bundle.item_attributes(base_row)
        changes = {
            name: value
            for name, value in {**self._changes.get(row, {}), **item.attributes}.items()
            if spelling(value) != spelling(trained.get(name))
        }
        if not is_new and changes == self._changes.get(row, {}):
            return
        for table_name, table in self._tables.items():
            vector = table.base[base_row].copy()
            for feature in self._bundle.manifest.item_features:
                if feature.name in changes:
                    rows = self._feature_tables[f"{table_name}.{feature.name}"]
                    vector += feature.embed(changes[feature.name], rows)
                    vector -= feature.embed(trained.get(feature.name), rows)
            table.put(row, vector)
        self._changes[row] = changes
        if is_new:
            self.prior.put(row, self.prior.base[UNKNOWN])
            self.vocabulary.append(item.item_id)  # last: from now on requests can reach the row

    def _base_row(self, row: int) -> int:
        return row if row < len(self.prior.base) else UNKNOWN


def _with_room(array: np.ndarray, length: int) -> np.ndarray:
    if length <= len(array):
        return array
    return np.concatenate(
        [array, np.zeros((length + length // 2 - len(array), *array.shape[1:]), array.dtype)]
    )
