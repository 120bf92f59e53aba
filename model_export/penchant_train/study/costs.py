"""What models cost to train and to serve."""

from collections.abc import Mapping, Sequence
from statistics import mean
from typing import NamedTuple

import numpy as np

from penchant.reports.report import Row
from penchant.reports.timing import interleave
from penchant.scoring.query import Query
from penchant_train.models.recipe import Recipe
from penchant_train.study.runs import Runs

CANDIDATES = 100
REQUESTS = 200
TIMING_SECONDS = 1.0
NOTE = (
    f"Serving is the median time to score {CANDIDATES} candidates for a user of this log, on one CPU thread."
)


class Expense(NamedTuple):
    training: float  # seconds
    clock: str
    serving: float  # milliseconds

    def cells(self) -> Row:
        return {f"training, {self.clock}": self.training, "serving, ms": self.serving}


def measure(runs: Runs, recipes: Mapping[str, Sequence[Recipe]]) -> dict[str, Expense]:
    key, clock = ("cpu_seconds", "CPU seconds") if runs.device == "cpu" else ("seconds", "GPU seconds")
    models = {name: runs.model(each[0]) for name, each in recipes.items()}
    requests = _requests(runs, max(model.rule.length for model in models.values()))
    timings = interleave({name: model.answer for name, model in models.items()}, requests, TIMING_SECONDS)
    return {
        name: Expense(mean(runs.training(recipe)[key] for recipe in each), clock, timings[name].milliseconds)
        for name, each in recipes.items()
    }


def _requests(runs: Runs, steps: int) -> list[Query]:
    items, random = runs.holdout.past.items.vocabulary.ids, np.random.default_rng(0)
    return [
        Query(
            case.visit.user_id,
            [items[at] for at in random.integers(len(items), size=CANDIDATES)],
            case.seen[-steps:],
            case.visit.context,
        )
        for case in runs.cases.asked[:REQUESTS]
    ]
