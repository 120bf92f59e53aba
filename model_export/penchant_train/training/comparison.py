"""A model in training beside the serving version, on held rows that neither has learned from."""

import math
from typing import Literal

import numpy as np
from scipy.special import expit

from penchant.bundles.bundle import HeadToHead, Verdict
from penchant.records.feedback import CLICK
from penchant.scoring.model import Model
from penchant.signals.units import is_repeat
from penchant_train.data.dataset import Dataset
from penchant_train.data.labels import labels_of
from penchant_train.data.negatives import Negatives
from penchant_train.data.splitting import some_pages
from penchant_train.evaluation.evaluate import add_new_items
from penchant_train.evaluation.metrics import ClickMetrics, resampled
from penchant_train.evaluation.replay import ServedModel, Visit, item_ids, requests
from penchant_train.export.gate import Serving, lower_auc, lower_level, shortfalls
from penchant_train.training.signals import SignalFit
from penchant_train.training.validation import Validation

FEWEST_CLICKS, FEWEST_USERS = 30, 10
MOST_PAGES, MOST_ROWS = 3_000, 50_000
NEGATIVES = 8  # for each click without impressions, drawn by popularity; and as many uniformly


class Review:
    """Made once the model is calibrated, and before it has learned from the held rows."""

    def __init__(self, serving: Serving, validation: Validation, signals: SignalFit | None) -> None:
        self._serving, self._validation, self._signals = serving, validation, signals
        self._scorer, self._old = validation.objective.scorer, serving.bundle.manifest
        dataset, held, random = validation.dataset, validation.targets, np.random.default_rng(0)
        later = held[dataset.timestamp[held] > self._old.trained_on[1]] if self._old.trained_on else held[:0]
        is_later, are_rates = can_judge(dataset, later), validation.labels.are_rates
        rows = later if is_later else held
        a_page = len(rows) / (dataset.pages(rows)[-1] + 1) if are_rates else 1
        self._rows = some_pages(dataset, rows, min(round(MOST_PAGES * a_page), MOST_ROWS), random)
        clicks = np.bincount(dataset.history, minlength=dataset.items.vocabulary.size)
        sources = [Negatives(dataset, weights) for weights in (clicks, np.sign(clicks))]
        self._candidates, labels = validation.labels.candidates(self._rows, sources, NEGATIVES, random)
        self._outcomes = (dataset.target or CLICK, *dataset.goals)
        self._served = self._served_scores() if is_later or are_rates else {}
        self._comparisons: dict[str, HeadToHead] = {}
        if is_later:
            own, reached = self._own_scores(), dataset.reached[self._rows].T
            for name, truth in zip(self._outcomes, (labels, *reached), strict=True):
                if name in self._served and truth.sum() >= FEWEST_CLICKS / 2:
                    self._compare(name, truth, own[name])

    def verdict(self) -> Verdict:
        """On the finished model, whose scores' level is that which would serve."""
        card, validation, goals = self._scorer.card, self._validation, dict(self._comparisons)
        dataset, held, comparison = validation.dataset, validation.targets, goals.pop(self._outcomes[0], None)
        clicks, others = dataset.clicked[held].sum(), validation.labels.negatives_for(held)
        error = math.sqrt((1 / clicks + 1 / others) / 12)  # of an AUC near chance
        reasons = list(shortfalls(card, self._old, comparison, error))
        for goal, found in goals.items():
            reasons += lower_auc(f"{goal} AUC", found)
        if validation.labels.are_rates:
            own, showings = (
                self._own_scores(),
                dict(zip(self._outcomes, dataset.observed[held].sum(0), strict=True)),
            )
            for name, served in self._served.items():
                reasons += lower_level(name, own[name].mean(), served.mean(), showings[name])
        outcome: Literal["held", "passed"] = "held" if reasons else "passed"
        return Verdict(
            outcome=outcome,
            against=self._serving.version,
            reasons=tuple(reasons),
            comparison=comparison,
            goals=goals,
        )

    def _compare(self, name: str, labels: np.ndarray, scores: np.ndarray) -> None:
        dataset = self._validation.dataset
        users = np.unique(dataset.user[self._rows], return_inverse=True)[1].repeat(scores.shape[1])
        figure, count = "AUC" if self._validation.labels.are_rates else "per-user AUC", users.max() + 1

        def aucs(scores: np.ndarray) -> np.ndarray:
            """On all users, and then on resamples of them, which are the same for both models."""
            metrics = ClickMetrics(users, labels.ravel(), scores.ravel(), False)
            return np.array([each[figure] for each in (metrics(np.ones(count)), *resampled(metrics, count))])

        new, old = aucs(scores), aucs(self._served[name])
        if not np.isnan(new[0]):
            error = np.nanstd(new[1:] - old[1:])
            self._comparisons[name] = HeadToHead(
                rows=len(scores), auc=new[0], serving_auc=old[0], standard_error=error
            )

    def _own_scores(self) -> dict[str, np.ndarray]:
        """By outcome, [M, K], as its bundle would give them."""
        scorer, signals, asked = self._scorer, self._signals, (self._rows, self._candidates)
        parts = self._validation.parts(*asked)
        if not (signals and scorer.signals):
            return {self._outcomes[0]: expit(scorer.card.blend(*parts))}
        measured = signals.log.signals(*asked)
        own, blend = signals.logits(scorer.signals, *asked, measured), scorer.card.blend
        blended = blend(*parts, own[..., 0], is_repeat(measured))
        logits = blended, *np.moveaxis(blend.of_goals(own, blended), 2, 0)
        return dict(zip(self._outcomes, map(expit, logits), strict=True))

    def _served_scores(self) -> dict[str, np.ndarray]:
        """Likewise, as a server would have given them, with the new items in its live catalogue."""
        dataset, rows = self._validation.dataset, self._rows
        model = Model(self._serving.bundle.path, engine="onnx", device="cpu", threads=1)
        add_new_items(model, dataset)
        served, ids = ServedModel(model, dataset), item_ids(dataset)
        first, goals = self._outcomes[0], [goal for goal in dataset.goals if goal in self._old.goals]
        scores = {name: np.empty(self._candidates.shape) for name in (first, *goals)}
        for page in requests(dataset, rows):
            asked = ids[self._candidates[page]]
            answer = model.answer(served.query(Visit.of(dataset, rows[page]), asked.ravel().tolist()))
            for name, found in scores.items():
                found[page] = (answer.scores if name == first else answer.goals[name]).reshape(asked.shape)
        return scores


def can_judge(dataset: Dataset, rows: np.ndarray) -> bool:
    fewer = min(dataset.clicked[rows].sum(), labels_of(dataset).negatives_for(rows))
    return bool(fewer >= FEWEST_CLICKS and len(np.unique(dataset.user[rows])) >= FEWEST_USERS)
