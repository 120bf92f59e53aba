"""Made-up requests. Users and candidates rotate, because a cached answer is no measurement."""

import random
from collections.abc import Sequence
from typing import NamedTuple

USERS = 256


class Shape(NamedTuple):
    steps: int  # T
    candidates: int  # C

    def __str__(self) -> str:
        return f"{self.steps:,} history items and {self.candidates:,} candidates"


class Request(NamedTuple):
    user_id: str
    history: list[str]
    candidates: list[str]

    def body(self) -> dict[str, object]:
        """For /v1/score. The history is left out, so that the server must read its store."""
        return {"user_id": self.user_id, "candidates": self.candidates}


def draw_requests(
    items: Sequence[str], shape: Shape, count: int = USERS, first_user: int = 0
) -> list[Request]:
    """One for each of `count` users, the same on every run."""
    draw = random.Random(first_user).choices
    return [
        Request(f"u{user}", draw(items, k=shape.steps), draw(items, k=shape.candidates))
        for user in range(first_user, first_user + count)
    ]
