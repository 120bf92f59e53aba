"""How much AUC each part of a model earns: what it loses when it is asked without that part."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from penchant.scoring.contributions import parts_of, without
from penchant.scoring.model import Model
from penchant_train.data.dataset import Dataset
from penchant_train.evaluation.cases import UNIFORM, Case
from penchant_train.evaluation.holdout import Holdout
from penchant_train.evaluation.measuring import measure_clicks
from penchant_train.evaluation.metrics import PAGE_AUC, Figures, Metrics, interval, resampled
from penchant_train.evaluation.replay import ServedModel
from penchant_train.evaluation.results import Earnings, Estimate

MOST_REQUESTS = 2000  # each is scored once for every part


def measure_earnings(model: Model, holdout: Holdout, cases: Sequence[Case], seed: int) -> Earnings:
    log, requests = holdout.log, len(cases)
    if holdout.on_impressions:
        requests = max(requests, log.pages(np.flatnonzero(holdout.held & log.shown))[-1] + 1)
    cases, ablated = cases[:: -(-requests // MOST_REQUESTS)], _Ablated(model, log)
    ways = measure_clicks(ablated, holdout, cases)
    way = UNIFORM if UNIFORM in ways else next(iter(ways))

    def figures(metrics: Metrics) -> list[Figures]:
        """On all the users, and then on each resampling of them."""
        return [metrics(np.ones(len(cases))), *resampled(metrics, len(cases), seed)]

    whole = figures(ways[way])
    earned: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for part in parts_of(model.manifest):
        ablated.part = part
        lesser = figures(measure_clicks(ablated, holdout, cases)[way])
        for name in filter(whole[0].__contains__, ("AUC", PAGE_AUC)):
            loss, *draws = (a[name] - b[name] for a, b in zip(whole, lesser, strict=True))
            earned[part][name] = Estimate(loss, *interval(draws))
    return Earnings(way, len(cases), dict(earned))


class _Ablated(ServedModel):
    """The first replay scores each request in every way, so that the counters need be worked out only once.
    Each later one gives back the scores without `part`."""

    gives_probabilities = False

    def __init__(self, model: Model, log: Dataset) -> None:
        super().__init__(model, log)
        self.part = ""
        self._scores: dict[str, deque[np.ndarray]] = defaultdict(deque)

    def score(self, *request: Any) -> np.ndarray:
        if self.part:
            return self._scores[self.part].popleft()
        query = self.query(*request)
        for part in parts_of(self._model.manifest):
            self._scores[part].append(self._model.answer(without(part, query)).scores)
        return self._model.answer(query).scores
