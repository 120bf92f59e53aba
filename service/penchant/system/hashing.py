"""Ids as 64-bit keys, and a table from keys to rows for sets that outgrow the CPU's caches.

A large dict waits for memory four times an id, one id after another. This table waits once, for all of a
request's ids at the same time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import typeof, types

from penchant.system.compiling import compile_kernel, inline
from penchant.system.keyed_ids import KEYED

ABSENT = -1

# Stores keep counters by key, so a change to these, or to `key_at`, is a change of format.
_SEED = np.uint64(0x243F6A8885A308D3)
_MIXER, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
KEY_OF_EMPTY_ID = np.int64(_SEED)  # stated, because `penchant compile` must run no kernel at import


def keys_of(ids: Sequence[str]) -> np.ndarray:
    """[N] int64, the same in every process."""
    if type(ids) in KEYED:
        return ids.keys  # type: ignore[attr-defined]
    keys = _hash("\0".join(ids).encode(errors="surrogatepass") + b"\0" * bool(ids))
    if len(keys) == len(ids):
        return keys
    return keys_of([id_.replace("\0", "\udc00") for id_ in ids])  # one of them holds the separator


class KeyIndex:
    """Numbers keys from 0, in the order in which they are added. Others may `find` while one thread adds."""

    def __init__(self) -> None:
        self.size = 0
        #: [slots, 2] a key and its row, with linear probing. Half of the slots or more are free
        self._table = np.full((2, 2), ABSENT, np.int64)

    def find(self, keys: np.ndarray) -> np.ndarray:
        return _find(self._table, keys)

    def add(self, keys: np.ndarray) -> np.ndarray:
        """The row of each key, new or not."""
        if 2 * (self.size + len(keys)) > len(self._table):
            table = empty_table(self.size + len(keys))
            _add(table, self.keys(), 0)
            self._table = table
        rows, self.size = _add(self._table, keys, self.size)
        return rows

    def keys(self) -> np.ndarray:
        """By row."""
        keys, rows = self._table[self._table[:, 1] != ABSENT].T
        ordered = np.empty_like(keys)
        ordered[rows] = keys
        return ordered


@inline
def slot_of(table: np.ndarray, key: int) -> int:
    """The slot that holds `key`, or else the free one where it belongs."""
    slot = key & (len(table) - 1)
    while table[slot, 0] != key and table[slot, 1] != ABSENT:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@inline
def mixed(key: Any, other: Any) -> Any:
    """A key for the two together."""
    state = (np.uint64(key) ^ np.uint64(other)) * _MIXER
    return np.int64(state ^ (state >> _HALF))


@inline
def key_at(text: bytes, at: int) -> tuple[Any, int]:
    """The key of the id that starts there, and the place of the NUL or 0xFF that ends it."""
    key = np.int64(_SEED)
    while 0 < text[at] < 0xFF:
        key, at = mixed(key, text[at]), at + 1
    return key, at


def _empty_table(count: int) -> np.ndarray:
    slots = 2
    while slots <= 2 * count:
        slots *= 2
    return np.full((slots, 2), ABSENT, np.int64)


def _hash_ids(text: bytes) -> np.ndarray:
    keys, count, at = np.empty(len(text), np.int64), 0, 0
    while at < len(text):
        keys[count], at = key_at(text, at)
        count, at = count + 1, at + 1
    return keys[:count]


def _add_keys(table: np.ndarray, keys: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    rows = np.empty(len(keys), np.int64)
    for at, key in enumerate(keys):
        slot = slot_of(table, key)
        if table[slot, 1] == ABSENT:
            table[slot, 0], table[slot, 1], size = key, size, size + 1
        rows[at] = table[slot, 1]
    return rows, size


def _find_keys(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    rows = np.empty(len(keys), np.int64)
    for at, key in enumerate(keys):  # no branch waits for these reads, so they overlap and fill the cache
        rows[at] = table[key & (len(table) - 1), 1]
    for at, key in enumerate(keys):
        rows[at] = table[slot_of(table, key), 1]
    return rows


_TABLE, _KEYS = types.int64[:, ::1], types.int64[::1]
TEXT = typeof(b"")
empty_table = compile_kernel(_empty_table, types.int64)
_hash = compile_kernel(_hash_ids, TEXT)
_add = compile_kernel(_add_keys, _TABLE, _KEYS, types.int64)
_find = compile_kernel(_find_keys, _TABLE, _KEYS)
