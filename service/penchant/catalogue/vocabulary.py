"""Ids to table rows."""

import threading
from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from penchant.system.keyed_ids import KEYED, keys_for

if TYPE_CHECKING:
    from penchant.system.hashing import KeyIndex

PADDING = 0
UNKNOWN = 1
RESERVED = 2  # rows before the first id's
MANY_IDS = 10_000  # below this, a dict of them fits in the CPU's caches

_indexing = threading.Lock()


class Vocabulary:
    """The ids must be distinct."""

    def __init__(self, ids: Sequence[str]) -> None:
        self.ids = list(ids)
        self._rows = {id_: row for row, id_ in enumerate(self.ids, RESERVED)}
        self._index: KeyIndex | None = None  # built when it is first needed, because Numba is slow to import

    @property
    def size(self) -> int:
        """Rows that a table needs, the reserved ones included."""
        return len(self.ids) + RESERVED

    def row(self, id_: str) -> int:
        return self._rows.get(id_, UNKNOWN)

    def rows(self, ids: Sequence[str]) -> np.ndarray:
        if len(self.ids) < MANY_IDS and type(ids) not in KEYED:
            return np.fromiter(map(self._rows.get, ids, repeat(UNKNOWN)), np.intp, len(ids))
        return self.rows_of_keys(keys_for(ids))

    def rows_of_keys(self, keys: np.ndarray) -> np.ndarray:
        if self._index is None or self._index.size < len(self.ids):
            from penchant.system.hashing import KeyIndex

            with _indexing:
                index = self._index or KeyIndex()
                index.add(keys_for(self.ids[index.size :]))
                self._index = index
        return self._index.find(keys) + RESERVED  # which turns ABSENT into UNKNOWN

    def id_at(self, row: int) -> str:
        return self.ids[row - RESERVED]

    def ids_at(self, rows: np.ndarray) -> list[str]:
        return list(map(self.ids.__getitem__, (rows - RESERVED).tolist()))

    def append(self, id_: str) -> None:
        self.ids.append(id_)
        self._rows[id_] = self.size - 1
