"""Put the cases to a recommender, and turn its answers into metrics."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from penchant_train.evaluation.cases import IMPRESSIONS, Case
from penchant_train.evaluation.holdout import Holdout
from penchant_train.evaluation.metrics import CUTOFFS, ClickMetrics, ListMetrics
from penchant_train.evaluation.replay import ScoresItems, Visit, score_pages


class Recommender(ScoresItems, Protocol):
    gives_probabilities: bool

    def places(self, visit: Visit, items: Sequence[str]) -> np.ndarray:
        """Where the items stand in the list of all, from 1. Infinite for one that is not listed."""


class TopN(NamedTuple):
    new: ListMetrics  # of the cases that want a new item, on lists without the items that they have seen
    with_repeats: ListMetrics  # of all the cases


def measure_clicks(
    recommender: Recommender, holdout: Holdout, cases: Sequence[Case]
) -> dict[str, ClickMetrics]:
    """On impressions, or against each kind of negative."""
    log, probabilities = holdout.log, recommender.gives_probabilities
    if holdout.on_impressions:
        case_of = np.full(log.users.vocabulary.size, -1)
        case_of[log.users.vocabulary.rows([case.visit.user_id for case in cases])] = np.arange(len(cases))
        rows = np.flatnonzero(holdout.held & log.shown & (case_of[log.user] >= 0))
        scores, users = score_pages(recommender, log, rows), case_of[log.user[rows]]
        pages, arrived = log.pages(rows), log.arrived(rows)[:, 0]
        return {IMPRESSIONS: ClickMetrics(users, log.clicked[rows], scores, probabilities, pages, arrived)}
    answers: dict[str, list[tuple[int, bool, float]]] = defaultdict(list)
    for user, case in enumerate(cases):
        own, *others = recommender.score(case.visit, [case.positive, *case.negatives.values()]).tolist()
        for way, other in zip(case.negatives, others, strict=True):
            answers[way] += (user, True, own), (user, False, other)
    metrics = {}
    for way, pairs in answers.items():
        users, labels, scores = map(np.array, zip(*pairs, strict=True))
        metrics[way] = ClickMetrics(users, labels, scores, probabilities)
    return metrics


def measure_lists(recommender: Recommender, cases: Sequence[Case], cutoffs: Sequence[int] = CUTOFFS) -> TopN:
    """One ranking for each case serves both: an item moves up a place for each seen item above it."""
    of_new, of_all = [], []
    for case in cases:
        places = recommender.places(case.visit, [*case.wanted, *case.new, *set(case.seen)])
        wanted, new, seen = (
            np.sort(part[part < np.inf])
            for part in np.split(places, np.cumsum([len(case.wanted), len(case.new)]))
        )
        of_all.append(wanted)
        if case.new:
            of_new.append(new - seen.searchsorted(new))
    return TopN(
        ListMetrics(of_new, [len(case.new) for case in cases if case.new], cutoffs),
        ListMetrics(of_all, [len(case.wanted) for case in cases], cutoffs),
    )
