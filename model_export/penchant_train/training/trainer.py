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
from penchant_train.data.columns import fit_feature
from penchant_train.data.dataset import Dataset
from penchant_train.data.leaks import refuse_leaks
from penchant_train.data.signals import SignalLog
from penchant_train.data.splitting import split
from penchant_train.models.kinds import KINDS
from penchant_train.models.recipe import Recipe, recipe_for
from penchant_train.models.scorer import Scorer, load_tensors, save_tensors
from penchant_train.training.losses import Objective
from penchant_train.training.optimiser import Optimiser, Rates
from penchant_train.training.signals import SignalFit
from penchant_train.training.validation import Validation

MOST_BEHAVIORS = 64
TAKE_IN_PACE = 0.3
FULL_EFFORT_SHARE = 0.1  # of the rows: fewer newest ones are taken in more gently
AUC_NOISE = 0.004  # the standard error over a few thousand users


@dataclass(frozen=True)
class Observer:
    say: Callable[[str], None] = lambda line: None
    advance: Callable[[float], None] = lambda share_done: None


SILENT = Observer()

#: Sees the model once it is calibrated, and before it has learned from the held rows.
Review = Callable[[Scorer, Validation, SignalLog | None], None]


def fit(
    dataset: Dataset,
    recipe: Recipe,
    device: str = "cpu",
    observer: Observer = SILENT,
    resume: Path | None = None,
    review: Review | None = None,
) -> Scorer:
    """Train, keep the best epoch, calibrate, and then take in the rows that validated.

    Each epoch is saved in the folder `resume`. A later run with the same data and recipe goes on from there.
    """
    torch.manual_seed(recipe.seed)
    training, held = split(dataset, recipe.signals, np.random.default_rng(recipe.seed))
    scorer = untrained_scorer(dataset, recipe, training)
    observer.say(_describe_features(scorer.card))
    if not recipe.allow_leak:
        refuse_leaks(dataset, scorer.card, training, held)
    run = Run(Objective(scorer.to(device), dataset, training), training, held)
    unfinished = resume and resume / f"unfinished-{run.fingerprint()}.pt"
    if unfinished and unfinished.exists():
        run.restore(unfinished)
        observer.say(f"Resuming after epoch {len(scorer.epochs)}.")
    elif (teacher := KINDS[recipe.kind].users_pretrained_by) and recipe.user_width:
        observer.say(f"Pretraining the user vectors with {teacher}.")
        _pretrain_users(scorer, teacher, dataset, training, device)
    while not run.finished():
        observer.say(_describe(run.epoch(observer.advance)))
        if unfinished and not run.finished():
            run.save(unfinished)
    scorer.load_state_dict(run.best_weights)

    card, log, signals = scorer.card, None, None
    if recipe.signals:
        observer.say("Fitting the live signals.")
        log = SignalLog(dataset, scorer.categories)
        card.signals, signals = log.settings, SignalFit(run.objective, log, training, held)
        card.metrics = run.best_epoch() | signals.validate(run.validation)
    else:
        card.metrics = run.best_epoch() | run.validation.calibrate()
    if review:
        review(scorer, run.validation, log)

    observer.say(f"Taking in the newest {len(held):,} rows.")
    admit(scorer, dataset, np.union1d(training, held))
    # Many passes over a few rows would overfit them, and spoil the top of every list.
    effort = min(1.0, len(held) / len(training) / FULL_EFFORT_SHARE) ** 0.7
    take_in(scorer, dataset, training, held, math.ceil(effort * run.best_epoch()["epoch"]), effort)
    if signals:
        signals.take_in_newest(run.validation)
    elif dataset.has_impressions:
        # With the items that were new in those rows still unknown, as new ones will be when it serves.
        admit(scorer, dataset, training)
        run.validation.match_click_rate()
        admit(scorer, dataset, np.union1d(training, held))
    card.blend.shift(math.log(recipe.nonclicks_kept) if dataset.has_impressions else 0)
    if unfinished:
        unfinished.unlink(missing_ok=True)
    return scorer.cpu().eval()


def untrained_scorer(dataset: Dataset, recipe: Recipe, training: np.ndarray) -> Scorer:
    seen = {
        "item": (dataset.items.attributes, np.unique(dataset.item)),
        "user": (dataset.users.attributes, np.unique(dataset.user)),
        "context": (dataset.contexts, np.flatnonzero(dataset.is_target)),
    }
    features: dict[str, Any] = {
        f"{what}_features": [
            fit_feature(name, kind, columns[name], rows) for name, kind in dataset.kinds[what].items()
        ]
        for what, (columns, rows) in seen.items()
    }
    counts = np.bincount(dataset.behavior.codes[dataset.in_history], minlength=len(dataset.behavior.values))
    common = [dataset.behavior.values[code] for code in np.argsort(-counts, kind="stable") if counts[code]]
    behaviors = tuple(sorted(filter(None, common[:MOST_BEHAVIORS]))) if len(common) > 1 else ()
    window = 0
    if recipe.signals or behaviors or dataset.basket_size() > 1:
        window = max(EVENT_WINDOW, 2 * recipe.history_length)
    impressions = IMPRESSION_WINDOW if recipe.signals and dataset.has_impressions else 0
    card = Card(
        kind=recipe.kind,
        history=HistoryRule(recipe.history_length, dataset.behaviors, window=window, impressions=impressions),
        labels="impressions" if dataset.has_impressions else "sampled",
        target=dataset.target,
        step_behaviors=behaviors if behaviors or recipe.signals else None,
        step_gaps=recipe.signals,
        popularity_prior=recipe.popularity_prior and not dataset.has_impressions,
        trained_on=(int(dataset.timestamp.min()), int(dataset.timestamp.max())),
        rows=len(dataset.item),
        **features,
    )
    scorer = Scorer(recipe, card, dataset.items, dataset.users)
    admit(scorer, dataset, training)
    return scorer


def admit(scorer: Scorer, dataset: Dataset, targets: np.ndarray) -> None:
    """Give the targets' ids, and no others, rows of their own, and count the popularity prior."""
    items = np.bincount(dataset.item[targets], minlength=dataset.items.vocabulary.size)
    users = np.bincount(dataset.user[targets], minlength=dataset.users.vocabulary.size)
    device = scorer.prior.device
    for embedding in filter(None, (scorer.history, scorer.candidate)):
        embedding.trained = torch.from_numpy(items > 0).to(device)
    scorer.user.trained = torch.from_numpy((users > 0) & scorer.recipe.user_ids).to(device)
    if scorer.card.popularity_prior:  # negatives drawn by popularity teach a model to ignore it
        scorer.prior = prior_of(items).to(device)


def prior_of(counts: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.log(np.maximum(counts, 1) / counts[counts > 0].mean())).float()


def take_in(
    scorer: Scorer, dataset: Dataset, training: np.ndarray, held: np.ndarray, epochs: int, effort: float = 1
) -> None:
    """As many passes over the newest rows as the rest had, with some older rows against forgetting."""
    everything, random = np.union1d(training, held), np.random.default_rng([scorer.recipe.seed, 1 << 21])
    objective = Objective(scorer, dataset, everything)
    optimiser = Optimiser(scorer, Rates.of(scorer.recipe).times(TAKE_IN_PACE * effort))
    for epoch in range(epochs):
        recalled = random.random(dataset.users.vocabulary.size) < len(held) / max(len(training), 1)
        targets = np.union1d(held, training[recalled[dataset.user[training]]])
        learn(objective, optimiser, targets, epoch, epochs, SILENT.advance)


class Run:
    """Training's state between epochs."""

    def __init__(self, objective: Objective, training: np.ndarray, held: np.ndarray) -> None:
        self.objective, self.scorer, self.recipe = objective, objective.scorer, objective.recipe
        self.optimiser = Optimiser(self.scorer, Rates.of(self.recipe))
        self.validation = Validation(objective, held)
        self.best_weights: dict[str, torch.Tensor] = {}
        self._training = training

    def best_epoch(self) -> dict[str, float]:
        """The latest of those that validate as well as any. A falling rate makes later epochs steadier."""
        marks = [-epoch["log_loss"] if "log_loss" in epoch else epoch["auc"] for epoch in self.scorer.epochs]
        least = max(marks) - (0 if self.objective.dataset.has_impressions else AUC_NOISE)
        return [epoch for epoch, mark in zip(self.scorer.epochs, marks, strict=True) if mark >= least][-1]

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
        columns = [*data.contexts.values(), *data.items.attributes.values(), *data.users.attributes.values()]
        for array in (
            data.user,
            data.item,
            data.timestamp,
            data.clicked,
            *(column.codes for column in columns),
        ):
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
    advance: Callable[[float], None],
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


def _pretrain_users(scorer: Scorer, kind: str, dataset: Dataset, training: np.ndarray, device: str) -> None:
    """The long-term interest starts as another model's user vectors, facing that model's item vectors."""
    width = scorer.recipe.user_width
    shared = scorer.recipe.model_dump(include={"seed", "batch_size", "dropout", "weight_decay", "repeats"})
    recipe = recipe_for(kind, width=width, epochs=1, **shared)
    teacher = untrained_scorer(dataset, recipe, training).to(device)
    learn(
        Objective(teacher, dataset, training),
        Optimiser(teacher, Rates.of(recipe)),
        training,
        0,
        1,
        SILENT.advance,
    )
    scorer.user.load_state_dict(teacher.user.state_dict())
    with torch.no_grad():
        for own, pretrained in zip(
            (scorer.candidate or scorer.history).parameters(), teacher.history.parameters(), strict=True
        ):
            own[:, -width - 1 : -1] = pretrained


def _describe_features(card: Card) -> str:
    features = {"item": card.item_features, "user": card.user_features, "context": card.context_features}
    described = (
        f"{feature.name} ({what}, {feature.kind}"
        + (f", {len(feature.values):,} values)" if feature.values else ")")
        for what in features
        for feature in features[what]
    )
    return f"Features: {', '.join(described) or 'none'}."


def _describe(epoch: dict[str, float]) -> str:
    shown = (name for name in epoch if name.endswith(("_loss", "auc")))
    return f"Epoch {epoch['epoch']:.0f}: " + ", ".join(
        f"{name.replace('_', ' ')} {epoch[name]:.4f}" for name in shown
    )
