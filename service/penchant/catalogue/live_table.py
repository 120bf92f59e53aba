"""A bundle's read-only table of item vectors, under an overlay of the rows that have changed since."""

import threading
from collections.abc import Set

import numpy as np

from penchant.catalogue.vocabulary import UNKNOWN

IN_BUNDLE, AS_UNKNOWN, FIRST_OWN = 0, 1, 2  # a row's slot: none, the one that many share, or one of its own


class LiveTable:
    """Safe to read from many threads while one writes."""

    def __init__(self, base: np.ndarray) -> None:
        self.base = base
        self._slots = np.zeros(0, np.intp)  # by row
        self._overlay = base[[UNKNOWN] * FIRST_OWN]
        self._used = FIRST_OWN
        self._free: list[int] = []
        self._lock = threading.Lock()

    @property
    def own_rows(self) -> int:
        """How many rows take memory beyond the bundle's."""
        return self._used - FIRST_OWN - len(self._free)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """rows: [C] -> [C, D]"""
        vectors = self.base.take(rows, axis=0, mode="clip")
        if len(self._slots):
            with self._lock:
                slots = self._slots.take(rows, mode="clip")
                changed = slots.nonzero()[0]
                vectors[changed] = self._overlay[slots[changed]]
        return vectors

    def parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The base, the overlay and the slots, for a kernel that reads vectors where they lie."""
        with self._lock:
            overlay, slots = self._overlay, self._slots
        return self.base.reshape(len(self.base), -1), overlay.reshape(len(overlay), -1), slots

    def put(self, rows: np.ndarray, vectors: np.ndarray) -> None:
        """rows: [C] distinct; vectors: [C, D]"""
        with self._lock:
            slots = self._slots_of(rows)
            lacking = np.flatnonzero(slots < FIRST_OWN)
            reused = [self._free.pop() for _ in range(min(len(lacking), len(self._free)))]
            first, self._used = self._used, self._used + len(lacking) - len(reused)
            slots[lacking] = [*reused, *range(first, self._used)]
            self._overlay = with_room(self._overlay, self._used)
            self._overlay[slots] = vectors
            self._slots[rows] = slots

    def point(self, rows: Set[int], slot: int) -> None:
        """Free these rows' own vectors, for IN_BUNDLE or AS_UNKNOWN."""
        if rows:
            places = np.fromiter(rows, np.intp)
            with self._lock:
                slots = self._slots_of(places)
                self._free += slots[slots >= FIRST_OWN].tolist()
                self._slots[places] = slot

    def _slots_of(self, rows: np.ndarray) -> np.ndarray:
        # One spare slot at the end stays IN_BUNDLE, for `take` to clip later rows to.
        self._slots = with_room(self._slots, int(rows.max()) + 2)
        return self._slots[rows]


def with_room(array: np.ndarray, length: int) -> np.ndarray:
    """The array itself if it is long enough, else a copy with zeros to spare."""
    if length <= len(array):
        return array
    grown = np.zeros((2 * length, *array.shape[1:]), array.dtype)  # pages take memory only once written
    grown[: len(array)] = array
    return grown
