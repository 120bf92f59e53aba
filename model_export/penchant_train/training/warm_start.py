"""Going on from a trained model, mainly with the rows that are later than its log."""

import copy
import math

import numpy as np
import torch

from penchant.bundles.bundle import SignalSettings
from penchant.records.timestamps import iso_time
from penchant_train.data.dataset import Dataset
from penchant_train.data.neighbours import neighbours_in
from penchant_train.data.signals import SignalLog
from penchant_train.data.splitting import capped, some_pages
from penchant_train.models.recipe import Recipe
from penchant_train.models.scorer import Scorer
from penchant_train.models.signals import SignalModel
from penchant_train.training.comparison import can_judge
from penchant_train.training.growing import grown, with_earlier_entities, with_earlier_neighbours
from penchant_train.training.losses import Objective
from penchant_train.training.optimiser import Rates
from penchant_train.training.signals import SignalFit
from penchant_train.training.trainer import Observer, Review, admit, prior_of, take_in
from penchant_train.training.validation import Validation

HELD_SHARE = 0.5  # of the new rows
# For the signals' network: epochs and rates. Validation picks the second where behaviour has changed.
GENTLE = 1, Rates(6e-4, 6e-4, 1.2e-3, decay=0.1)
BRISK = 2, Rates(3e-3, 2e-3, 4e-3, decay=0.1)
# A log that starts with the new rows has counts unlike a server's, which the curves must not adapt to.
FEATURES_ONLY = 2, Rates(0, 6e-4, 1.2e-3, decay=0.1)


class WarmStart:
    def __init__(self, old: Scorer, dataset: Dataset, recipe: Recipe, device: str) -> None:
        assert old.card.trained_on
        began, ended = old.card.trained_on
        first, last, rows = int(dataset.timestamp.min()), int(dataset.timestamp.max()), len(dataset.item)
        self._span, is_whole = (min(began, first), max(ended, last)), first <= began
        self._ended = ended
        torch.manual_seed(recipe.seed)
        self._random = np.random.default_rng(recipe.seed)

        # A user who is missing from the whole log has been deleted from it.
        keep_users = bool(recipe.user_width) and not is_whole
        dataset = self._dataset = with_earlier_entities(dataset, old, keep_users)
        scorer = self._scorer = grown(old, dataset, recipe).to(device)

        targets = np.flatnonzero(capped(dataset, self._random)).astype(np.int32)
        is_new = dataset.timestamp[targets] > ended
        self._older, self._new = targets[~is_new], targets[is_new]

        # What the model knows from rows that the log no longer holds.
        gone = 0 if is_whole else max((old.card.rows or rows) - len(self._older), 0)
        embeddings = filter(None, (scorer.history, scorer.candidate, scorer.user))
        self._had_rows = {embedding: embedding.trained.clone() for embedding in embeddings}
        popularity = (scorer.prior.exp() * scorer.history.trained).cpu().numpy()
        self._counts_gone = gone * popularity / popularity.sum()
        scorer.neighbours = neighbours_in(dataset)
        if gone:
            scorer.neighbours = with_earlier_neighbours(scorer, old, rows / (rows + gone))

    def fit(self, observer: Observer, review: Review | None) -> Scorer:
        """Learn from the earlier half of the new rows, calibrate on the later half, and then take that in."""
        scorer, dataset, older, new = self._scorer, self._dataset, self._older, self._new
        card, recipe, times = scorer.card, scorer.recipe, dataset.timestamp[new]
        observer.say(f"Going on with {len(new):,} new rows, after {iso_time(self._ended)}.")
        is_held = times >= np.quantile(times if len(new) else 0, 1 - HELD_SHARE, method="lower")
        early, held = new[~is_held], new[is_held]
        known, everything = np.union1d(older, early), np.union1d(older, new)
        if not (can_judge(dataset, held) and dataset.clicked[known].any()):
            observer.say("They are too few to judge a model by, so it stays as it is until there are more.")
            return scorer.cpu()
        card.trained_on, card.rows = self._span, max(card.rows or 0, len(dataset.item))
        card.metrics, card.verdict = {"epoch": recipe.epochs}, None

        self._admit(known)
        if dataset.clicked[early].any():
            take_in(scorer, dataset, older, early, recipe.epochs)
        objective = Objective(scorer, dataset, known)
        validation, log, signals = Validation(objective, held), None, None
        if card.signals:
            log, signals = self._signals(objective, card.signals, early, held)
            card.signals = log.settings
            card.metrics |= signals.validate(validation)
        else:
            card.metrics |= validation.metrics() | validation.calibrate()
        if review:
            review(scorer, validation, log)

        observer.say(f"Taking in the newest {len(held):,} rows.")
        self._admit(everything)
        take_in(scorer, dataset, known, held, recipe.epochs)
        if signals:
            signals.take_in_newest(validation)
        elif dataset.has_impressions:
            self._admit(known)  # as `trainer.fit` does
            validation.match_click_rate()
            self._admit(everything)
        card.blend.shift(math.log(recipe.nonclicks_kept) if dataset.has_impressions else 0)
        return scorer.cpu().eval()

    def _signals(
        self, objective: Objective, earlier: SignalSettings, early: np.ndarray, held: np.ndarray
    ) -> tuple[SignalLog, SignalFit]:
        log = SignalLog(self._dataset, self._scorer.categories)
        log.settings.base_rate = earlier.base_rate  # which the network's curves are drawn against
        recalled = some_pages(self._dataset, self._older, len(self._new), self._random)
        signals = WarmSignalFit(objective, log, np.union1d(recalled, early), held, self._new)
        if self._counts_gone.sum() > len(self._older) and len(self._older) < len(self._new):
            log.settings.floors, signals.schedules = earlier.floors, (FEATURES_ONLY,)
        return log, signals

    def _admit(self, targets: np.ndarray) -> None:
        scorer = self._scorer
        admit(scorer, self._dataset, targets)
        for embedding, had_rows in self._had_rows.items():
            embedding.trained |= had_rows
        if scorer.card.popularity_prior:
            counts = np.bincount(self._dataset.item[targets], minlength=len(self._counts_gone))
            scorer.prior = prior_of(counts + self._counts_gone).to(scorer.prior.device)


class WarmSignalFit(SignalFit):
    schedules: tuple[tuple[int, Rates], ...] = GENTLE, BRISK

    def __init__(
        self, objective: Objective, log: SignalLog, training: np.ndarray, held: np.ndarray, new: np.ndarray
    ) -> None:
        super().__init__(objective, log, training, held)
        assert objective.scorer.signals
        self._start = objective.scorer.signals
        self._new = np.flatnonzero(np.isin(self._sample.targets, new))

    def take_in_newest(self, validation: Validation) -> None:
        self._held = self._new  # for the click rate, because half of a day is unlike the whole
        super().take_in_newest(validation)

    def _trained(self, chosen: np.ndarray, epochs: int, rates: Rates) -> SignalModel:
        model = copy.deepcopy(self._start)
        model.item.trained[self._sample.candidates[chosen, 0]] |= bool(model.item.trained.any())
        return self._learned(model, chosen, epochs, rates, 0)
