"""`penchant evaluate`: a model's marks beside the baselines', and what could make them mislead."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from penchant.history import Item
from penchant.model import Model
from penchant.reporting.report import Row, Table
from penchant.vocabulary import RESERVED, UNKNOWN
from penchant_train.data.dataset import Dataset, Sources
from penchant_train.evaluation.evaluate import mark_clicks, mark_lists
from penchant_train.evaluation.holdout import Holdout, load_holdout
from penchant_train.evaluation.metrics import Metrics, intervals
from penchant_train.evaluation.recommenders import BASELINES, Recommender, Served
from penchant_train.evaluation.trials import Trial, Trials, draw_trials

FORMAT = 1
MODEL = "model"
LENGTHS = {"0": 0, "1-4": 1, "5-9": 5, "10-19": 10, "20-49": 20, "50-99": 50, "100+": 100}  # each one's least


@dataclass
class Estimate:
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "-" if math.isnan(self.value) else f"{self.value:.4f} ({self.low:.4f}-{self.high:.4f})"


@dataclass
class Comparison:
    """Every recommender on one task. The dictionaries go by recommender, and then by metric."""

    users: int
    overall: dict[str, dict[str, Estimate]]
    by_history_length: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, marks: Mapping[str, Metrics], trials: Sequence[Trial], seed: int) -> "Comparison":
        overall = {}
        for name, metrics in marks.items():
            values, bounds = metrics(np.ones(len(trials))), intervals(metrics, len(trials), seed)
            overall[name] = {metric: Estimate(value, *bounds[metric]) for metric, value in values.items()}
        group = np.digitize([trial.start.known for trial in trials], list(LENGTHS.values())) - 1
        groups = {
            label: {"users": int(inside.sum())}
            | {name: metrics(inside * 1.0) for name, metrics in marks.items()}
            for at, label in enumerate(LENGTHS)
            if (inside := group == at).any()
        }
        return cls(len(trials), overall, groups)

    def tables(self, title: str, headline: str) -> list[Table]:
        overall: list[Row] = [
            {"": metric} | {name: str(found.get(metric, "-")) for name, found in self.overall.items()}
            for metric in self.overall[MODEL]
        ]
        by_length: list[Row] = [
            {"events": label, "users": group["users"]}
            | {name: f"{group[name][headline]:.4f}".replace("nan", "-") for name in self.overall}
            for label, group in self.by_history_length.items()
        ]
        return [
            Table(f"{title}: {self.users:,} users, with 95% intervals", overall),
            Table(f"{headline} by history length", by_length),
        ]


@dataclass
class Findings:
    model: str
    version: int
    held_out: str
    users: int  # who have a held-out event
    warnings: list[str]
    click: dict[str, Comparison]  # on impressions, or against each kind of negative
    top_n: Comparison | None  # None if nobody went on to a new item

    def json(self) -> str:
        return orjson.dumps({"format": FORMAT, **asdict(self)}, option=orjson.OPT_INDENT_2).decode()

    def text(self) -> str:
        tables = [
            table for way, found in self.click.items() for table in found.tables(f"Click, {way}", "AUC")
        ]
        tables += self.top_n.tables("Top-N, all unseen items", "MAP") if self.top_n else []
        heading = f"{self.model} version {self.version}, on {self.held_out} ({self.users:,} users)"
        return "\n\n".join([heading, *(table.text() for table in tables)])


def evaluate(
    model: Model,
    sources: Sources,
    test: Path | None = None,
    pairs: Path | None = None,
    users: int | None = None,
    ranked_users: int | None = None,
    seed: int = 0,
    say: Callable[[str], None] = lambda line: None,
) -> Findings:
    holdout = load_holdout(_as_trained(sources, model), test, pairs, say)
    if sources.items:
        _add_new_items(model, holdout.past)
    trials = draw_trials(holdout, users, ranked_users, seed)
    warnings = list(_warnings(model, holdout, trials, separate=test is not None))
    for warning in warnings:
        say(f"warning: {warning}")

    recommenders: dict[str, Recommender] = {MODEL: Served(model)}
    recommenders |= {name: baseline(holdout.past) for name, baseline in BASELINES.items()}
    say(f"Scoring for {len(trials.asked):,} users.")
    clicks = {name: mark_clicks(recommender, trials.asked) for name, recommender in recommenders.items()}
    click = {
        way: Comparison.of({name: marks[way] for name, marks in clicks.items()}, trials.asked, seed)
        for way in clicks[MODEL]
    }
    top_n = None
    if trials.ranked:
        say(f"Ranking {len(model.catalogue):,} items for {len(trials.ranked):,} users.")
        lists = {name: mark_lists(recommender, trials.ranked) for name, recommender in recommenders.items()}
        top_n = Comparison.of(lists, trials.ranked, seed)
    return Findings(model.name, model.version, holdout.description, trials.population, warnings, click, top_n)


def _as_trained(sources: Sources, model: Model) -> Sources:
    item_features = [feature.name for feature in model.manifest.item_features] if sources.items else []
    return replace(
        sources,
        behaviors=model.rule.behaviors,
        check_behaviors=False,
        context=sorted(model.context_names),
        item_features=item_features,
    )


def _add_new_items(model: Model, past: Dataset) -> None:
    """As `penchant ingest --items` would."""
    ids = past.items.vocabulary.ids
    new = np.flatnonzero(model.catalogue.vocabulary.rows(ids) == UNKNOWN).tolist()
    model.update_items(Item(ids[at], past.items.attributes_at(at + RESERVED)) for at in new)


def _warnings(model: Model, holdout: Holdout, trials: Trials, separate: bool) -> Iterator[str]:
    card, future = model.manifest, holdout.future
    if isinstance(future, Dataset) and card.trained_on:
        first, last = card.trained_on
        if inside := np.count_nonzero((future.timestamp >= first) & (future.timestamp <= last)):
            remedy = (
                "That is expected if the log was split user by user, and the model never saw the test file"
                if separate
                else "Give later events with --test, or use `penchant study`, which trains without them"
            )
            yield (
                f"{inside:,} of the {len(future.timestamp):,} held-out events overlap the period that the "
                f"model was trained on ({_day(first)} to {_day(last)}), so its figures may be too good. "
                f"{remedy}."
            )
    on_impressions = isinstance(future, Dataset) and future.has_impressions
    if card.popularity_prior and not on_impressions:
        yield (
            "the model has a popularity prior, so negatives drawn by popularity are unfair to it: they mark "
            "it down for favouring best-sellers. Read the uniform negatives and the top-N figures, or train "
            "with --no-popularity-prior to measure personal fit alone."
        )
    if on_impressions and card.labels == "sampled":
        yield (
            "the model was not trained on impressions, so its scores are not click rates, and its log loss "
            "and calibration error mean little here."
        )
    if not any(trial.start.known for trial in trials.asked):
        yield "no evaluated user has an earlier event. Check that the files share their user ids."
    wanted = [item_id for trial in trials.ranked for item_id in trial.wanted]
    if unknown := np.count_nonzero(model.catalogue.vocabulary.rows(wanted) == UNKNOWN):
        yield (
            f"the model does not know the item of {unknown:,} of {len(wanted):,} held-out clicks, which "
            "count as misses in top-N. --items adds new items to its catalogue."
        )


def _day(milliseconds: int) -> str:
    return str(np.datetime64(milliseconds, "ms").astype("datetime64[D]"))
