"""Trainings and their measurements, each worked out once and kept in the study's folder."""

import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from filelock import FileLock

import penchant
import penchant_train
from penchant.catalogue.live_table import LiveTable
from penchant.scoring.model import Model
from penchant.system.atomic import atomic_write
from penchant_train.data.dataset import Dataset
from penchant_train.evaluation.baselines import CLASSIC
from penchant_train.evaluation.cases import BY_POPULARITY, GIVEN, IMPRESSIONS, Cases
from penchant_train.evaluation.holdout import Holdout
from penchant_train.evaluation.measuring import Recommender, measure_clicks, measure_lists
from penchant_train.evaluation.metrics import Figures, Metrics, resampled
from penchant_train.evaluation.replay import ServedModel
from penchant_train.export.publishing import export
from penchant_train.models.recipe import Recipe, recipe_for_log
from penchant_train.models.scorer import Scorer
from penchant_train.training.trainer import Observer, fit

CUTOFFS = (1, 2, 3, 5, 10, 20, 50)

Contender = Recipe | str  # a model to train, or the name of a baseline


class Measurement(NamedTuple):
    figures: Figures
    draws: np.ndarray  # the main figure on resampled users, who are the same for every contender


class Unfinished(Exception):
    """A result is not in the folder, and working it out was not asked for."""


@dataclass
class Runs:
    folder: Path
    holdout: Holdout
    cases: Cases
    choices: dict[str, Any]  # fields of `Recipe`, for every model
    seeds: int
    device: str
    say: Callable[[str], None]
    may_work: bool = True

    def recipes(self, kind: str, **choices: Any) -> list[Recipe]:
        """One for each seed."""
        choices = {"signals": False} | self.choices | choices  # a study compares the networks alone
        return [recipe_for_log(kind, self.holdout.past, **choices | {"seed": n}) for n in range(self.seeds)]

    @cached_property
    def protocol(self) -> str:
        """What a clicked item is set against."""
        if self.holdout.negatives:
            return GIVEN
        return IMPRESSIONS if self.holdout.on_impressions else BY_POPULARITY

    def training(self, recipe: Recipe) -> dict[str, Any]:
        folder = self._folder_of(recipe)

        def train() -> dict[str, Any]:
            self.say(f"Training {folder.name}: {self._describe(recipe)}.")
            cpu, wall = time.process_time(), time.perf_counter()
            scorer = fit(self.holdout.past, recipe, self.device, Observer(self.say))
            cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
            scorer.save(folder / "checkpoint.pt")
            export(scorer, folder, "bundle")
            return {
                "cpu_seconds": cpu,
                "seconds": wall,
                "recipe": recipe.model_dump(),
                "epochs": scorer.epochs,
            }

        return self._kept(folder / "training.json", train)

    def scorer(self, recipe: Recipe) -> Scorer:
        self.training(recipe)
        return Scorer.load(self._folder_of(recipe) / "checkpoint.pt")

    def model(self, recipe: Recipe) -> Model:
        self.training(recipe)
        return Model.load(self._folder_of(recipe) / "bundle", device="cpu", threads=1)

    def clicks(self, contender: Contender) -> Measurement:
        """Without the popularity prior, which is only a term added to the logit."""

        def measure() -> Metrics:
            recommender = self._recommender(contender, prior=False)
            metrics = measure_clicks(recommender, self.holdout, self.cases.asked)[self.protocol]
            # Among sampled negatives, scores are not click rates.
            rates = self.protocol == IMPRESSIONS
            return lambda weights: {
                name: value for name, value in metrics(weights).items() if rates or "AUC" in name
            }

        return self._measurement(contender, "AUC", len(self.cases.asked), measure)

    def lists(self, contender: Contender) -> Measurement:
        def measure() -> Metrics:
            return measure_lists(
                self._recommender(contender, prior=True), self.cases.wanting_new, CUTOFFS
            ).new

        return self._measurement(contender, "MAP", len(self.cases.wanting_new), measure)

    def _recommender(self, contender: Contender, prior: bool) -> Recommender:
        if isinstance(contender, str):
            return CLASSIC[contender](self.holdout)
        model = self.model(contender)
        if not prior:
            model.catalogue.prior = LiveTable(np.zeros_like(model.catalogue.prior.base))
        return ServedModel(model, self.holdout.log)

    def _measurement(
        self, contender: Contender, main: str, users: int, measure: Callable[[], Metrics]
    ) -> Measurement:
        def work() -> dict[str, Any]:
            metrics = measure()
            return {
                "figures": metrics(np.ones(users)),
                "draws": [draw[main] for draw in resampled(metrics, users)],
            }

        kept = self._kept(self._folder_of(contender) / f"{main}-{users}-{self._future_digest}.json", work)
        figures = {name: np.nan if value is None else value for name, value in kept["figures"].items()}
        return Measurement(figures, np.array(kept["draws"], float))

    def _kept(self, path: Path, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A second process that wants the same result waits for it."""
        if not path.exists():
            if not self.may_work:
                raise Unfinished
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    result = orjson.dumps(work(), option=orjson.OPT_INDENT_2)
                    with atomic_write(path) as draft:
                        draft.write_bytes(result)
        return orjson.loads(path.read_bytes())

    def _folder_of(self, contender: Contender) -> Path:
        if isinstance(contender, str):
            return self.folder / f"{contender.replace(' ', '-')}-{self._past_digest}"
        name = _digest(self._past_digest, self.device, contender.model_dump())
        return self.folder / f"{contender.kind}-seed{contender.seed}-{name}"

    def _describe(self, recipe: Recipe) -> str:
        usual = self.recipes(recipe.kind)[recipe.seed]
        changes = [f"{name} = {value}" for name, value in recipe if value != getattr(usual, name)]
        return ", ".join(changes) or "the usual recipe"

    @cached_property
    def _past_digest(self) -> str:
        """Part of every result's name, so that a result is reused only for the same data and code."""
        return _digest(*_contents(self.holdout.past), *_source_code())

    @cached_property
    def _future_digest(self) -> str:
        return _digest(*_contents(self.holdout.log), self.holdout.held, self.holdout.negatives)


def _source_code() -> Iterator[str]:
    """All of it, since a result depends on the data's preparation, the model, the engine and the metrics."""
    for package in (penchant, penchant_train):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            yield path.read_text(encoding="utf-8")


def _contents(log: Dataset) -> Iterator[Any]:
    yield from (log.user, log.item, log.timestamp, log.clicked, log.kinds, log.behaviors)
    yield from (log.items.vocabulary.ids, log.users.vocabulary.ids)
    for columns in (log.contexts, log.items.attributes, log.users.attributes):
        for column in columns.values():
            yield from (column.values, column.codes)


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else orjson.dumps(part))
    return digest.hexdigest()[:12]
