"""Tiles of candidates bound a request's memory, and let a large one use every core."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

WORK_TO_SPREAD = 40_000_000  # multiply-adds; below this the hand-over costs more than it saves
LANES = 64  # candidates are split at multiples of the kernels' widest tile

Outcome = TypeVar("Outcome")


class Tiles:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "penchant-tile")

    def map(self, function: Callable[[slice], Outcome], count: int, size: int, work: int) -> list[Outcome]:
        """Over `count` candidates, at most `size` at a time. `work` is what all of them cost the CPU."""
        spread = self._threads > 1 and work > WORK_TO_SPREAD
        if spread:
            size = min(size, -(-count // (self._threads * LANES)) * LANES)
        if count <= size:
            return [function(slice(count))]
        tiles = [slice(start, start + size) for start in range(0, count, size)]
        return list((self._pool.map if spread else map)(function, tiles))
