"""Ids to table rows."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np

PADDING = 0
UNKNOWN = 1
RESERVED = 2  # rows before the first id's


class Vocabulary:
    def __init__(self, ids: Sequence[str]) -> None:
        self.ids = list(ids)
        self._rows = {id_: row for row, id_ in enumerate(self.ids, RESERVED)}

    @property
    def size(self) -> int:
        """Rows that a table needs, the reserved ones included."""
        return len(self.ids) + RESERVED

    def row(self, id_: str) -> int:
        return self._rows.get(id_, UNKNOWN)

    def rows(self, ids: Sequence[str]) -> np.ndarray:
        return np.fromiter(map(self._rows.get, ids, repeat(UNKNOWN)), np.intp, len(ids))

    def id_at(self, row: int) -> str:
        return self.ids[row - RESERVED]

    def ids_at(self, rows: np.ndarray) -> list[str]:
        return list(map(self.ids.__getitem__, (rows - RESERVED).tolist()))

    def append(self, id_: str) -> None:
        self.ids.append(id_)
        self._rows[id_] = self.size - 1
