"""Ids to table rows."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from penchant.errors import UserError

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

    def append(self, id_: str) -> None:
        self.ids.append(id_)
        self._rows[id_] = self.size - 1


def as_id(value: object) -> str:
    if isinstance(value, str | int | np.integer) and not isinstance(value, bool):
        return str(value)
    raise UserError(f"an id is a string or an integer, not {type(value).__name__}")


def as_ids(values: Sequence[str | int] | np.ndarray) -> list[str]:
    if isinstance(values, str):
        raise UserError("expected a list of ids, and got one string")
    plain: list[Any] = values.tolist() if isinstance(values, np.ndarray) else list(values)
    kinds = set(map(type, plain))
    return plain if kinds == {str} else list(map(str if kinds <= {int, str} else as_id, plain))
