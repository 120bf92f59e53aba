"""One trainer for every kind of model."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from penchant.bundle import Card
from penchant.errors import UserError
from penchant.history import HistoryRule
from penchant_train.data.batches import training_batches
from penchant_train.data.columns import fit_feature
from penchant_train.data.dataset import Dataset
from penchant_train.models.recipe import Recipe, recipe_for
from penchant_train.models.scorer import Scorer, load_tensors, save_tensors
from penchant_train.training.losses import Objective
from penchant_train.training.optimiser import Optimiser
from penchant_train.training.validation import Validation, split

AUC_NOISE = 0.004  # the standard error over a few thousand users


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
) -> Scorer:
    """Train, keep the best epoch, and calibrate.

    Each epoch is saved in the folder `resume`. A later run with the same data and recipe goes on from there.
    """
    torch.manual_seed(recipe.seed)
    training, held = split(dataset, np.random.default_rng(recipe.seed))
    scorer = untrained_scorer(dataset, recipe, training)
    run = Run(Objective(scorer.to(device), dataset, training), training, held)
    observer.say(_describe_features(scorer.card))
    unfinished = resume and resume / f"unfinished-{run.fingerprint()}.pt"
    if unfinished and unfinished.exists():
        run.restore(unfinished)
        observer.say(f"Resuming after epoch {len(scorer.epochs)}.")
    elif recipe.kind == "rtcn" and recipe.user_width:
        observer.say("Pretraining the user vectors with DeepFM.")
        _pretrain_users(scorer, dataset, training, device)
    while not run.finished():
        observer.say(_describe(run.epoch(observer.advance)))
        if unfinished and not run.finished():
            run.save(unfinished)
    scorer.load_state_dict(run.best_weights)
    scorer.card.metrics = run.best_epoch() | run.validation.calibrate()
    if unfinished:
        unfinished.unlink(missing_ok=True)
    return scorer.cpu().eval()


def untrained_scorer(dataset: Dataset, recipe: Recipe, training: np.ndarray) -> Scorer:
    item_counts = np.bincount(dataset.item[training], minlength=dataset.items.vocabulary.size)
    user_counts = np.bincount(dataset.user[training], minlength=dataset.users.vocabulary.size)
    seen = {
        "item": (dataset.items.attributes, item_counts > 0),
        "user": (dataset.users.attributes, user_counts > 0),
        "context": (dataset.contexts, training),
    }
    features: dict[str, Any] = {
        f"{what}_features": [
            fit_feature(name, kind, columns[name], rows) for name, kind in dataset.kinds[what].items()
        ]
        for what, (columns, rows) in seen.items()
    }
    card = Card(
        kind=recipe.kind,
        history=HistoryRule(recipe.history_length, dataset.behaviors),
        labels="impressions" if dataset.has_impressions else "sampled",
        popularity_prior=recipe.popularity_prior and not dataset.has_impressions,
        trained_on=(int(dataset.timestamp.min()), int(dataset.timestamp.max())),
        **features,
    )
    scorer = Scorer(recipe, card, dataset.items, dataset.users)
    for items in filter(None, (scorer.history, scorer.candidate)):
        items.trained = torch.from_numpy(item_counts > 0)
    scorer.user.trained = torch.from_numpy((user_counts > 0) & recipe.user_ids)
    if dataset.has_impressions:  # start from the base rate, so that no epoch is spent on learning it
        rate = dataset.clicked[training].mean()
        card.shift = float(np.log(rate / (1 - rate)))
    if card.popularity_prior:  # negatives drawn by popularity teach a model to ignore it
        relative = np.maximum(item_counts, 1) / item_counts[item_counts > 0].mean()
        scorer.prior = torch.from_numpy(np.log(relative)).float()
    return scorer


class Run:
    """Training's state between epochs."""

    def __init__(self, objective: Objective, training: np.ndarray, held: np.ndarray) -> None:
        self.objective, self.scorer, self.recipe = objective, objective.scorer, objective.recipe
        self.optimiser = Optimiser(self.scorer, self.scorer.network, self.recipe)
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
        losses = learn(self.objective, self.optimiser, self._training, done, advance)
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
        total.backward()
        progress = (epoch + (step + 0.5) / len(batches)) / recipe.epochs
        optimiser.step(progress)
        advance(progress)
        for name, loss in losses.items():
            means[f"{name}_loss"] += loss.item() / len(batches)
    return means


def _pretrain_users(scorer: Scorer, dataset: Dataset, training: np.ndarray, device: str) -> None:
    """R-TCN's long-term interest starts as DeepFM's user vectors, facing DeepFM's item vectors."""
    width = scorer.recipe.user_width
    shared = scorer.recipe.model_dump(include={"seed", "batch_size", "dropout", "weight_decay", "repeats"})
    recipe = recipe_for("deepfm", width=width, epochs=1, **shared)
    deepfm = untrained_scorer(dataset, recipe, training).to(device)
    learn(
        Objective(deepfm, dataset, training),
        Optimiser(deepfm, deepfm.network, recipe),
        training,
        0,
        SILENT.advance,
    )
    scorer.user.load_state_dict(deepfm.user.state_dict())
    with torch.no_grad():
        for own, pretrained in zip(
            (scorer.candidate or scorer.history).parameters(), deepfm.history.parameters(), strict=True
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
