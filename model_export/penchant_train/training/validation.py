"""The held-out targets that stop training, calibrate the scores, and give the figures that `train` prints."""

import math

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from penchant.bundles.blend import Blend
from penchant_train.data.batches import serving_batches
from penchant_train.data.negatives import Negatives
from penchant_train.data.splitting import some_pages
from penchant_train.evaluation.metrics import aucs_by_group
from penchant_train.training.losses import Objective

MOST_CLICKS = 4_000  # without impressions, each is set against NEGATIVES items after every epoch
NEGATIVES = 20
LEAST_SCALE = 0.05
RATE_CLICKS = 10_000  # fix a click rate to about 1%


class Validation:
    def __init__(self, objective: Objective, targets: np.ndarray) -> None:
        self._objective, self.dataset = objective, objective.dataset
        if not self.dataset.has_impressions:
            targets = some_pages(self.dataset, targets, MOST_CLICKS, np.random.default_rng(0))
        self.targets = targets
        self._by_popularity = Negatives(self.dataset, objective.clicks_by_item)

    def metrics(self) -> dict[str, float]:
        """Without impressions: against negatives drawn by popularity, so that popularity alone scores 0.5."""
        candidates, labels = self._candidates(self._by_popularity)
        return self.figures(self.targets, self.logits(self.targets, candidates), labels)

    def figures(self, targets: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """logits, labels: [targets, K]. A page is a user's rows of one time."""
        if not self.dataset.has_impressions:
            return {"auc": float(np.mean(np.sign(logits[:, :1] - logits[:, 1:]) + 1) / 2)}
        logits, labels = logits.ravel(), labels.ravel()
        loss = np.logaddexp(0, np.where(labels, -logits, logits)).mean()
        figures = {"auc": float(roc_auc_score(labels, logits)), "log_loss": float(loss)}
        pages = self.dataset.pages(targets)
        aucs = aucs_by_group(pages, labels, logits)
        if np.mean(~np.isnan(aucs[pages])) > 0.1:  # or most pages hold a single item
            figures["page_auc"] = float(np.nanmean(aucs))
        return figures

    def calibrate(self) -> dict[str, float]:
        """Set the scale and shift that make the sequence model's logits log-odds, and return its figures.

        With impressions, the odds of a click. Without, of being the true item in a pair, whose other item is
        drawn uniformly or, where the model has no popularity prior, by popularity.
        """
        dataset, scorer = self.dataset, self._objective.scorer
        uniformly = Negatives(dataset, np.sign(self._objective.clicks_by_item))
        candidates, labels = self._candidates(
            uniformly if scorer.card.popularity_prior else self._by_popularity
        )
        logits = self.logits(self.targets, candidates) + scorer.prior.cpu().numpy()[candidates]
        fit = LogisticRegression(class_weight=None if dataset.has_impressions else "balanced", tol=1e-8)
        fit.fit(logits.reshape(-1, 1), labels.ravel())
        # A few validation targets can give a slope that would flatten or reverse the order.
        scale = max(float(fit.coef_[0, 0]), LEAST_SCALE)
        shift = float(fit.intercept_[0] + (fit.coef_[0, 0] - scale) * logits.mean())
        metrics = {}
        if dataset.has_impressions:
            shift = shift_for(self.recent_rate(), scale * logits)
            metrics = self.figures(self.targets, scale * logits + shift, labels)
        scorer.card.blend = Blend.of_sequence(scale, scale * self._objective.shift + shift)
        return metrics

    def match_click_rate(self) -> None:
        """Set the shift again, after the sequence model has learned more."""
        blend = self._objective.scorer.card.blend
        blend.shift(
            shift_for(
                self.recent_rate(), blend(*self.parts(self.targets, self.dataset.item[self.targets, None]))
            )
        )

    def parts(
        self, targets: np.ndarray, candidates: np.ndarray, plain: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sequence model's logits as a bundle gives them, and the prior's, [M, K]."""
        sequence = self.logits(targets, candidates, plain) - self._objective.shift
        return sequence, self._objective.scorer.prior.cpu().numpy()[candidates]

    def recent_rate(self) -> float:
        """The validation rows' click rate, steadied by earlier rows where clicks are few."""
        dataset, own = self.dataset, self.dataset.clicked[self.targets]
        rows = np.flatnonzero(dataset.shown)
        clicked = dataset.clicked[rows[np.argsort(-dataset.timestamp[rows], kind="stable")]]
        steady = clicked[: max(len(own), int(np.searchsorted(np.cumsum(clicked), RATE_CLICKS)))].mean()
        # A gap of over two standard errors is no chance: the rate has moved, and the newest one counts.
        chance = 2 * own.std() / math.sqrt(len(own))
        return float(np.clip(steady, own.mean() - chance, own.mean() + chance))

    def _candidates(self, negatives: Negatives) -> tuple[np.ndarray, np.ndarray]:
        """Rows and labels, [targets, K]: each target's own item, and then any negatives."""
        dataset, targets = self.dataset, self.targets
        rows = dataset.item[targets, None]
        if not dataset.has_impressions:
            rows = np.c_[rows, negatives.for_each(targets, NEGATIVES, np.random.default_rng(0))[0]]
        return rows, dataset.clicked[targets, None] & (np.arange(rows.shape[1]) == 0)

    @torch.no_grad()
    def logits(self, targets: np.ndarray, candidates: np.ndarray, plain: bool = False) -> np.ndarray:
        """The sequence model's, without the prior. targets: [M] ascending; candidates: [M, K] rows"""
        objective, logits = self._objective, np.empty(candidates.shape)
        objective.scorer.eval()
        size = 2048 if self.dataset.has_impressions else 128
        for batch in serving_batches(self.dataset, targets, objective.recipe.history_length, size):
            places = targets.searchsorted(batch.targets)
            state, [vectors] = objective.encode(batch, candidates[places], plain=plain)
            scored = objective.logits(state, np.indices(batch.live.shape)[1], vectors)
            logits[places[batch.live]] = scored.cpu().numpy()[batch.live]
        return logits


def shift_for(rate: float, logits: np.ndarray) -> float:
    """What to add to the logits for their mean probability to be `rate`."""
    reach = np.abs(logits).max() + 50
    return brentq(lambda shift: expit(logits + shift).mean() - rate, -reach, reach)


def slope_for(logits: np.ndarray, labels: np.ndarray) -> float:
    """What to multiply the logits by for them to be as sure as the labels allow."""
    return max(
        float(LogisticRegression().fit(logits.reshape(-1, 1), labels.ravel()).coef_[0, 0]), LEAST_SCALE
    )
