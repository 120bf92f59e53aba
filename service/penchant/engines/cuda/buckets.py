"""The few shapes that a CUDA graph is captured for. No device is involved."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

USERS = (1, 4, 16)
CANDIDATES = (32, 128, 512, 2048)
MOST_CANDIDATES = 8192  # over all the users of a launch
MOST_PAIRS = 512 * 1024  # of a step and a candidate; an attention network keeps a row of floats for each
SHORTEST = 16  # padding a history up to here costs too little to deserve another shape


class Bucket(NamedTuple):
    """Fields are named as the graphs name their free axes."""

    B: int
    T: int
    C: int

    def __str__(self) -> str:
        return f"{self.B} users, {self.T} steps and {self.C} candidates"


class Buckets:
    """Lengths fall by quarters from `longest`, so no history is padded to over four times its length.

    A `longest` of 0 is for models whose scoring reads no steps, and holds a history of any length.
    """

    def __init__(self, longest: int, candidates: Sequence[int] = CANDIDATES) -> None:
        lengths = [longest]
        while lengths[-1] // 4 >= SHORTEST:
            lengths.append(-(-lengths[-1] // 4))
        self.lengths = lengths
        self.shapes = [
            Bucket(users, steps, count)
            for users, steps, count in product(USERS, sorted(lengths), candidates)
            if (users * count <= MOST_CANDIDATES and users * steps * count <= MOST_PAIRS)
            or (users, count) == (1, candidates[0])
        ]

    def holding(self, users: int, steps: int, candidates: int) -> Bucket | None:
        """The smallest shape that is at least this large on each axis."""
        steps = min(steps, self.lengths[0])
        return next(
            (at for at in self.shapes if users <= at.B and steps <= at.T and candidates <= at.C), None
        )

    def most_candidates(self, steps: int) -> int:
        return max(shape.C for shape in self.shapes if min(steps, self.lengths[0]) <= shape.T)
