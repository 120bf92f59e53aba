"""Ids as 64-bit keys, and a table from keys to rows for sets that outgrow the CPU's caches.

A large dict waits for memory four times an id, one id after another. This table waits once, for all of a
request's ids at the same time.
"""

import secrets
from collections.abc import Sequence

import numpy as np
from numba import typeof, types

from penchant.system.compiling import compile_kernel, inline

ABSENT = -1

_SEED = np.uint64(secrets.randbits(64))  # so that nobody can choose two ids that share a key
_MIXER, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


def keys_of(ids: Sequence[str]) -> np.ndarray:
    """[N] int64. They hold for this process only."""
    keys = _hash("\0".join(ids).encode(errors="surrogatepass"), _SEED)
    if len(keys) == len(ids) or not ids:
        return keys[: len(ids)]
    return keys_of([id_.replace("\0", "\udc00") for id_ in ids])  # one of them holds the separator


class KeyIndex:
    """Numbers keys from 0, in the order in which they are added. Not safe to read during an `add`."""

    def __init__(self) -> None:
        self.size = 0
        #: [slots, 2] a key and its row, with linear probing. Half of the slots or more are free
        self._table = np.full((2, 2), ABSENT, np.int64)

    def find(self, keys: np.ndarray) -> np.ndarray:
        return _find(self._table, keys)

    def add(self, keys: np.ndarray) -> np.ndarray:
        """The row of each key, new or not."""
        if 2 * (self.size + len(keys)) > len(self._table):
            known = self.keys()
            self._table = np.full((2 ** (2 * (self.size + len(keys))).bit_length(), 2), ABSENT, np.int64)
            _add(self._table, known, 0)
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


def _hash_ids(text: bytes, seed: np.uint64) -> np.ndarray:
    keys, count, state = np.empty(len(text) + 1, np.int64), 0, seed
    for byte in text:
        if byte:
            state = (state ^ np.uint64(byte)) * _MIXER
            state ^= state >> _HALF
        else:
            keys[count], count, state = state, count + 1, seed
    keys[count] = state
    return keys[: count + 1]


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
_hash = compile_kernel(_hash_ids, typeof(b""), types.uint64)
_add = compile_kernel(_add_keys, _TABLE, _KEYS, types.int64)
_find = compile_kernel(_find_keys, _TABLE, _KEYS)
