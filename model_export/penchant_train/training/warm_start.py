"""`train --from`: go on from a published version, and learn mainly from the rows that are newer than it."""

import copy
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from penchant.bundle import Bundle
from penchant.errors import UserError
from penchant.names import behavior_name, column_name
from penchant.repository import open_version
from penchant.repository.layout import VERSION, address, checkpoint_of, folder_of
from penchant.repository.storage import storage_of
from penchant_train.data.dataset import Dataset, Sources
from penchant_train.data.neighbours import neighbours_in
from penchant_train.data.signals import SignalLog
from penchant_train.data.splitting import capped, some_pages
from penchant_train.models.recipe import Recipe, recipe_for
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
SIGNAL_SCHEDULE = 2, Rates(1.2e-3, 6e-4, 1.2e-3, decay=0.1)  # epochs and rates
RECALLED = 1.0  # older rows for each new one, which the signals' network sees against forgetting
FIELDS = list(Recipe.model_fields)
SHAPE = [*FIELDS[: FIELDS.index("seed")], "popularity_prior"]  # the settings that the weights depend on


def load_start(path: Path) -> tuple[Path, Scorer]:
    """The folder and the checkpoint of `MODELS/name` as it serves, or of `MODELS/name/version`."""
    path = path.resolve() if path.name in ("", "..") else path
    bundle = open_version(path, Bundle)
    folder = folder_of(path) if VERSION.fullmatch(path.name) and path.name == bundle.path.name else path
    storage, checkpoint = storage_of(folder), checkpoint_of(folder, bundle.path.name)
    if not bundle.manifest.trained_on:
        raise UserError(
            f"--from: {address(path)} was not trained by Penchant, so it has no recipe to go on with"
        )
    if checkpoint.name not in storage.files(checkpoint.parent):
        raise UserError(f"--from needs {address(checkpoint)}, which is not there. Copy it, or train afresh")
    with tempfile.TemporaryDirectory() as scratch:
        return folder, Scorer.load(storage.fetch_file(checkpoint, Path(scratch)))


def inherited_sources(sources: Sources, old: Scorer) -> Sources:
    card = old.card
    behaviors, inherited = card.history.behaviors, {}
    if sources.behaviors and set(map(behavior_name, sources.behaviors)) != set(behaviors or ()):
        raise _cannot_change("--behaviors")
    if sources.target and behavior_name(sources.target) != card.target:
        raise _cannot_change("--target")
    for flag, field, features in (
        ("--context", "context", card.context_features),
        ("--item-feature", "item_features", card.item_features),
        ("--user-feature", "user_features", card.user_features),
    ):
        inherited[field] = [f"{feature.name}:{feature.kind}" for feature in features]
        known = {*map(column_name, inherited[field]), *(feature.name for feature in features)}
        if added := [text for text in getattr(sources, field) if column_name(text) not in known]:
            raise _cannot_change(f"{flag} {added[0]}")
    fields: dict[str, Any] = inherited | {"behaviors": behaviors, "target": card.target}
    return replace(sources, check_behaviors=False, optional_attributes=True, **fields)


def inherited_recipe(old: Scorer, kind: str | None, choices: dict[str, Any]) -> Recipe:
    """Each generation has the next seed, so that it recalls other rows."""
    usual = {"seed": (old.recipe.seed + 1) % 2**32, "epochs": int(old.card.metrics.get("epoch", 1))}
    settings = old.recipe.model_dump(exclude={"kind"}) | usual | choices
    if kind not in (None, old.recipe.kind):
        raise _cannot_change(f"--model {kind}")
    recipe = recipe_for(old.recipe.kind, **settings)
    if changed := [name for name in SHAPE if getattr(recipe, name) != getattr(old.recipe, name)]:
        raise _cannot_change(f"the setting {changed[0]}")
    return recipe


def _cannot_change(what: str) -> UserError:
    return UserError(f"{what} differs from the model that --from goes on with. Leave it out, or train afresh")


def go_on(
    old: Scorer, dataset: Dataset, recipe: Recipe, device: str, observer: Observer, review: Review | None
) -> Scorer:
    """Learn from the earlier half of the new rows, calibrate on the later half, and then take that in."""
    assert old.card.trained_on
    began, ended = old.card.trained_on
    first, last = int(dataset.timestamp.min()), int(dataset.timestamp.max())
    torch.manual_seed(recipe.seed)
    random = np.random.default_rng(recipe.seed)
    # A user who is missing from the whole log has been deleted from it.
    dataset = with_earlier_entities(dataset, old, keep_users=bool(recipe.user_width) and first > began)
    scorer = grown(old, dataset, recipe).to(device)
    card = scorer.card
    card.trained_on, card.rows = (
        (min(began, first), max(ended, last)),
        max(old.card.rows or 0, len(dataset.item)),
    )
    scorer.neighbours = neighbours_in(dataset)
    if first > began:
        scorer.neighbours = with_earlier_neighbours(
            scorer, old, len(dataset.item) / (card.rows + len(dataset.item))
        )

    targets = np.flatnonzero(capped(dataset, random)).astype(np.int32)
    is_new = dataset.timestamp[targets] > ended
    older, new = targets[~is_new], targets[is_new]
    observer.say(f"Going on with {len(new):,} new rows, and recalling some of {len(older):,} older ones.")
    if not len(new):
        return scorer.cpu()
    is_held = dataset.timestamp[new] >= np.quantile(dataset.timestamp[new], 1 - HELD_SHARE, method="lower")
    early, held = new[~is_held], new[is_held]
    if not (can_judge(dataset, held) and len(held) < len(targets)):
        observer.say("They are too few to judge a model by, so it stays as it is until there are more.")
        card.trained_on = old.card.trained_on
        return scorer.cpu()

    known, memory = (
        np.union1d(older, early),
        _Memory(scorer, dataset, 0 if first <= began else (old.card.rows or len(targets)) - len(older)),
    )
    memory.admit(known)
    if dataset.clicked[early].any():
        take_in(scorer, dataset, older, early, recipe.epochs)
    objective = Objective(scorer, dataset, known if dataset.clicked[known].any() else targets)
    validation, log, signals = Validation(objective, held), None, None
    card.metrics, card.shift = {"epoch": recipe.epochs}, 0.0
    if card.signals:
        log = SignalLog(dataset, scorer.categories)
        log.settings.base_rate = card.signals.base_rate  # which the network's curves are drawn against
        if len(older) < len(new):  # then the counters spend much of this log filling up
            log.settings.floors = card.signals.floors
        recalled = some_pages(dataset, older, round(RECALLED * len(new)), random)
        card.signals, signals = log.settings, WarmSignalFit(objective, log, np.union1d(recalled, early), held)
        card.metrics |= signals.validate(validation)
    else:
        card.metrics |= validation.metrics() | validation.calibrate()
    if review:
        review(scorer, validation, log)

    observer.say(f"Taking in the newest {len(held):,} rows.")
    memory.admit(targets)
    take_in(scorer, dataset, known, held, recipe.epochs)
    if signals:
        signals.take_in_newest(validation)
    elif dataset.has_impressions:
        memory.admit(known)  # as in `fit`
        validation.match_click_rate()
        memory.admit(targets)
    card.shift += math.log(recipe.nonclicks_kept) if dataset.has_impressions else 0
    return scorer.cpu().eval()


class _Memory:
    """What a model knows of ids from rows that the log no longer holds."""

    def __init__(self, scorer: Scorer, dataset: Dataset, rows_gone: int) -> None:
        self._scorer, self._dataset = scorer, dataset
        embeddings = filter(None, (scorer.history, scorer.candidate, scorer.user))
        self._trained = {embedding: embedding.trained.clone() for embedding in embeddings}
        popularity = (scorer.prior.exp() * scorer.history.trained).cpu().numpy()
        self._counts = popularity / popularity.sum() * max(rows_gone, 0)

    def admit(self, targets: np.ndarray) -> None:
        scorer = self._scorer
        admit(scorer, self._dataset, targets)
        for embedding, trained in self._trained.items():
            embedding.trained |= trained
        counts = self._counts + np.bincount(self._dataset.item[targets], minlength=len(self._counts))
        if scorer.card.popularity_prior:
            scorer.prior = prior_of(counts).to(scorer.prior.device)


class WarmSignalFit(SignalFit):
    schedules = (SIGNAL_SCHEDULE,)

    def __init__(self, objective: Objective, log: SignalLog, training: np.ndarray, held: np.ndarray) -> None:
        super().__init__(objective, log, training, held)
        assert objective.scorer.signals
        self._start = objective.scorer.signals

    def _trained(self, chosen: np.ndarray, epochs: int, rates: Rates) -> SignalModel:
        model = copy.deepcopy(self._start)
        model.item.trained[self._sample.candidates[chosen, 0]] |= bool(model.item.trained.any())
        return self._learned(model, chosen, epochs, rates, 0)
