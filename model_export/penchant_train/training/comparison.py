"""A model in training beside the serving version, on held rows that neither has learned from."""

import math

import numpy as np

from penchant.bundles.bundle import HeadToHead
from penchant.scoring.model import Model
from penchant.signals.units import is_repeat
from penchant_train.data.dataset import Dataset
from penchant_train.data.labels import labels_of
from penchant_train.data.negatives import Negatives
from penchant_train.data.splitting import some_pages
from penchant_train.evaluation.evaluate import add_new_items
from penchant_train.evaluation.metrics import ClickMetrics, resampled
from penchant_train.evaluation.replay import ServedModel, Visit, item_ids, requests
from penchant_train.export.gate import Serving, changes_of_meaning, shortfalls, verdict_for
from penchant_train.training.signals import SignalFit
from penchant_train.training.validation import Validation

FEWEST_CLICKS, FEWEST_USERS = 30, 10
MOST_PAGES, MOST_ROWS = 3_000, 50_000
NEGATIVES = 8  # for each click without impressions, drawn by popularity; and as many uniformly


def review(serving: Serving, validation: Validation, signals: SignalFit | None) -> None:
    """Leave a verdict on the model's quality in its card."""
    card, old, dataset = validation.objective.scorer.card, serving.bundle.manifest, validation.dataset
    if any(changes_of_meaning(card, old)):
        return  # which holds it anyway
    held = validation.targets
    later = held[dataset.timestamp[held] > old.trained_on[1]] if old.trained_on else held[:0]
    comparison = _compare(serving, validation, signals, later) if can_judge(dataset, later) else None
    clicks = dataset.clicked[held].sum()
    error = math.sqrt((1 / clicks + 1 / validation.labels.negatives_for(held)) / 12)  # of an AUC near chance
    card.verdict = verdict_for(list(shortfalls(card, old, comparison, error)), serving.version, comparison)


def can_judge(dataset: Dataset, rows: np.ndarray) -> bool:
    fewer = min(dataset.clicked[rows].sum(), labels_of(dataset).negatives_for(rows))
    return bool(fewer >= FEWEST_CLICKS and len(np.unique(dataset.user[rows])) >= FEWEST_USERS)


def _compare(
    serving: Serving, validation: Validation, signals: SignalFit | None, rows: np.ndarray
) -> HeadToHead | None:
    dataset, random = validation.dataset, np.random.default_rng(0)
    are_rates = validation.labels.are_rates
    a_page = len(rows) / (dataset.pages(rows)[-1] + 1) if are_rates else 1
    rows = some_pages(dataset, rows, min(round(MOST_PAGES * a_page), MOST_ROWS), random)
    clicks = np.bincount(dataset.history, minlength=dataset.items.vocabulary.size)
    sources = [Negatives(dataset, weights) for weights in (clicks, np.sign(clicks))]
    candidates, labels = validation.labels.candidates(rows, sources, NEGATIVES, random)
    users = np.unique(dataset.user[rows], return_inverse=True)[1].repeat(candidates.shape[1])
    figure, count = "AUC" if are_rates else "per-user AUC", users.max() + 1

    def aucs(scores: np.ndarray) -> np.ndarray:
        """On all users, and then on resamples of them, which are the same for both models."""
        metrics = ClickMetrics(users, labels.ravel(), scores.ravel(), False)
        return np.array([each[figure] for each in (metrics(np.ones(count)), *resampled(metrics, count))])

    new = aucs(_logits(validation, signals, rows, candidates))
    old = aucs(_served_scores(serving, dataset, rows, candidates))
    if np.isnan(new[0]):
        return None
    error = np.nanstd(new[1:] - old[1:])
    return HeadToHead(rows=len(rows), auc=new[0], serving_auc=old[0], standard_error=error)


def _logits(
    validation: Validation, signals: SignalFit | None, rows: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """rows: [M]; candidates: [M, K] -> [M, K], in the order of the scores that its bundle would give"""
    scorer, parts = validation.objective.scorer, validation.parts(rows, candidates)
    if not (signals and scorer.signals):
        return scorer.card.blend(*parts)
    measured = signals.log.signals(rows, candidates)
    own = signals.logits(scorer.signals, rows, candidates, measured)
    return scorer.card.blend(*parts, own, is_repeat(measured))


def _served_scores(
    serving: Serving, dataset: Dataset, rows: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """As a server would have given them, with the new items in its live catalogue."""
    model, ids = Model(serving.bundle.path, engine="onnx", device="cpu", threads=1), item_ids(dataset)
    add_new_items(model, dataset)
    served, scores = ServedModel(model, dataset), np.empty(candidates.shape)
    numeric = [feature for feature in model.manifest.context_features if feature.is_number]
    for page in requests(dataset, rows):
        visit = Visit.of(dataset, rows[page.start])
        refused = {
            feature.name: None for feature in numeric if not feature.accepts(visit.context.get(feature.name))
        }
        visit = visit._replace(context={**visit.context, **refused})
        asked = ids[candidates[page]]
        scores[page] = served.score(visit, asked.ravel().tolist()).reshape(asked.shape)
    return scores
