"""Ids to rows, for vocabularies that outgrow the CPU's caches.

A large dict waits for memory four times an id, one id after another. This table waits once, for all of a
request's ids at the same time.
"""

import secrets
from collections.abc import Sequence

import numpy as np
from numba import typeof, types

from penchant.compiling import compile_kernel, inline
from penchant.vocabulary import RESERVED, UNKNOWN, Vocabulary

_SEED = np.uint64(secrets.randbits(64))  # so that nobody can choose two ids that share a hash
_MIXER, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


class LargeVocabulary(Vocabulary):
    """The ids that it starts with must hold no NUL."""

    def __init__(self, ids: Sequence[str]) -> None:
        super().__init__(ids)
        self._in_table = len(ids)
        #: [slots, 2] an id's 64-bit hash and its row, with linear probing. Half of the slots or more are free
        self._table = np.full((2 ** (2 * len(ids)).bit_length(), 2), UNKNOWN, np.int64)
        _insert(self._table, _joined(ids), _SEED)

    def rows(self, ids: Sequence[str]) -> np.ndarray:
        rows = _find(self._table, _joined(ids), _SEED)
        if len(rows) != len(ids):  # there is none, or one holds a NUL
            return super().rows(ids)
        if len(self.ids) > self._in_table and (missed := (rows == UNKNOWN).nonzero()[0].tolist()):
            rows[missed] = super().rows([ids[at] for at in missed])
        return rows


def _joined(ids: Sequence[str]) -> bytes:
    return "\0".join(ids).encode(errors="surrogatepass")


@inline
def _hashes(text: bytes, seed: np.uint64) -> np.ndarray:
    hashes, count, state = np.empty(len(text) + 1, np.int64), 0, seed
    for byte in text:
        if byte:
            state = (state ^ np.uint64(byte)) * _MIXER
            state ^= state >> _HALF
        else:
            hashes[count], count, state = state, count + 1, seed
    hashes[count] = state
    return hashes[: count + 1]


@inline
def _slot(table: np.ndarray, key: int) -> int:
    """The one that holds `key`, or else the free one where it belongs."""
    slot = key & (len(table) - 1)
    while table[slot, 0] != key and table[slot, 1] != UNKNOWN:
        slot = (slot + 1) & (len(table) - 1)
    return slot


def _insert_ids(table: np.ndarray, text: bytes, seed: np.uint64) -> None:
    for position, key in enumerate(_hashes(text, seed)):
        slot = _slot(table, key)
        table[slot, 0], table[slot, 1] = key, position + RESERVED


def _find_ids(table: np.ndarray, text: bytes, seed: np.uint64) -> np.ndarray:
    keys = _hashes(text, seed)
    rows = np.empty(len(keys), np.intp)
    for at, key in enumerate(keys):  # no branch waits for these reads, so they overlap and fill the cache
        rows[at] = table[key & (len(table) - 1), 1]
    for at, key in enumerate(keys):
        rows[at] = table[_slot(table, key), 1]
    return rows


_ARGUMENTS = types.int64[:, ::1], typeof(b""), types.uint64
_insert, _find = compile_kernel(_insert_ids, *_ARGUMENTS), compile_kernel(_find_ids, *_ARGUMENTS)
