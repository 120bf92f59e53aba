"""The few shapes that a CUDA graph is captured for, and padding up to them. No device is involved."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

USERS = (1, 4, 16)
CANDIDATES = (32, 128, 512, 2048)
MOST_CANDIDATES = 8192  # over all the users of a launch
MOST_PAIRS = 512 * 1024  # of a step and a candidate; an attention network keeps a row of floats for each
SHORTEST = 16  # padding a history up to here costs too little to deserve another shape


class Shape(NamedTuple):
    """Fields are named as the graphs name their free axes."""

    B: int
    T: int
    C: int

    def of(self, axes: Sequence[int | str]) -> tuple[int, ...]:
        return tuple(getattr(self, axis) if isinstance(axis, str) else axis for axis in axes)


class Buckets:
    """Lengths fall by quarters from `longest`, so no history is padded to over four times its length."""

    def __init__(self, longest: int, candidates: Sequence[int] = CANDIDATES) -> None:
        lengths = [longest]
        while lengths[-1] // 4 >= SHORTEST:
            lengths.append(-(-lengths[-1] // 4))
        self.shapes = [
            Shape(users, steps, count)
            for users, steps, count in product(USERS, sorted(lengths), candidates)
            if (users * count <= MOST_CANDIDATES and users * steps * count <= MOST_PAIRS)
            or (users, count) == (1, candidates[0])
        ]

    def holding(self, users: int, steps: int, candidates: int) -> Shape | None:
        """The smallest shape that is at least this large on each axis."""
        return next(
            (at for at in self.shapes if users <= at.B and steps <= at.T and candidates <= at.C), None
        )

    def most_candidates(self, steps: int) -> int:
        return max(shape.C for shape in self.shapes if steps <= shape.T)


def padded(arrays: Sequence[np.ndarray], shape: Sequence[int], dtype: type = np.float32) -> np.ndarray:
    """Stack each user's array into `shape`, with zeros after it on each axis and for the missing users."""
    batch: np.ndarray = np.zeros(shape, dtype)
    for row, array in zip(batch, arrays, strict=False):
        row[tuple(map(slice, array.shape))] = array
    return batch
