"""The held-out targets that stop training and calibrate the scores."""

import math

import numpy as np
import torch

from penchant.errors import UserError
from penchant_train.batches import serving_batches
from penchant_train.dataset import Dataset
from penchant_train.losses import Objective
from penchant_train.negatives import Negatives

MOST_USERS = 3_000
MOST_IMPRESSIONS = 200_000
NEGATIVES = 20
FEWEST_EVENTS = 50


def split(dataset: Dataset, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Places of the training targets and of the validation targets.

    Only a sample of the users gives up its newest events, so that the model still learns from the newest days.
    """
    held = _late_impressions(dataset, random) if dataset.has_impressions else _last_events(dataset, random)
    return np.flatnonzero(~held).astype(np.int32), np.flatnonzero(held)


def _last_events(dataset: Dataset, random: np.random.Generator) -> np.ndarray:
    has_history = dataset.end > dataset.start
    if has_history.sum() < FEWEST_EVENTS or np.ptp(dataset.item) < 2:
        raise UserError(
            f"too little data: {has_history.sum()} of {len(has_history)} events follow an earlier one by the same "
            f"user. Training needs at least {FEWEST_EVENTS} of those, and three items"
        )
    last = np.flatnonzero((np.diff(dataset.user, append=-1) != 0) & has_history)
    count = min(MOST_USERS, -(-len(last) // 2), max(1, len(dataset.user) // 50))
    held = np.zeros(len(dataset.user), bool)
    held[random.choice(last, count, replace=False)] = True
    return held


def _late_impressions(dataset: Dataset, random: np.random.Generator) -> np.ndarray:
    late = dataset.timestamp >= np.quantile(dataset.timestamp, 0.8)
    sampled = random.random(dataset.users.vocabulary.size) < min(0.5, MOST_IMPRESSIONS / late.sum())
    held = late & sampled[dataset.user]
    if len(held) < FEWEST_EVENTS or any(len(np.unique(dataset.clicked[part])) < 2 for part in (held, ~held)):
        raise UserError(
            f"too little data: {len(dataset.history)} clicks in {len(held)} impressions. The newest fifth, which "
            "validates, and the rest, which trains, each need clicks and non-clicks from several users"
        )
    return held


class Validation:
    def __init__(self, objective: Objective, targets: np.ndarray) -> None:
        self._objective, self._dataset = objective, objective.dataset
        size = 2048 if self._dataset.has_impressions else 128
        self._batches = serving_batches(self._dataset, targets, objective.recipe.history_length, size)
        self._by_popularity = Negatives(self._dataset, objective.clicks_by_item)

    def metrics(self) -> dict[str, float]:
        """Without impressions: against negatives drawn by popularity, so that popularity alone scores 0.5."""
        from sklearn.metrics import log_loss, roc_auc_score

        logits, labels = self._logits(self._by_popularity, with_prior=False)
        if not self._dataset.has_impressions:
            return {"auc": float(np.mean(np.sign(logits[:, :1] - logits[:, 1:]) + 1) / 2)}
        scores = torch.from_numpy(logits[:, 0]).double().sigmoid().numpy()
        return {"auc": float(roc_auc_score(labels, scores)), "log_loss": float(log_loss(labels, scores))}

    def calibration(self) -> tuple[float, float]:
        """The scale and shift that make the logits log-odds.

        With impressions, of a click. Without, of being the true item in a pair, whose other item is drawn
        uniformly or, where the model has no popularity prior, by popularity.
        """
        from sklearn.linear_model import LogisticRegression

        prior = self._objective.scorer.card.popularity_prior
        uniformly = Negatives(self._dataset, np.sign(self._objective.clicks_by_item))
        logits, labels = self._logits(uniformly if prior else self._by_popularity, prior)
        balance = None if self._dataset.has_impressions else "balanced"
        fit = LogisticRegression(class_weight=balance, tol=1e-8).fit(
            logits.reshape(-1, 1).astype(float), labels.ravel()
        )
        scale, shift = float(fit.coef_[0, 0]), float(fit.intercept_[0])
        # A few validation targets can give a slope that would flatten or reverse the order.
        safe = max(scale, 0.05)
        return safe, shift + (scale - safe) * float(logits.mean()) + math.log(
            self._objective.recipe.nonclicks_kept
        )

    @torch.no_grad()
    def _logits(self, negatives: Negatives, with_prior: bool) -> tuple[np.ndarray, np.ndarray]:
        """Logits and labels, [targets, K]: each target's own item, and then any negatives."""
        objective, dataset, random = self._objective, self._dataset, np.random.default_rng(0)
        objective.scorer.eval()
        logits, labels = [], []
        for batch in self._batches:
            rows = dataset.item[batch.targets][..., None]
            if not dataset.has_impressions:
                rows = np.concatenate([rows, negatives.for_each(batch.targets, NEGATIVES, random)[0]], 2)
            state, [vectors] = objective.encode(batch, rows)
            scored = objective.logits(state, np.indices(batch.live.shape)[1], vectors)
            if with_prior:
                scored += objective.scorer.prior[objective.tensor(rows)]
            logits.append(scored.cpu().numpy()[batch.live])
            labels.append(
                dataset.clicked[batch.targets[batch.live]][:, None] & (np.arange(rows.shape[2]) == 0)
            )
        return np.concatenate(logits), np.concatenate(labels)
