"""One trainer for every kind of model."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from penchant.bundles.bundle import Card
from penchant.errors import UserError
from penchant.records.history import HistoryRule
from penchant.signals import EVENT_WINDOW, IMPRESSION_WINDOW
from penchant_train.data.batches import training_batches
from penchant_train.data.column_checks import refuse_blanks, refuse_leaks, refuse_varying_context
from penchant_train.data.columns import fit_feature
from penchant_train.data.dataset import Dataset
from penchant_train.data.labels import labels_of
from penchant_train.data.learned import LearnedPages
from penchant_train.data.signals import SignalLog
from penchant_train.export.gate import Serving, changes_of_meaning
from penchant_train.models.kinds import KINDS
from penchant_train.models.recipe import Recipe, recipe_for
from penchant_train.models.scorer import Scorer, load_tensors, save_tensors
from penchant_train.training.comparison import Review
from penchant_train.training.losses import Objective
from penchant_train.training.optimiser import Optimiser, Rates
from penchant_train.training.signals import SignalFit
from penchant_train.training.validation import Validation

MOST_BEHAVIORS = 64
FINE_TUNING_PACE = 0.3
FULL_EFFORT_SHARE = 0.1  # of the rows: fewer newest ones are taken in more gently


@dataclass(frozen=True)
class Observer:
    say: Callable[[str], None] = lambda line: None
    advance: Callable[[float], None] = lambda share_done: None


SILENT = Observer()


def fit(
    dataset: Dataset,
    recipe: Recipe,
    device: str = "cpu",
    observer: Observer = SILENT,
    resume: Path | None = None,
    serving: Serving | None = None,
) -> Scorer:
    """Each epoch is saved in the folder `resume`, from which a run with the same data and recipe goes on."""
    torch.manual_seed(recipe.seed)
    labels = labels_of(dataset)
    for flag, given in {"--goal": dataset.goals, "--candidate-feature": dataset.candidate_features}.items():
        if given and not (labels.are_rates and recipe.signals):
            need = (
                "the signals' network. Leave out --no-signals" if labels.are_rates else "a log of impressions"
            )
            raise UserError(f"{flag} needs {need}")
    refuse_blanks(dataset)
    training, held = labels.split(recipe.signals, np.random.default_rng(recipe.seed))
    scorer = untrained_scorer(dataset, recipe, training)
    observer.say(_describe_features(scorer.card))
    if not recipe.allow_leak:
        refuse_leaks(dataset, scorer.card, training, held)
        if not recipe.allow_varying_context:
            refuse_varying_context(dataset)
    return Training(scorer.to(device), dataset, training, held, observer, resume).fit(serving)


@dataclass
class Training:
    """Learn from the older rows, calibrate on the held ones, and then learn from those too."""

    scorer: Scorer
    dataset: Dataset
    training: np.ndarray
    held: np.ndarray
    observer: Observer
    resume: Path | None = None

    def fit(self, serving: Serving | None) -> Scorer:
        scorer, card, training, held = self.scorer, self.scorer.card, self.training, self.held
        everything, signals = np.union1d(training, held), None
        self._enable_ids(training)
        validation = Validation(Objective(scorer, self.dataset, training), held)
        card.metrics = self._learn(validation)
        if scorer.recipe.signals:
            self.observer.say("Fitting the live signals.")
            signals = self._signal_fit(validation.objective, SignalLog(self.dataset, card, scorer.categories))
            card.signals = signals.log.settings
        card.metrics |= signals.validate(validation) if signals else validation.calibrate()
        is_comparable = serving and not any(changes_of_meaning(card, serving.bundle.manifest))
        review = Review(serving, validation, signals) if serving and is_comparable else None

        self.observer.say(f"Taking in the newest {len(held):,} rows.")
        self._enable_ids(everything)
        effort = self._effort()
        fine_tune(scorer, self.dataset, training, held, math.ceil(effort * card.metrics["epoch"]), effort)
        if signals:
            signals.take_in_newest(validation)
        elif validation.labels.are_rates:
            # With the items that were new in those rows still unknown, as new ones will be when it serves.
            self._enable_ids(training)
            validation.match_click_rate()
            self._enable_ids(everything)
        card.blend.shift(math.log(scorer.recipe.nonclicks_kept) * validation.labels.are_rates)
        card.verdict = review.verdict() if review else None
        scorer.learned = (scorer.learned or LearnedPages()).adding(self.dataset)
        if self.resume:
            self.resume.unlink(missing_ok=True)
        return scorer.cpu().eval()

    def _learn(self, validation: Validation) -> dict[str, float]:
        """Train the sequence model -> the figures of the epoch that is kept."""
        scorer, say, run = self.scorer, self.observer.say, Run(validation, self.training)
        self.resume = self.resume and self.resume / f"unfinished-{run.fingerprint()}.pt"
        if self.resume and self.resume.exists():
            run.restore(self.resume)
            say(f"Resuming after epoch {len(scorer.epochs)}.")
        elif (teacher := KINDS[scorer.recipe.kind].users_pretrained_by) and scorer.recipe.user_width:
            say(f"Pretraining the user vectors with {teacher}.")
            _pretrain_users(scorer, teacher, self.dataset, self.training)
        while not run.finished():
            say(_describe(run.epoch(self.observer.advance)))
            if self.resume and not run.finished():
                run.save(self.resume)
        scorer.load_state_dict(run.best_weights)
        return dict(run.best_epoch())

    def _signal_fit(self, objective: Objective, log: SignalLog) -> SignalFit:
        return SignalFit(objective, log, self.training, self.held)

    def _effort(self) -> float:
        """Many passes over a few rows would overfit them, and spoil the top of every list."""
        return min(1.0, len(self.held) / len(self.training) / FULL_EFFORT_SHARE) ** 0.7

    def _enable_ids(self, targets: np.ndarray) -> None:
        enable_ids(self.scorer, self.dataset, targets)


def trained_rows(dataset: Dataset, what: str, rows: np.ndarray) -> np.ndarray:
    """Of a feature's column, as `Dataset.feature_columns` gives it: those that training reads."""
    return np.unique(rows) if what in ("item", "user") else rows[dataset.is_target]


def untrained_scorer(dataset: Dataset, recipe: Recipe, training: np.ndarray) -> Scorer:
    features: dict[str, Any] = {
        f"{what}_features": [
            fit_feature(name, kind, columns[name], trained_rows(dataset, what, rows))
            for name, kind in dataset.kinds[what].items()
        ]
        for what, (columns, rows) in dataset.feature_columns().items()
    }
    if text := dataset.items.text:
        features["text"] = text.settings
        features["item_features"].append(text.settings.feature)
    counts = np.bincount(dataset.behavior.codes[dataset.in_history], minlength=len(dataset.behavior.values))
    common = [dataset.behavior.values[code] for code in np.argsort(-counts, kind="stable") if counts[code]]
    behaviors = tuple(sorted(filter(None, common[:MOST_BEHAVIORS]))) if len(common) > 1 else ()
    labels, window = labels_of(dataset), 0
    if recipe.signals or behaviors or dataset.basket_size() > 1:
        window = max(EVENT_WINDOW, 2 * recipe.history_length)
    impressions = IMPRESSION_WINDOW if recipe.signals and labels.are_rates else 0
    card = Card(
        kind=recipe.kind,
        history=HistoryRule(recipe.history_length, dataset.behaviors, window=window, impressions=impressions),
        labels=labels.name,
        feedback=dataset.feedback,
        target=dataset.target,
        goals=dataset.goals,
        delays=dataset.delays,
        step_behaviors=behaviors if behaviors or recipe.signals else None,
        step_gaps=recipe.signals,
        popularity_prior=recipe.popularity_prior and not labels.are_rates,
        trained_on=(int(dataset.timestamp.min()), int(dataset.timestamp.max())),
        rows=len(dataset.counted_times),
        **features,
    )
    scorer = Scorer(recipe, card, dataset.items, dataset.users)
    enable_ids(scorer, dataset, training)
    return scorer


def enable_ids(scorer: Scorer, dataset: Dataset, targets: np.ndarray, earlier: np.ndarray | int = 0) -> None:
    """Give the targets' ids, and no others, rows of their own, and count the popularity prior.

    earlier: [item rows] the counts of rows that the log no longer holds
    """
    items = np.bincount(dataset.item[targets], minlength=dataset.items.vocabulary.size)
    users = np.bincount(dataset.user[targets], minlength=dataset.users.vocabulary.size)
    device = scorer.prior.device
    for embedding in filter(None, (scorer.history, scorer.candidate)):
        embedding.trained = torch.from_numpy(items > 0).to(device)
    scorer.user.trained = torch.from_numpy((users > 0) & scorer.recipe.user_ids).to(device)
    if scorer.card.popularity_prior:  # negatives drawn by popularity teach a model to ignore it
        counts = items + earlier
        scorer.prior = (
            torch.from_numpy(np.log(np.maximum(counts, 1) / counts[counts > 0].mean())).float().to(device)
        )


def fine_tune(
    scorer: Scorer, dataset: Dataset, training: np.ndarray, held: np.ndarray, epochs: int, effort: float = 1
) -> None:
    """As many passes over the newest rows as the rest had, with some older rows against forgetting."""
    everything, random = np.union1d(training, held), np.random.default_rng([scorer.recipe.seed, 1 << 21])
    objective = Objective(scorer, dataset, everything)
    optimiser = Optimiser(scorer, Rates.of(scorer.recipe).times(FINE_TUNING_PACE * effort))
    for epoch in range(epochs):
        recalled = random.random(dataset.users.vocabulary.size) < len(held) / max(len(training), 1)
        targets = np.union1d(held, training[recalled[dataset.user[training]]])
        learn(objective, optimiser, targets, epoch, epochs)


class Run:
    """Training's state between epochs."""

    def __init__(self, validation: Validation, training: np.ndarray) -> None:
        self.validation, self.objective = validation, validation.objective
        self.scorer, self.recipe = self.objective.scorer, self.objective.recipe
        self.optimiser = Optimiser(self.scorer, Rates.of(self.recipe))
        self.best_weights: dict[str, torch.Tensor] = {}
        self._training = training

    def best_epoch(self) -> dict[str, float]:
        return self.validation.labels.best(self.scorer.epochs)

    def finished(self) -> bool:
        done = len(self.scorer.epochs)
        return done > 0 and (
            done >= self.recipe.epochs or done - self.best_epoch()["epoch"] >= self.recipe.patience
        )

    def epoch(self, advance: Callable[[float], None]) -> dict[str, float]:
        done = len(self.scorer.epochs)
        losses = learn(self.objective, self.optimiser, self._training, done, self.recipe.epochs, advance)
        negatives = self.objective.negatives.distribution()
        self.scorer.epochs.append({"epoch": done + 1, **losses, **self.validation.metrics(), **negatives})
        if self.best_epoch() is self.scorer.epochs[-1]:
            self.best_weights = {name: weight.clone() for name, weight in self.scorer.state_dict().items()}
        return self.scorer.epochs[-1]

    def save(self, path: Path) -> None:
        state = {
            "epochs": self.scorer.epochs,
            "weights": self.scorer.state_dict(),
            "best_weights": self.best_weights,
            "optimiser": self.optimiser.state_dict(),
        }
        save_tensors(state, path)

    def restore(self, path: Path) -> None:
        saved = load_tensors(path)
        self.scorer.epochs, self.best_weights = saved["epochs"], saved["best_weights"]
        self.scorer.load_state_dict(saved["weights"])
        self.optimiser.load_state_dict(saved["optimiser"])

    def fingerprint(self) -> str:
        data = self.objective.dataset
        digest = hashlib.sha256((self.recipe.model_dump_json() + self.scorer.card.model_dump_json()).encode())
        columns = [column for own, _ in data.feature_columns().values() for column in own.values()]
        rows = data.user, data.item, data.timestamp, data.clicked
        for array in (*rows, *(column.codes for column in columns)):
            digest.update(array.data)
        return digest.hexdigest()[:16]


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """A softmax's far tail would slow every product. The setting is the whole thread's, so it is undone."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_denormals_flushed()
def learn(
    objective: Objective,
    optimiser: Optimiser,
    targets: np.ndarray,
    epoch: int,
    epochs: int,
    advance: Callable[[float], None] = SILENT.advance,
) -> dict[str, float]:
    """One pass -> the mean of each loss. Seeded by its number, so that a resumed run is the same."""
    recipe, random = objective.recipe, np.random.default_rng([objective.recipe.seed, epoch])
    torch.manual_seed(int(random.integers(2**32)))
    objective.scorer.train()
    batches = training_batches(objective.dataset, targets, recipe.history_length, recipe.batch_size, random)
    means: dict[str, float] = defaultdict(float)
    for step, index in enumerate(random.permutation(len(batches))):
        losses = objective(batches[index], random)
        total = torch.stack([objective.weights[name] * loss for name, loss in losses.items()]).sum()
        if not total.isfinite():
            raise UserError(
                f"the loss is not finite in epoch {epoch + 1}, so nothing was published. "
                "Lower learning_rate in a --config recipe"
            )
        with torch.autograd.set_multithreading_enabled(False):  # a GPU's own thread only adds hand-overs
            total.backward()
        progress = (epoch + (step + 0.5) / len(batches)) / epochs
        optimiser.step(progress)
        advance(progress)
        for name, loss in losses.items():
            means[f"{name}_loss"] += loss.item() / len(batches)
    return means


def _pretrain_users(scorer: Scorer, kind: str, dataset: Dataset, training: np.ndarray) -> None:
    """The long-term interest starts as another model's user vectors, facing that model's item vectors."""
    width = scorer.recipe.user_width
    shared = scorer.recipe.model_dump(include={"seed", "batch_size", "dropout", "weight_decay", "repeats"})
    recipe = recipe_for(kind, width=width, epochs=1, **shared)
    teacher = untrained_scorer(dataset, recipe, training).to(scorer.prior.device)
    learn(Objective(teacher, dataset, training), Optimiser(teacher, Rates.of(recipe)), training, 0, 1)
    scorer.user.load_state_dict(teacher.user.state_dict())
    with torch.no_grad():
        for own, pretrained in zip(
            (scorer.candidate or scorer.history).parameters(), teacher.history.parameters(), strict=True
        ):
            own[:, -width - 1 : -1] = pretrained


def _describe_features(card: Card) -> str:
    features = card.features | {"item": card.given_item_features}
    described = (
        f"{feature.name} ({what}, {feature.kind}"
        + (f", {len(feature.values):,} values)" if feature.values else ")")
        for what in features
        for feature in features[what]
    )
    texts = [f"{column} (item, text)" for column in (card.text.columns if card.text else ())]
    return f"Features: {', '.join([*described, *texts]) or 'none'}."


def _describe(epoch: dict[str, float]) -> str:
    shown = (name for name in epoch if name.endswith(("_loss", "auc")))
    return f"Epoch {epoch['epoch']:.0f}: " + ", ".join(
        f"{name.replace('_', ' ')} {epoch[name]:.4f}" for name in shown
    )
