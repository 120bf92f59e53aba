"""Ids whose keys are known already."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


class KeyedIds(Sequence[str]):
    """Ids that still lie in a store's bytes, each ended by NUL. Most requests need only their keys."""

    __slots__ = ("_starts", "_text", "keys")

    def __init__(self, text: bytes, starts: np.ndarray, keys: np.ndarray) -> None:
        self._text, self._starts, self.keys = text, starts, keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, places: Any) -> Any:
        """A slice, or an array of places or of booleans, gives `KeyedIds` again."""
        if isinstance(places, slice | np.ndarray):
            return KeyedIds(self._text, self._starts[places], self.keys[places])
        return self._id_from(self._starts[places])

    def __iter__(self) -> Iterator[str]:
        return map(self._id_from, self._starts.tolist())

    def _id_from(self, start: int) -> str:
        return self._text[start : self._text.index(0, start)].decode(errors="replace")
