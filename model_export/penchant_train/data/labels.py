"""The two kinds of labels that a log can have. Each owns its validation rows, negatives and figures."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from penchant.bundles.bundle import Labels
from penchant.errors import UserError
from penchant_train.data.dataset import Dataset
from penchant_train.data.negatives import Negatives
from penchant_train.data.splitting import capped, last_events, newest
from penchant_train.evaluation.metrics import PAGE_AUC, ClickMetrics, Figures

FEWEST_TARGETS = 50
AUC_NOISE = 0.004  # the standard error over a few thousand users


class LabelKind(ABC):
    name: Labels
    are_rates: bool
    meaning: str
    most_validated: int  # targets that are scored after every epoch
    most_signal_targets: tuple[int, int]  # that train the signals' network, and that validate it
    baselines: tuple[str, ...]  # the signals that a model must beat
    baseline_words: str
    auc_words: str
    base_rate = shift = 0.0  # the click rate and its log-odds, from which a model's logits start

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def split(self, by_time: bool, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Places of the training targets and of the validation targets. Rows of one time stay together.

        Without `by_time`, times may differ in meaning between users, so some users' last events are held out.
        """
        counted = capped(self.dataset, random)
        late = self._late(counted, by_time, random)
        training, held = (np.flatnonzero(counted & part).astype(np.int32) for part in (~late, late))
        if not (len(training) and len(held)):
            raise UserError(f"too little data to both train and validate. Events to predict: {counted.sum()}")
        return training, held

    @abstractmethod
    def _late(self, counted: np.ndarray, by_time: bool, random: np.random.Generator) -> np.ndarray:
        """[N] bool: the rows to hold out."""

    @abstractmethod
    def candidates(
        self, targets: np.ndarray, sources: Sequence[Negatives], count: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows and labels, [..., K]: each target's own item, and then `count` from each source if need be."""

    @abstractmethod
    def negatives_for(self, targets: np.ndarray) -> float:
        """How many there are to set the targets' clicks against."""

    @abstractmethod
    def figures(self, targets: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> Figures:
        """logits, labels: [targets, K]"""

    @abstractmethod
    def best(self, epochs: Sequence[Figures]) -> Figures:
        """The latest of those that validate as well as any. A falling rate makes later epochs steadier."""


class ImpressionLabels(LabelKind):
    """Each row that was shown says whether it was clicked."""

    name, are_rates = "impressions", True
    meaning = "Scores are click rates, calibrated on the newest impressions."
    most_validated, most_signal_targets = 1_000_000, (1_000_000, 200_000)
    baselines = "item_rate_15m", "item_rate_2h", "item_rate_1d", "item_rate_14d"
    baseline_words, auc_words = "each item's recent click rate", "over all impressions"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self.base_rate = float(dataset.rates(dataset.shown)[0])
        self.shift = float(logit(self.base_rate))

    def _late(self, counted: np.ndarray, by_time: bool, random: np.random.Generator) -> np.ndarray:
        dataset = self.dataset
        if not np.ptp(dataset.timestamp):
            raise UserError(
                "every row has the same time, so there are no later ones to validate on. "
                "Name a finer time with --column timestamp=NAME"
            )
        late = newest(dataset, counted, 0.15)
        kinds = min(len(np.unique(dataset.clicked[counted & part])) for part in (~late, late))
        if counted.sum() < FEWEST_TARGETS or kinds < 2:
            raise UserError(
                f"too little data: {dataset.clicked.sum()} clicks in {dataset.shown.sum()} impressions. "
                "The newest rows, which validate, and the rest, which train, each need clicks and non-clicks"
            )
        return late

    def candidates(
        self, targets: np.ndarray, sources: Sequence[Negatives], count: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.dataset.item[targets, None].astype(np.int64), self.dataset.clicked[targets, None]

    def negatives_for(self, targets: np.ndarray) -> float:
        return float(np.sum(~self.dataset.clicked[targets]))

    def figures(self, targets: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> Figures:
        as_one_user, scores = np.zeros(len(targets), int), expit(logits.ravel().astype(float))
        pages, observed = self.dataset.pages(targets), self.dataset.observed[targets, 0]
        found = ClickMetrics(as_one_user, labels.ravel(), scores, True, pages, observed)(np.ones(1))
        names = {"AUC": "auc", "log loss": "log_loss", PAGE_AUC: "page_auc"}
        return {short: found[name] for name, short in names.items() if name in found}

    def best(self, epochs: Sequence[Figures]) -> Figures:
        return min(reversed(epochs), key=lambda epoch: epoch["log_loss"])


class SampledLabels(LabelKind):
    """The log holds only what users did, so each event is set against drawn items."""

    name, are_rates = "sampled", False
    meaning = (
        "The log has no non-clicks, so negatives were drawn: scores rank items, and are not click rates."
    )
    most_validated, most_signal_targets = 4_000, (50_000, 8_000)
    baselines = "item_share_2h", "item_share_1d", "item_share_14d", "pair_events_30d"
    baseline_words, auc_words = "recent popularity or the user's own repeats", "against drawn items"

    def _late(self, counted: np.ndarray, by_time: bool, random: np.random.Generator) -> np.ndarray:
        dataset = self.dataset
        has_history = dataset.end > dataset.start
        if np.ptp(dataset.item) < 2:
            raise UserError(
                "too little data: training needs three different items. Check --column item_id=NAME"
            )
        if has_history.sum() < FEWEST_TARGETS:
            raise UserError(
                f"too little data: {has_history.sum()} of {len(has_history)} events follow an earlier one by "
                f"the same user. Training needs {FEWEST_TARGETS} of those. Events with one timestamp "
                "do not follow each other: name a finer time with --column timestamp=NAME, "
                "or what orders them with --column order=NAME"
            )
        late = newest(dataset, counted, 0.1) if by_time else last_events(dataset, random)
        follows = counted & has_history
        if 0 < (follows & late).sum() <= follows.sum() / 2:
            return late
        return last_events(dataset, random)  # every user's clock may start at the same moment

    def candidates(
        self, targets: np.ndarray, sources: Sequence[Negatives], count: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        drawn = (source.for_each(targets, count, random)[0] for source in sources)
        rows = np.concatenate([self.dataset.item[targets, None], *drawn], -1)
        return rows, self.dataset.clicked[targets, None] & (np.arange(rows.shape[-1]) == 0)

    def negatives_for(self, targets: np.ndarray) -> float:
        return math.inf

    def figures(self, targets: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> Figures:
        return {"auc": float(np.mean(np.sign(logits[:, :1] - logits[:, 1:]) + 1) / 2)}

    def best(self, epochs: Sequence[Figures]) -> Figures:
        least = max(epoch["auc"] for epoch in epochs) - AUC_NOISE
        return [epoch for epoch in epochs if epoch["auc"] >= least][-1]


def labels_of(dataset: Dataset) -> LabelKind:
    return (ImpressionLabels if dataset.has_impressions else SampledLabels)(dataset)
