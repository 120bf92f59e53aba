"""The shape of a load test's traffic, stated once for `penchant load` and for plain `locust`.

A plain dataclass, because `penchant --help` imports it.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from penchant.errors import UserError

KINDS = ("score", "rank", "catalogue", "events")
MOST_USERS = 1_000_000
MOST_IDS = 10_000  # what a server takes in one request, by default


def _setting(default: object, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Profile:
    models: str = _setting("", "The models to ask, with commas. Default: all.")
    mix: str = _setting("score=70,rank=20,events=10", f"Weights of the kinds of request: {', '.join(KINDS)}.")
    candidates: str = _setting("10,50,100,500", "Candidate counts, each as likely as the others.")
    population: int = _setting(1000, "Made-up users.")
    history: int = _setting(100, "Events that each made-up user starts with.")
    skew: float = _setting(1.0, "The n-th user is asked for in proportion to 1 / n^skew.")
    rate: float = _setting(0.0, "Requests a second, with Poisson arrivals. 0 sends as fast as replies come.")

    def __post_init__(self) -> None:
        limits = {"population": (1, MOST_USERS), "history": (0, MOST_IDS), "skew": (0, 10), "rate": (0, 1e7)}
        for name, (least, most) in limits.items():
            if not least <= getattr(self, name) <= most:
                raise UserError(f"--{name} must be from {least} to {most:,.0f}, not {getattr(self, name)}")
        self.weights()
        self.counts()

    @classmethod
    def among(cls, options: object) -> "Profile":
        return cls(**{setting.name: getattr(options, setting.name) for setting in fields(cls)})

    def flags(self) -> list[str]:
        return [f"--{setting.name}={getattr(self, setting.name)}" for setting in fields(self)]

    def weights(self) -> dict[str, float]:
        try:
            pairs = (pair.split("=") for pair in self.mix.split(","))
            weights = {kind.strip(): float(weight) for kind, weight in pairs}
            if weights.keys() <= set(KINDS) and min(weights.values()) >= 0 < sum(weights.values()) < math.inf:
                return {kind: weight for kind, weight in weights.items() if weight}
        except ValueError:
            pass
        raise UserError(
            f"write --mix as score=70,events=30, with the kinds {', '.join(KINDS)}, not {self.mix}"
        )

    def counts(self) -> list[int]:
        counts = [int(part) if part.strip().isdecimal() else 0 for part in self.candidates.split(",")]
        if min(counts) < 1 or max(counts) > MOST_IDS:
            raise UserError(
                f"write --candidates as 10,500, each from 1 to {MOST_IDS:,}, not {self.candidates}"
            )
        return counts
