"""The items that a model knows: those in its bundle, and the changes that have come since."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import islice, repeat
from typing import Any

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.bundles.features import spelling
from penchant.bundles.text import VECTOR_PREFIX, label_of
from penchant.catalogue.filters import AttributeIndex, Condition, is_too_long
from penchant.catalogue.id_set import IdSet
from penchant.catalogue.live_table import AS_UNKNOWN, IN_BUNDLE, LiveTable, with_room
from penchant.catalogue.vocabulary import RESERVED, UNKNOWN, Vocabulary
from penchant.errors import UserError
from penchant.records.history import DELETED, Attributes, Item
from penchant.records.names import column_name
from penchant.signals import CATEGORIES_OF_ITEM

MANY_ITEMS = 10_000
ITEMS_AT_A_TIME = 1000


class Catalogue:
    """An item's vector is the sum of its id's and its attributes'. So a new item is the unknown item,
    with its blank attributes exchanged for real ones. A deleted item is the unknown item again."""

    def __init__(self, bundle: Bundle) -> None:
        self.vocabulary = Vocabulary(bundle.ids("items"))
        names = (name for name in ("history", "candidate", "signal", "text") if bundle.has(f"{name}.npy"))
        self._embeddings = {name: LiveTable(bundle.table(name)) for name in names}
        self.history = self._embeddings["history"]
        self.candidate = self._embeddings.get("candidate", self.history)
        self.text = self._embeddings.get("text")
        self.prior = LiveTable(bundle.table("prior"))
        self._tables = [*self._embeddings.values(), self.prior]
        self._has_signals = bundle.manifest.signals is not None
        if self._has_signals:
            self.categories = LiveTable(bundle.table("categories"))
            self._tables.append(self.categories)
        #: [rows or more] True for an item that must not be ranked
        self.withdrawn = np.zeros(self.vocabulary.size, bool)
        self.withdrawn[self.vocabulary.rows(bundle.ids("unavailable"))] = True
        self.withdrawn[:RESERVED] = False
        #: rows, which are withdrawn too
        self.deleted: set[int] = set()
        self._deleted_ids = IdSet()  # of items that have no row
        self._spent_rows = 0  # of items that were posted and then deleted
        #: the rows that are not withdrawn, ascending
        self.on_sale = self._rows_on_sale()
        self._bundle, self._trained_rows = bundle, self.vocabulary.size
        self._feature_tables = bundle.tensors("features")
        self._features = {feature.name: feature for feature in bundle.manifest.item_features}
        self._text = bundle.manifest.text
        #: by row, the texts that have changed and wait for their vectors
        self.unembedded: dict[int, str] = {}
        self._changes: dict[int, dict[str, Any]] = {}  # only what differs from the bundle
        self._long_names = {"title", *(self._text.columns if self._text else ())}  # kept at any length
        self._names = {*self._long_names, *self._features}  # that an item may have
        self._indexes: dict[str, AttributeIndex] = {}  # each is built by the first filter that needs it
        self._lock = threading.Lock()  # for updates and filters

    def __len__(self) -> int:
        return len(self.vocabulary.ids) - len(self.deleted)

    @property
    def is_wasteful(self) -> bool:
        """Requests hold rows, so none is ever reused. A new catalogue frees those of deleted items."""
        return self._spent_rows > max(MANY_ITEMS, len(self))

    def attributes(self, item_id: str) -> dict[str, Any]:
        """Less the long values that neither the model nor a filter reads."""
        return self._attributes(self.vocabulary.row(item_id))

    def as_trained(self, item_id: str) -> Item | None:
        """What the bundle says of an item, whatever has changed since."""
        row = self.vocabulary.row(item_id)
        if not RESERVED <= row < self._trained_rows:
            return None
        attributes = self._trained(row)
        return Item(item_id, attributes, attributes.pop("available", None) != "false")

    def is_available(self, item_id: str) -> bool:
        return not self.withdrawn[self.vocabulary.row(item_id)] and item_id not in self._deleted_ids

    def deleted_among(self, unknown: Iterable[str]) -> Iterable[str]:
        return filter(self._deleted_ids.__contains__, unknown) if self._deleted_ids else ()

    def is_unknown(self, rows: np.ndarray) -> np.ndarray:
        """rows: [C] -> [C] bool"""
        unknown = rows == UNKNOWN
        if self.deleted:
            suspects = self.withdrawn[rows].nonzero()[0]
            unknown[suspects] = [row in self.deleted for row in rows[suspects].tolist()]
        return unknown

    def on_sale_with(self, conditions: Sequence[Condition]) -> np.ndarray:
        """The rows, ascending, that are not withdrawn and meet every condition."""
        rows = self.on_sale
        return rows[self.matching(rows, conditions)] if conditions else rows

    def eligible(self, rows: np.ndarray, conditions: Sequence[Condition]) -> np.ndarray:
        """rows: [C] -> the places among them, ascending, of those on sale that meet every condition"""
        places = np.flatnonzero(~self.withdrawn[rows])
        return places[self.matching(rows[places], conditions)] if conditions else places

    def matching(self, rows: np.ndarray, conditions: Sequence[Condition]) -> np.ndarray:
        """rows: [C] -> [C] bool"""
        with self._lock:
            indexes = [self._index(each.name, each.field, each.bounds is not None) for each in conditions]
            return reduce(np.logical_and, map(AttributeIndex.matches, indexes, conditions, repeat(rows)))

    def amounts(self, rows: np.ndarray, name: str, field: str) -> np.ndarray:
        with self._lock:
            return self._index(name, field, needs_numbers=True).amounts(rows)

    def value_keys(self, rows: np.ndarray, name: str, field: str) -> np.ndarray:
        with self._lock:
            return self._index(name, field).keys(rows)

    def known_vectors(self, rows: np.ndarray) -> np.ndarray:
        """rows: [C] -> [C, D]. Unknown items share one vector without being alike, so they get zeros."""
        vectors = self.history.take(rows)
        vectors[rows == UNKNOWN] = 0
        return vectors

    def vectors(self, table: str, rows: np.ndarray, without: str = "") -> np.ndarray:
        """rows: [C] -> [C, D], as if the feature `without` were blank, if the items have such a one."""
        table = table if table in self._embeddings else "history"
        vectors = self._embeddings[table].take(rows)
        if feature := self._text.feature if without == "text" and self._text else self._features.get(without):
            values = ["", *(self._attributes(row).get(feature.name) for row in rows.tolist())]
            embedded = feature.embed_each(values, self._feature_tables[f"{table}.{feature.name}"])
            vectors += embedded[0] - embedded[1:]
        return vectors

    def is_trained(self, rows: np.ndarray) -> np.ndarray:
        return (rows != UNKNOWN) & (rows < self._trained_rows)

    def unindexed(self, names: Iterable[str]) -> int:
        """How many items a request would first have to read, to use these attributes."""
        return len(self._names.intersection(names) - self._indexes.keys()) * self.vocabulary.size

    def update(self, items: Iterable[Item]) -> None:
        remaining = iter(items)
        while batch := list(islice(remaining, ITEMS_AT_A_TIME)):
            with self._lock:
                if batch := self._with_rows(batch):
                    self._update(batch)

    def embed_texts(self, encode: Callable[[str], str], most: int | None) -> list[Item]:
        """Give the texts that wait their vectors. Returns those as changes, for a store to keep."""
        assert self._text
        with self._lock:
            texts = list(islice(self.unembedded.items(), most))
        vectors = {row: {self._text.attribute: label_of(text) + encode(text)} for row, text in texts}
        with self._lock:  # an item may have been deleted meanwhile
            items = [
                Item(self.vocabulary.id_at(row), vectors[row]) for row in vectors if row in self.unembedded
            ]
            if items:
                self._update(items)
        return items

    def _with_rows(self, items: list[Item]) -> list[Item]:
        """The changes to items that have a row or need one. Of a deleted stranger only the id is kept."""
        kept, posted = [], set()
        for item in items:
            id_ = item.item_id
            if item.is_deletion:  # a filter by its attributes is still no misspelling
                self._names.update(name for name in item.attributes if not name.startswith("_"))
            if item.is_deletion and id_ not in posted and self.vocabulary.row(id_) == UNKNOWN:
                self._deleted_ids.add(id_)
            elif id_ not in self._deleted_ids or _ends_deletion(item):
                self._deleted_ids.discard(id_)
                posted.add(id_)
                kept.append(item)
        return kept

    def _update(self, items: list[Item]) -> None:
        ids, size = [item.item_id for item in items], self.vocabulary.size
        known = self.vocabulary.rows(ids).tolist()
        unknown = dict.fromkeys(id_ for id_, row in zip(ids, known, strict=True) if row == UNKNOWN)
        new = {id_: row for row, id_ in enumerate(unknown, size)}
        rows = [new.get(id_, row) for id_, row in zip(ids, known, strict=True)]
        self.withdrawn = with_room(self.withdrawn, size + len(new))
        was_withdrawn = self.withdrawn[known]
        stale = {row for row, item in zip(rows, items, strict=True) if self._apply(row, item)}
        self._embed(stale.union(new.values()))
        for name, index in self._indexes.items():
            index.put(np.array(rows), [self._attributes(row).get(name) for row in rows])
        for id_ in new:  # from now on requests can reach the row
            self.vocabulary.append(id_)
        if (self.withdrawn[known] != was_withdrawn).any():
            self.on_sale = self._rows_on_sale()
        elif new:
            self.on_sale = np.r_[self.on_sale, self._rows_on_sale(size)]

    def _rows_on_sale(self, first: int = RESERVED) -> np.ndarray:
        return np.flatnonzero(~self.withdrawn[first : self.vocabulary.size]) + first

    def _apply(self, row: int, item: Item) -> bool:
        """True if the row's vectors must be worked out again."""
        if row in self.deleted and not _ends_deletion(item):
            return False
        afresh = row in self.deleted or DELETED in item.attributes  # this process may never have seen it gone
        if afresh:
            self._changes.pop(row, None)
            self.unembedded.pop(row, None)
            self.withdrawn[row] = item.is_deletion
            if row >= self._trained_rows:
                self._spent_rows += item.is_deletion - (row in self.deleted)
            if item.is_deletion:
                self.deleted.add(row)
                return True
            self.deleted.discard(row)
        if item.available is not None:
            self.withdrawn[row] = not item.available
        return self._record(row, item.attributes) or afresh

    def _record(self, row: int, attributes: Attributes) -> bool:
        """Keep what differs from the bundle, so that loading a whole catalogue again copies no vector.
        True if a feature has changed."""
        before, trained = self._changes.get(row, {}), self._trained(row)
        after, stale = before.copy(), False
        for spelled, value in attributes.items():
            name, is_name = column_name(spelled), True
            if feature := self._features.get(name):
                value = feature.as_in_files(value)
            elif spelled == DELETED or spelled.startswith(VECTOR_PREFIX):
                continue
            elif name not in self._long_names and is_too_long(value):
                value, is_name = None, False
            if is_name:  # even if it is cleared: a filter by it then finds nothing, and is no misspelling
                self._names.add(name)
            if (spelling(value) == spelling(trained[name])) if name in trained else value in (None, ""):
                after.pop(name, None)
            else:
                after[name] = value
            stale |= feature is not None and before.get(name, ...) != after.get(name, ...)
        if self._text:
            self._record_text(row, attributes, trained, before, after)
            stale |= before.get(self._text.attribute) != after.get(self._text.attribute)
        if after or before:
            self._changes[row] = after
        return stale

    def _record_text(
        self,
        row: int,
        given: Attributes,
        trained: dict[str, Any],
        before: dict[str, Any],
        after: dict[str, Any],
    ) -> None:
        """Put the vector of the item's text in `after`. Until there is one, the earlier text's stays."""
        assert self._text
        name, text = self._text.attribute, self._text.text_of(trained | after)
        stored, label = str(given.get(name)), label_of(text)
        if text == self._text.text_of(trained):
            after.pop(name, None)
        elif not text or stored.startswith(label):
            after[name] = text and stored.removeprefix(label)
        else:
            if text != self._text.text_of(trained | before):
                self.unembedded[row] = text
            return
        self.unembedded.pop(row, None)

    def _embed(self, stale: set[int]) -> None:
        """A row gets vectors of its own only if its features differ from the bundle's."""
        own = {row for row in stale if not self._features.keys().isdisjoint(self._changes.get(row, ()))}
        trained = {row for row in stale if row < self._trained_rows} - self.deleted
        for table in self._tables:
            shared = stale if table is self.prior else stale - own
            table.point(shared & trained, IN_BUNDLE)
            table.point(shared - trained, AS_UNKNOWN)
        if own:
            self._exchange_features(np.array(sorted(own)))

    def _exchange_features(self, rows: np.ndarray) -> None:
        trained = [self._trained(row) for row in rows.tolist()]
        live = [old | self._changes[row] for old, row in zip(trained, rows.tolist(), strict=True)]
        base_rows = np.where(rows < self._trained_rows, rows, UNKNOWN)
        vectors = {name: table.base[base_rows] for name, table in self._embeddings.items()}
        categories = np.zeros((len(rows), CATEGORIES_OF_ITEM), int)
        for name, feature in self._features.items():
            texts = [spelling(attributes.get(name)) for attributes in (*trained, *live)]
            code_of = {text: code for code, text in enumerate(dict.fromkeys(texts))}
            old, new = np.array([code_of[text] for text in texts]).reshape(2, -1)
            for table_name, sums in vectors.items():
                if (weights := self._feature_tables.get(f"{table_name}.{name}")) is not None:
                    embedded = feature.embed_each(list(code_of), weights)
                    sums += embedded[new] - embedded[old]
            if name == "category" and self._has_signals:
                categories = np.array([feature.rows(text, CATEGORIES_OF_ITEM) for text in code_of])[new]
        for name, table in self._embeddings.items():
            table.put(rows, vectors[name])
        if self._has_signals:
            self.categories.put(rows, categories)

    def _index(self, name: str, field: str, needs_numbers: bool = False) -> AttributeIndex:
        if name not in self._names:
            raise UserError(
                f"{field}: no item has this attribute. Check its spelling, "
                "or load it with /v1/items or `penchant ingest --items`"
            )
        if name not in self._indexes:
            if name in self._features and self._features[name].kind == "vector":
                raise UserError(f"{field}: a vector cannot be used here")
            index, rows = AttributeIndex(name), range(self.vocabulary.size)
            in_bundle = name in self._long_names or name in self._features
            known = map(self._attributes, rows) if in_bundle else (self._changes.get(row, {}) for row in rows)
            index.put(np.array(rows), (attributes.get(name) for attributes in known))
            self._indexes[name] = index
        if needs_numbers and self._indexes[name].is_text:
            raise UserError(f"{field}: this needs numbers, and no item has one there")
        return self._indexes[name]

    def _attributes(self, row: int) -> dict[str, Any]:
        return {} if row in self.deleted else self._trained(row) | self._changes.get(row, {})

    def _trained(self, row: int) -> dict[str, Any]:
        return self._bundle.item_attributes(row) if row < self._trained_rows else {}


def _ends_deletion(item: Item) -> bool:
    """A store's item that was once deleted says so, even if it has been withdrawn since."""
    return bool(item.available) or item.attributes.get(DELETED) is False
