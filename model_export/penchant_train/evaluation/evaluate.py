"""Putting the trials to a recommender."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from penchant_train.evaluation.metrics import CUTOFFS, ClickMetrics, ListMetrics
from penchant_train.evaluation.recommenders import Recommender
from penchant_train.evaluation.trials import IMPRESSIONS, Trial


def mark_clicks(recommender: Recommender, trials: Sequence[Trial]) -> dict[str, ClickMetrics]:
    """On impressions, or against each kind of negative."""
    answers: dict[str, list[tuple[int, bool, float]]] = defaultdict(list)
    for user, trial in enumerate(trials):
        for moment, item_id, clicked, negatives in trial.questions:
            own, *rivals = recommender.score(moment, [item_id, *negatives.values()]).tolist()
            if not negatives:
                answers[IMPRESSIONS].append((user, clicked, own))
            for way, rival in zip(negatives, rivals, strict=True):
                answers[way] += (user, True, own), (user, False, rival)
    marks = {}
    for way, rows in answers.items():
        users, labels, scores = map(np.array, zip(*rows, strict=True))
        marks[way] = ClickMetrics(users, labels, scores, recommender.gives_probabilities)
    return marks


def mark_lists(
    recommender: Recommender, trials: Sequence[Trial], cutoffs: Sequence[int] = CUTOFFS
) -> ListMetrics:
    places = [recommender.places(trial) for trial in trials]
    return ListMetrics(places, [len(trial.wanted) for trial in trials], cutoffs)
