"""Ids to table rows."""

from collections.abc import Sequence
from functools import cached_property
from itertools import repeat

import numpy as np

from penchant.errors import UserError

PADDING = 0
UNKNOWN = 1
RESERVED = 2  # rows before the first id's
MANY_IDS, LARGE_VOCABULARY = 48, 10_000  # below either, the dict alone is faster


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
        if len(ids) < MANY_IDS or len(self._rows) < LARGE_VOCABULARY:
            return self._look_up(ids)
        hashes = _hashes(ids)
        slots = self._by_hash.take(hashes & (len(self._by_hash) - 1), axis=0)
        rows, missed = slots[:, 1].copy(), (slots[:, 0] != hashes).nonzero()[0]
        rows[missed] = self._look_up([ids[at] for at in missed.tolist()])
        return rows

    def id_at(self, row: int) -> str:
        return self.ids[row - RESERVED]

    def append(self, id_: str) -> None:
        self.ids.append(id_)
        self._rows[id_] = self.size - 1

    def _look_up(self, ids: Sequence[str]) -> np.ndarray:
        return np.fromiter(map(self._rows.get, ids, repeat(UNKNOWN)), np.intp, len(ids))

    @cached_property
    def _by_hash(self) -> np.ndarray:
        """[slots, 2]: an id's 64-bit hash and its row, for the nine ids in ten that get a slot.

        A large dict waits for memory four times an id, one id after another. This waits once, for all ids
        at the same time. Python keys its hashes at random, so nobody can choose two ids that share one.
        """
        hashes = _hashes(self.ids[:])
        slots = np.full((2 ** (3 * len(hashes)).bit_length(), 2), -1, np.intp)  # no hash is -1
        places, first = np.unique(hashes & (len(slots) - 1), return_index=True)
        slots[places] = np.c_[hashes[first], first + RESERVED]
        return slots


def _hashes(ids: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(hash, ids), np.intp, len(ids))


def as_id(value: object) -> str:
    if isinstance(value, str | int | np.integer) and not isinstance(value, bool):
        return str(value)
    raise UserError(f"an id is a string or an integer, not {type(value).__name__}")


def as_ids(values: Sequence[str | int] | np.ndarray) -> list[str]:
    if isinstance(values, str):
        raise UserError("expected a list of ids, and got one string")
    plain = values.tolist() if isinstance(values, np.ndarray) else values
    return [
        str(value) if type(value) is int else value if type(value) is str else as_id(value) for value in plain
    ]
