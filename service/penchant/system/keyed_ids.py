"""Ids whose keys are known already."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib import import_module
from itertools import repeat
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

    def among(self, names: tuple[str, ...]) -> np.ndarray:
        return places_among_names(self, names) >= 0

    def _id_from(self, start: int) -> str:
        return self._text[start : self._text.index(0, start)].decode(errors="replace")


class KeyedList(list[str]):
    """Ids that are hashed once, for all that looks them up."""

    def __init__(self, ids: Sequence[str], keys: np.ndarray) -> None:
        super().__init__(ids)
        self.keys = keys


KEYED = KeyedIds, KeyedList


def keys_for(ids: Sequence[str]) -> np.ndarray:
    """`hashing.keys_of`, for modules that may not need Numba, which is slow to import."""
    return _hashing().keys_of(ids)


def with_keys(ids: Sequence[str]) -> KeyedList:
    return ids if type(ids) is KeyedList else KeyedList(ids, keys_for(ids))


def places_among_names(ids: Sequence[str], names: tuple[str, ...]) -> np.ndarray:
    """[N] each id's place among a few distinct names, or -1."""
    if type(ids) is KeyedIds:
        return _index_of(names).find(ids.keys)
    places = {name: place for place, name in enumerate(names)}
    return np.fromiter(map(places.get, ids, repeat(-1)), np.intp, len(ids))


@lru_cache(256)
def _index_of(names: tuple[str, ...]) -> Any:
    (index := _hashing().KeyIndex()).add(keys_for(names))
    return index


@cache
def _hashing() -> Any:
    return import_module("penchant.system.hashing")
