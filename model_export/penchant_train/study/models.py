"""Every kind of model beside the baselines: how good, how long to train, and how quick to serve."""

from collections.abc import Mapping, Sequence
from statistics import mean

import numpy as np

from penchant.query import Query
from penchant.reporting.report import Plot, Row, Section, Table
from penchant.reporting.timing import interleave
from penchant_train.evaluation.metrics import CUTOFFS as USUAL_CUTOFFS
from penchant_train.evaluation.recommenders import BASELINES
from penchant_train.models.recipe import Recipe
from penchant_train.study import seeds
from penchant_train.study.runs import CUTOFFS, Contender, Runs

KINDS = {
    "DIEN": "dien",
    "R-TCN": "rtcn",
    "DIN": "din",
    "DeepFM": "deepfm",
    "Wide & Deep": "widedeep",
    "FM": "fm",
    "LR": "lr",
}
CURVES = ("Precision", "Recall")
CANDIDATES = 100
REQUESTS = 200
TIMING_SECONDS = 1.0


def section(runs: Runs) -> Section:
    recipes = {name: runs.recipes(kind) for name, kind in KINDS.items()}
    contenders: dict[str, Sequence[Contender]] = {**recipes, **{name: [name] for name in BASELINES}}
    clicks = [
        {"model": name} | seeds.averaged([runs.clicks(one) for one in each], ["AUC"])
        for name, each in contenders.items()
    ]
    parts: list[Table | Plot] = [Table(f"Click, {runs.protocol}", clicks, seeds.NOTE, digits=4)]
    if runs.trials.ranked:
        parts += _top_n(runs, contenders)
    return Section(
        "Every model",
        [*parts, *_costs(runs, recipes)],
        "Each model is trained once for each seed. Its click figures leave out the popularity prior, and its "
        "top-N figures include it.",
    )


def _top_n(runs: Runs, contenders: Mapping[str, Sequence[Contender]]) -> list[Table | Plot]:
    means = {
        name: seeds.averaged([runs.lists(one) for one in each], ["MAP"]) for name, each in contenders.items()
    }
    columns = ["MAP", "MAP sd", *(f"{curve}@{n}" for curve in CURVES for n in USUAL_CUTOFFS)]
    rows = [
        {"model": name} | {column: found[column] for column in columns if column in found}
        for name, found in means.items()
    ]
    plots = [
        Plot(
            curve.lower(),
            f"{curve} against N",
            "N",
            f"{curve}@N",
            {name: [(n, found[f"{curve}@{n}"]) for n in CUTOFFS] for name, found in means.items()},
            log_x=True,
        )
        for curve in CURVES
    ]
    return [Table(f"Top-N, all unseen items, {len(runs.trials.ranked):,} users", rows, seeds.NOTE), *plots]


def _costs(runs: Runs, recipes: Mapping[str, Sequence[Recipe]]) -> list[Table | Plot]:
    clock, unit = (
        ("cpu_seconds", "CPU seconds") if runs.device == "cpu" else ("seconds", "seconds on the GPU")
    )
    seconds = {name: mean(runs.training(recipe)[clock] for recipe in each) for name, each in recipes.items()}
    multiples = [(name, took / seconds["LR"]) for name, took in seconds.items()]
    models = {name: runs.model(each[0]) for name, each in recipes.items()}
    longest = max(model.rule.length for model in models.values())
    callers = {name: model.answer for name, model in models.items()}
    timings = interleave(callers, _requests(runs, longest), TIMING_SECONDS)
    rows: list[Row] = [
        {
            "model": name,
            f"training, {unit}": seconds[name],
            "times LR's": multiple,
            "history length": models[name].rule.length,
            "engine": models[name].engine.name,
            "serving, ms": timings[name].milliseconds,
        }
        for name, multiple in multiples
    ]
    note = (
        f"Serving is the median time to score {CANDIDATES} candidates for a user of this log, in process, "
        "on one CPU thread."
    )
    title = "Training time as a multiple of LR's"
    return [Table("Cost", rows, note), Plot("training", title, "", "times LR's", {unit: multiples}, "bars")]


def _requests(runs: Runs, steps: int) -> list[Query]:
    items, random = runs.holdout.past.items.vocabulary.ids, np.random.default_rng(0)
    return [
        Query(
            trial.start.user_id,
            [items[at] for at in random.integers(len(items), size=CANDIDATES)],
            trial.start.history(steps),
            trial.start.context,
        )
        for trial in runs.trials.asked[:REQUESTS]
    ]
