"""The held-out targets that stop training and calibrate the scores."""

import math

import numpy as np
import torch

from penchant.errors import UserError
from penchant_train.data.batches import serving_batches
from penchant_train.data.dataset import Dataset
from penchant_train.data.negatives import Negatives
from penchant_train.training.losses import Objective

MOST_USERS = 3_000
MOST_IMPRESSIONS = 200_000
NEGATIVES = 20
FEWEST_EVENTS = 50
FEWEST_TARGETS = 300
LEAST_SCALE = 0.05
RATE_CLICKS = 10_000  # fix a click rate to about 1%


def split(dataset: Dataset, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Places of the training targets and of the validation targets.

    Only some users give up their newest events, so that the model still learns from the newest days.
    """
    held = _late_impressions(dataset, random) if dataset.has_impressions else _last_events(dataset, random)
    return np.flatnonzero(~held).astype(np.int32), np.flatnonzero(held)


def _last_events(dataset: Dataset, random: np.random.Generator) -> np.ndarray:
    has_history = dataset.end > dataset.start
    if has_history.sum() < FEWEST_EVENTS or np.ptp(dataset.item) < 2:
        raise UserError(
            f"too little data: {has_history.sum()} of {len(has_history)} events follow an earlier one by the "
            f"same user. Training needs {FEWEST_EVENTS} of those, and three items. Events with one timestamp "
            "do not follow each other: name a finer time with --column timestamp=NAME, "
            "or what orders them with --column order=NAME"
        )
    last = np.flatnonzero((np.diff(dataset.user, append=-1) != 0) & has_history)
    wanted = min(MOST_USERS, len(dataset.user) // 50 + 1)
    chosen = random.choice(last, min(wanted, -(-len(last) // 2)), replace=False)
    held = np.zeros(len(dataset.user), bool)
    for back in range(-(-min(wanted, FEWEST_TARGETS) // len(chosen))):  # several each, if users are few
        held[np.maximum(chosen - back, 0)] = True
    return held & has_history


def _late_impressions(dataset: Dataset, random: np.random.Generator) -> np.ndarray:
    late = dataset.timestamp >= np.quantile(dataset.timestamp, 0.8)
    users = random.permutation(np.unique(dataset.user[late]))
    sampled = users[: math.ceil(len(users) * min(0.5, MOST_IMPRESSIONS / late.sum()))]
    held = late & np.isin(dataset.user, sampled)
    if len(held) < FEWEST_EVENTS or any(len(np.unique(dataset.clicked[part])) < 2 for part in (held, ~held)):
        raise UserError(
            f"too little data: {len(dataset.history)} clicks in {len(held)} impressions. The newest fifth, "
            "which validates, and the rest, which trains, each need both clicks and non-clicks"
        )
    return held


class Validation:
    def __init__(self, objective: Objective, targets: np.ndarray) -> None:
        self._objective, self._dataset, self._targets = objective, objective.dataset, targets
        self._by_popularity = Negatives(self._dataset, objective.clicks_by_item)

    def metrics(self) -> dict[str, float]:
        """Without impressions: against negatives drawn by popularity, so that popularity alone scores 0.5."""
        logits, labels = self._logits(self._targets, self._by_popularity)
        if self._dataset.has_impressions:
            return _click_metrics(logits, labels)
        return {"auc": float(np.mean(np.sign(logits[:, :1] - logits[:, 1:]) + 1) / 2)}

    def calibrate(self) -> dict[str, float]:
        """Set the scale and shift that make the logits log-odds, and return the metrics that this changes.

        With impressions, the odds of a click. Without, of being the true item in a pair, whose other item is
        drawn uniformly or, where the model has no popularity prior, by popularity.
        """
        from sklearn.linear_model import LogisticRegression

        dataset, scorer = self._dataset, self._objective.scorer
        uniformly = Negatives(dataset, np.sign(self._objective.clicks_by_item))
        negatives = uniformly if scorer.card.popularity_prior else self._by_popularity
        logits, labels = self._logits(self._targets, negatives, with_prior=True)
        fit = LogisticRegression(class_weight=None if dataset.has_impressions else "balanced", tol=1e-8)
        fit.fit(logits.reshape(-1, 1), labels.ravel())
        # A few validation targets can give a slope that would flatten or reverse the order.
        scale = max(float(fit.coef_[0, 0]), LEAST_SCALE)
        shift = float(fit.intercept_[0] + (fit.coef_[0, 0] - scale) * logits.mean())
        metrics = {}
        if dataset.has_impressions:
            shift = _shift_for(self._recent_rate(), scale * logits)
            metrics = _click_metrics(scale * logits + shift, labels)
            shift += math.log(scorer.recipe.nonclicks_kept)
        scorer.card.scale, scorer.card.shift = scale, scale * scorer.card.shift + shift
        return metrics

    def _recent_rate(self) -> float:
        """The validation rows' click rate, steadied by the same users' earlier rows where clicks are few."""
        dataset, own = self._dataset, self._dataset.clicked[self._targets]
        rows = np.flatnonzero(np.isin(dataset.user, dataset.user[self._targets]))
        clicked = dataset.clicked[rows[np.argsort(-dataset.timestamp[rows], kind="stable")]]
        steady = clicked[: max(len(own), int(np.searchsorted(np.cumsum(clicked), RATE_CLICKS)))].mean()
        # A gap of over two standard errors is no chance: the rate has moved, and the newest one counts.
        chance = 2 * own.std() / math.sqrt(len(own))
        return float(np.clip(steady, own.mean() - chance, own.mean() + chance))

    @torch.no_grad()
    def _logits(
        self, targets: np.ndarray, negatives: Negatives, with_prior: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Logits and labels, [targets, K]: each target's own item, and then any negatives."""
        objective, dataset, random = self._objective, self._dataset, np.random.default_rng(0)
        objective.scorer.eval()
        logits, labels = [], []
        size = 2048 if dataset.has_impressions else 128
        for batch in serving_batches(dataset, targets, objective.recipe.history_length, size):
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
        return np.concatenate(logits).astype(float), np.concatenate(labels)


def _shift_for(rate: float, logits: np.ndarray) -> float:
    """What to add to the logits for their mean probability to be `rate`."""
    from scipy.optimize import brentq
    from scipy.special import expit

    reach = np.abs(logits).max() + 50
    return brentq(lambda shift: expit(logits + shift).mean() - rate, -reach, reach)


def _click_metrics(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    from sklearn.metrics import roc_auc_score

    loss = np.logaddexp(0, np.where(labels, -logits, logits)).mean()
    return {"auc": float(roc_auc_score(labels.ravel(), logits.ravel())), "log_loss": float(loss)}
