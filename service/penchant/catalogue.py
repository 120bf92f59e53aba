"""The items that a model knows: those in its bundle, and the changes that have come since."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from penchant.bundle import Bundle
from penchant.features import spelling
from penchant.history import Attributes, Item
from penchant.names import column_name
from penchant.signals import CATEGORIES_OF_ITEM
from penchant.vocabulary import UNKNOWN, Vocabulary

MANY_ITEMS = 10_000  # a dict of fewer stays in the CPU's caches


class LiveTable:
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
        self.vocabulary = _vocabulary(bundle.ids("items"))
        names = (name for name in ("history", "candidate", "signal") if bundle.has(f"{name}.npy"))
        self._tables = {name: LiveTable(bundle.table(name)) for name in names}
        self.history = self._tables["history"]
        self.candidate = self._tables.get("candidate", self.history)
        self._has_signals = bundle.manifest.signals is not None
        if self._has_signals:
            self.signal = self._tables["signal"]
            self.categories = LiveTable(bundle.table("categories"))
        self.prior = LiveTable(bundle.table("prior"))
        self._bundle = bundle
        self._feature_tables = bundle.tensors("features")
        self._features = {feature.name: feature for feature in bundle.manifest.item_features}
        self._changes: dict[int, dict[str, Any]] = {}
        #: [rows or more] True for an item that must not be ranked
        self.withdrawn = np.zeros(self.vocabulary.size, bool)
        self.withdrawn[self.vocabulary.rows(bundle.ids("unavailable"))] = True

    def __len__(self) -> int:
        return len(self.vocabulary.ids)

    def attributes(self, item_id: str) -> dict[str, Any]:
        """The model's features, and the title."""
        row = self.vocabulary.row(item_id)
        return self._bundle.item_attributes(self._base_row(row)) | self._changes.get(row, {})

    def is_available(self, item_id: str) -> bool:
        return not self.withdrawn[self.vocabulary.row(item_id)]

    def update(self, items: Iterable[Item]) -> None:
        """Safe beside scoring threads, but not beside another update."""
        for item in items:
            known = self.vocabulary.row(item.item_id)
            row = self.vocabulary.size if known == UNKNOWN else known
            self.withdrawn = _with_room(self.withdrawn, row + 1)
            if item.available is not None:
                self.withdrawn[row] = not item.available
            if self._record(row, item.attributes) or known == UNKNOWN:
                self._embed(row)
            if known == UNKNOWN:
                self.prior.put(row, self.prior.base[UNKNOWN])
                self.vocabulary.append(item.item_id)  # last: from now on requests can reach the row

    def _record(self, row: int, attributes: Attributes) -> bool:
        """Keep what differs from the bundle, so that loading a whole catalogue again takes no memory.
        True if a feature has changed."""
        before, trained = self._changes.get(row, {}), self._bundle.item_attributes(self._base_row(row))
        given: dict[str, Any] = {column_name(name): value for name, value in attributes.items()}
        for name in given.keys() & self._features.keys():
            given[name] = self._features[name].as_in_files(given[name])
        after = {
            name: value
            for name, value in (before | given).items()
            if (name in self._features or name == "title") and spelling(value) != spelling(trained.get(name))
        }
        if after or before:
            self._changes[row] = after
        return any(before.get(name, ...) != after.get(name, ...) for name in self._features)

    def _embed(self, row: int) -> None:
        trained = self._bundle.item_attributes(self._base_row(row))
        for table_name, table in self._tables.items():
            vector = table.base[self._base_row(row)].copy()
            for name, value in self._changes.get(row, {}).items():
                if feature := self._features.get(name):
                    rows = self._feature_tables[f"{table_name}.{name}"]
                    vector += feature.embed(value, rows) - feature.embed(trained.get(name), rows)
            table.put(row, vector)
        if self._has_signals and (category := self._features.get("category")):
            value = (trained | self._changes.get(row, {})).get("category")
            self.categories.put(row, np.array(category.rows(value, CATEGORIES_OF_ITEM)))

    def _base_row(self, row: int) -> int:
        return row if row < len(self.prior.base) else UNKNOWN


def _vocabulary(ids: list[str]) -> Vocabulary:
    if len(ids) < MANY_ITEMS:
        return Vocabulary(ids)
    from penchant.large_vocabulary import LargeVocabulary  # Numba is slow to import

    return LargeVocabulary(ids)


def _with_room(array: np.ndarray, length: int) -> np.ndarray:
    if length <= len(array):
        return array
    return np.concatenate(
        [array, np.zeros((length + length // 2 - len(array), *array.shape[1:]), array.dtype)]
    )
