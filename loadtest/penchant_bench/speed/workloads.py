"""Made-up requests. Users and candidates rotate, because a cached answer is no measurement."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from penchant import Model

USERS = 256
SERIAL_AND_PARALLEL: dict[str, dict[str, Any]] = {
    "DIEN": {"kind": "dien"},
    "DIEN, scan": {"kind": "dien", "evolution": "scan"},
    "DIN": {"kind": "din"},
    "GRU": {"kind": "dien", "evolution": "gru"},
    "R-TCN": {"kind": "rtcn"},
}

load = partial(Model.load, device="cpu", threads=1)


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


def scoring(scorer: Any) -> Callable[[Request], Any]:
    """A contender that asks a `Model` or a `Peer`."""
    return lambda request: scorer.score(request.user_id, request.candidates, history=request.history)
