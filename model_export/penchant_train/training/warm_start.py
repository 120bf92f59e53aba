"""Going on from a trained model, mainly with the rows that are later than its log."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.special import expit

from penchant.bundles.bundle import Verdict
from penchant.records.feedback import CLICK, DAY
from penchant.records.timestamps import iso_time
from penchant.stores.deletions import deleted_among
from penchant_train.data.arrivals import LEAST_RATE
from penchant_train.data.dataset import Dataset
from penchant_train.data.learned import LearnedPages
from penchant_train.data.neighbours import neighbours_in
from penchant_train.data.signals import SignalLog
from penchant_train.data.splitting import capped, some_pages
from penchant_train.export.gate import Serving
from penchant_train.models.recipe import Recipe
from penchant_train.models.scorer import Scorer
from penchant_train.models.signals import SignalModel
from penchant_train.training.comparison import FEWEST_CLICKS, can_judge
from penchant_train.training.growing import grown, with_earlier_entities, with_earlier_neighbours
from penchant_train.training.losses import Objective
from penchant_train.training.optimiser import Rates
from penchant_train.training.signals import SignalFit
from penchant_train.training.trainer import Observer, Training, enable_ids, fine_tune
from penchant_train.training.validation import Validation

HELD_SHARE = 0.5  # of the new rows
USUAL_RATE_DAYS = 14
# For the signals' network: epochs and rates. Validation picks the second where behaviour has changed.
GENTLE = 1, Rates(6e-4, 6e-4, 1.2e-3, decay=0.1)
BRISK = 2, Rates(3e-3, 2e-3, 4e-3, decay=0.1)
# A log that starts with the new rows has counts unlike a server's, which the curves must not adapt to.
FEATURES_ONLY = 2, Rates(0, 6e-4, 1.2e-3, decay=0.1)


class WarmStart(Training):
    """The earlier half of the new rows trains, beside some older ones, and the later half is held."""

    def __init__(
        self, old: Scorer, dataset: Dataset, recipe: Recipe, device: str, observer: Observer
    ) -> None:
        assert old.card.trained_on
        began, ended = old.card.trained_on
        first, last, rows = (
            int(dataset.timestamp.min()),
            int(dataset.timestamp.max()),
            len(dataset.counted_times),
        )
        self._span = min(began, first), max(ended, last)
        torch.manual_seed(recipe.seed)
        self._random = np.random.default_rng(recipe.seed)

        # A user who is missing from a log that holds most of the earlier rows has been deleted from it.
        is_whole = first <= began or 2 * np.sum(dataset.counted_times <= ended) > (old.card.rows or rows)
        absent = old.users.vocabulary.ids if recipe.user_width and not is_whole else []
        dataset = with_earlier_entities(dataset, old, set(absent) - deleted_among(absent, dataset.deletions))
        if not is_whole:  # the longer log showed the delays better
            dataset.delays |= old.card.delays
        scorer = grown(old, dataset, recipe).to(device)

        targets = np.flatnonzero(capped(dataset, self._random)).astype(np.int32)
        scorer.learned = learned = old.learned or LearnedPages(ended, ended)
        is_new = ~learned.holds(dataset, targets)
        self._older, new = targets[~is_new], targets[is_new]
        # After a tracker is mended, such a day would be the whole training half, and make the model worse.
        is_short = dataset.shown[new] & (dataset.observed[new, 0] < LEAST_RATE * dataset.arrived(new)[:, 0])
        if is_short.any():
            observer.say(
                f"Leaving out {is_short.sum():,} rows, from days that have lost many of their clicks."
            )
        self._new, times = new[~is_short], dataset.timestamp[new[~is_short]]
        observer.say(
            f"Going on with {len(times):,} new rows. The last log ended at {iso_time(learned.ends)}."
        )
        if late := np.count_nonzero(times < learned.ends):
            observer.say(f"{late:,} of them are earlier than that: they came late, and are learned now.")
        is_held = times >= np.quantile(times if len(times) else 0, 1 - HELD_SHARE, method="lower")
        self._early, held = self._new[~is_held], self._new[is_held]
        super().__init__(scorer, dataset, np.union1d(self._older, self._early), held, observer)

        # What the model knows from rows that the log no longer holds.
        gone = 0 if first <= began else max((old.card.rows or rows) - len(self._older), 0)
        embeddings = filter(None, (scorer.history, scorer.candidate, scorer.user))
        self._had_rows = {embedding: embedding.trained.clone() for embedding in embeddings}
        popularity = (scorer.prior.exp() * scorer.history.trained).cpu().numpy()
        self._counts_gone = gone * popularity / popularity.sum()
        scorer.neighbours = neighbours_in(dataset)
        if gone:
            scorer.neighbours = with_earlier_neighbours(scorer, old, rows / (rows + gone))

    def fit(self, serving: Serving | None) -> Scorer:
        card, dataset = self.scorer.card, self.dataset
        if not (can_judge(dataset, self.held) and dataset.clicked[self.training].any()):
            self.observer.say(
                "They are too few to judge a model by, so it stays as it is until there are more."
            )
            if serving and (reasons := tuple(self._missing_clicks())):
                card.verdict = Verdict(outcome="held", against=serving.version, reasons=reasons)
            return self.scorer.cpu()
        card.trained_on, card.rows = self._span, max(card.rows or 0, len(dataset.counted_times))
        card.feedback, card.delays = dataset.feedback, dataset.delays
        return super().fit(serving)

    def _missing_clicks(self) -> Iterator[str]:
        """A tracker that loses enough leaves too few clicks for the gate to see the fall."""
        dataset = self.dataset
        recent = self._older[dataset.timestamp[self._older] > dataset.ends - USUAL_RATE_DAYS * DAY]
        if dataset.has_impressions and len(recent):
            expected = dataset.rates(recent)[0] * dataset.observed[self._new, 0].sum()
            found, outcome = dataset.clicked[self._new].sum(), dataset.target or CLICK
            if expected >= FEWEST_CLICKS and found < expected / 2:
                yield (
                    f"the new rows have {found:,} {outcome} events, where about {expected:,.0f} are usual. "
                    "Check that none are being lost"
                )

    def _learn(self, validation: Validation) -> dict[str, float]:
        epochs = self.scorer.recipe.epochs
        if self.dataset.clicked[self._early].any():
            fine_tune(self.scorer, self.dataset, self._older, self._early, epochs)
        return {"epoch": epochs} | ({} if self.scorer.signals else validation.metrics())

    def _signal_fit(self, objective: Objective, log: SignalLog) -> SignalFit:
        earlier = self.scorer.card.signals
        assert earlier
        log.settings.base_rate = earlier.base_rate  # which the network's curves are drawn against
        recalled = some_pages(self.dataset, self._older, len(self._new), self._random)
        signals = WarmSignalFit(objective, log, np.union1d(recalled, self._early), self.held, self._new)
        if self._counts_gone.sum() > len(self._older) and len(self._older) < len(self._new):
            log.settings.floors, signals.schedules = earlier.floors, (FEATURES_ONLY,)
        return signals

    def _effort(self) -> float:
        return 1

    def _enable_ids(self, targets: np.ndarray) -> None:
        enable_ids(self.scorer, self.dataset, targets, self._counts_gone)
        for embedding, had_rows in self._had_rows.items():
            embedding.trained |= had_rows


class WarmSignalFit(SignalFit):
    schedules: tuple[tuple[int, Rates], ...] = GENTLE, BRISK

    def __init__(
        self, objective: Objective, log: SignalLog, training: np.ndarray, held: np.ndarray, new: np.ndarray
    ) -> None:
        super().__init__(objective, log, training, held)
        assert objective.scorer.signals
        self._start, targets = objective.scorer.signals, self._sample.targets
        is_recent = self._dataset.timestamp[targets] > self._dataset.ends - DAY
        self._recent = np.union1d(self._held, np.flatnonzero(is_recent & np.isin(targets, new)))

    def take_in_newest(self, validation: Validation) -> None:
        self._held = self._recent  # for the click rate, because half of a day is unlike the whole
        super().take_in_newest(validation)

    def _first_model(self) -> SignalModel:
        if not self._labels.are_rates:
            self._schedule = self.schedules[0]
            return self._continued(self._start, self._training, *self._schedule)
        models = {each: self._continued(self._start, self._training, *each) for each in self.schedules}
        self._schedule = min(models, key=lambda schedule: self._held_loss(models[schedule]))
        return models[self._schedule]

    def _final_model(self, everything: np.ndarray) -> SignalModel:
        return self._continued(self._start, everything, *self._schedule)

    def _held_loss(self, model: SignalModel) -> float:
        labels, observed = self._sample.labels[self._held], self._observed(self._held)
        logits = self._predict(model, self._held, self._sample.complete)
        chances = expit(logits + self._shift_on(self._held, logits)) * observed
        return float(-np.log(np.where(labels, chances, 1 - chances).clip(1e-7)).mean())
