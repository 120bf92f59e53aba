"""Every kind of model beside the baselines: how good, how long to train, and how quick to serve."""

from collections.abc import Mapping, Sequence

from penchant.reports.report import Plot, Row, Section, Table
from penchant_train.evaluation.baselines import CLASSIC
from penchant_train.evaluation.metrics import CUTOFFS as USUAL_CUTOFFS
from penchant_train.models.recipe import Recipe
from penchant_train.study import costs
from penchant_train.study.runs import CUTOFFS, Contender, Runs
from penchant_train.study.standings import Standings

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


def section(runs: Runs) -> Section:
    recipes = {name: runs.recipes(kind) for name, kind in KINDS.items()}
    contenders: dict[str, Sequence[Contender]] = {**recipes, **{name: [name] for name in CLASSIC}}
    clicks = Standings("AUC", {name: list(map(runs.clicks, each)) for name, each in contenders.items()})
    rows = [clicks.row(name) for name in contenders]
    parts: list[Table | Plot] = [Table(f"Click, {runs.protocol}", rows, clicks.note, digits=4)]
    conclusions = [_conclusion("scoring clicks", clicks)]
    if runs.cases.wanting_new:
        lists = Standings("MAP", {name: list(map(runs.lists, each)) for name, each in contenders.items()})
        parts += _top_n(lists, len(runs.cases.wanting_new))
        conclusions.append(_conclusion("ranking the catalogue", lists))
    return Section(
        "Every model",
        [*parts, *_costs(runs, recipes)],
        "Click figures leave out the popularity prior, and top-N figures include it.",
        " ".join(conclusions),
    )


def _conclusion(task: str, standings: Standings) -> str:
    model, baseline = standings.best(list(KINDS)), standings.best(list(CLASSIC))
    gap = standings.gap(model, baseline)
    return (
        f"At {task} the best model is {model}, with {standings.main} {standings.figure(model):.4f}. "
        f"It {gap.relation} the best baseline, {baseline}: the gap is {gap.as_gap()}."
    )


def _top_n(lists: Standings, users: int) -> list[Table | Plot]:
    columns = [f"{curve}@{n}" for curve in CURVES for n in USUAL_CUTOFFS]
    rows = [lists.row(name, columns) for name in lists.means]
    plots = [
        Plot(
            curve.lower(),
            f"{curve} against N",
            "N",
            f"{curve}@N",
            {name: [(n, found[f"{curve}@{n}"]) for n in CUTOFFS] for name, found in lists.means.items()},
            log_x=True,
            note="The baselines are grey.",
        )
        for curve in CURVES
    ]
    return [Table(f"Top-N, all unseen items, {users:,} users", rows, lists.note), *plots]


def _costs(runs: Runs, recipes: Mapping[str, Sequence[Recipe]]) -> list[Table | Plot]:
    spent = costs.measure(runs, recipes)
    multiples = [(name, cost.training / spent["LR"].training) for name, cost in spent.items()]
    rows: list[Row] = [
        {"model": name, "history length": recipes[name][0].history_length}
        | spent[name].cells()
        | {"training, times LR's": multiple}
        for name, multiple in multiples
    ]
    title = "Training time as a multiple of LR's"
    return [
        Table("Cost", rows, costs.NOTE),
        Plot("training", title, "", "times LR's", {"training": multiples}, "bars"),
    ]
