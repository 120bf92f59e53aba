"""The held-out targets that stop training, calibrate the scores, and give the figures that `train` prints."""

import math

import numpy as np
import torch

from penchant.bundles.blend import Blend
from penchant_train.data.batches import serving_batches
from penchant_train.data.dataset import Dataset
from penchant_train.data.negatives import Negatives
from penchant_train.data.splitting import some_pages
from penchant_train.training.blending import fit_line, thinned_shift
from penchant_train.training.losses import Objective

NEGATIVES = 20
RATE_CLICKS = 10_000  # fix a click rate to about 1%


class Validation:
    def __init__(self, objective: Objective, targets: np.ndarray) -> None:
        self.objective, self.dataset, self.labels = objective, objective.dataset, objective.labels
        self.targets = some_pages(self.dataset, targets, self.labels.most_validated, np.random.default_rng(0))
        self._by_popularity = Negatives(self.dataset, objective.clicks_by_item)

    def metrics(self) -> dict[str, float]:
        """Without impressions: against negatives drawn by popularity, so that popularity alone scores 0.5."""
        candidates, labels = self._candidates(self._by_popularity)
        sequence, _ = self.parts(self.targets, candidates)
        return self.labels.figures(self.targets, sequence + self.labels.shift, labels)

    def calibrate(self) -> dict[str, float]:
        """Set the scale and shift that make the sequence model's logits log-odds, and return its figures.

        With impressions, the odds of a click. Without, of being the true item in a pair, whose other item is
        drawn uniformly or, where the model has no popularity prior, by popularity.
        """
        card, uniformly = (
            self.objective.scorer.card,
            Negatives(self.dataset, np.sign(self.objective.clicks_by_item)),
        )
        candidates, labels = self._candidates(uniformly if card.popularity_prior else self._by_popularity)
        logits = np.add(*self.parts(self.targets, candidates))
        scale, shift = fit_line(logits, labels)
        if self.labels.are_rates:
            shift = self.shift_for(scale * logits, self.targets)
        card.blend = Blend.of_sequence(scale, shift)
        return (
            self.labels.figures(self.targets, scale * logits + shift, labels) if self.labels.are_rates else {}
        )

    def match_click_rate(self) -> None:
        """Set the shift again, after the sequence model has learned more."""
        blend = self.objective.scorer.card.blend
        logits = blend(*self.parts(self.targets, self.dataset.item[self.targets, None]))
        blend.shift(self.shift_for(logits, self.targets))

    def shift_for(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """What gives these impressions' logits the recent click rate."""
        rate, kept = recent_rate(self.dataset, self.targets), self.objective.recipe.nonclicks_kept
        return thinned_shift(rate, logits, self.dataset.clicked[targets], kept)

    def _candidates(self, negatives: Negatives) -> tuple[np.ndarray, np.ndarray]:
        return self.labels.candidates(self.targets, [negatives], NEGATIVES, np.random.default_rng(0))

    @torch.no_grad()
    def parts(
        self, targets: np.ndarray, candidates: np.ndarray, plain: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """targets: [M] ascending; candidates: [M, K] rows -> the sequence model's logits, and the prior's"""
        objective, logits = self.objective, np.empty(candidates.shape)
        objective.scorer.eval()
        size = 2048 if candidates.shape[1] == 1 else 128
        for batch in serving_batches(self.dataset, targets, objective.recipe.history_length, size):
            places = targets.searchsorted(batch.targets)
            state, [vectors] = objective.encode(batch, candidates[places], plain=plain)
            scored = objective.logits(state, np.indices(batch.live.shape)[1], vectors)
            logits[places[batch.live]] = scored.cpu().numpy()[batch.live]
        return logits, objective.scorer.prior.cpu().numpy()[candidates]


def recent_rate(dataset: Dataset, held: np.ndarray, outcome: int = 0) -> float:
    """The held impressions' rate of an outcome, steadied by earlier rows where it is rare."""
    rows = np.flatnonzero(dataset.shown)
    rows = rows[np.argsort(-dataset.timestamp[rows], kind="stable")]
    enough = max(len(held), int(np.searchsorted(np.cumsum(dataset.outcomes(rows)[:, outcome]), RATE_CLICKS)))
    steady, own = dataset.rates(rows[:enough])[outcome], dataset.rates(held)[outcome]
    # A gap of over two standard errors is no chance: the rate has moved, and the newest one counts.
    chance = 2 * math.sqrt(max(own, steady) * (1 - own) / dataset.observed[held, outcome].sum())
    return float(np.clip(steady, own - chance, own + chance))
