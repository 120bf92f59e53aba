"""DIEN built up one idea at a time, as in its paper's ablation."""

from penchant.reporting.report import Plot, Row, Section, Table
from penchant_train.models.recipe import Recipe, recipe_for
from penchant_train.study import seeds
from penchant_train.study.runs import Runs

# Each rung's evolution and auxiliary loss.
RUNGS = {
    "GRU": ("gru", None),
    "GRU + auxiliary loss": ("gru", "softmax"),
    "AIGRU": ("aigru", None),
    "AGRU": ("agru", None),
    "AUGRU": ("augru", None),
    "AUGRU + auxiliary loss": ("augru", "softmax"),
    "AUGRU + the paper's loss": ("augru", "inner_product"),
}


def recipes_of(runs: Runs, rung: str) -> list[Recipe]:
    evolution, loss = RUNGS[rung]
    if loss is None:
        return runs.recipes("dien", evolution=evolution, auxiliary_weight=0)
    # An impression log trains without the auxiliary loss unless it is asked for.
    weight = runs.recipes("dien")[0].auxiliary_weight or recipe_for("dien").auxiliary_weight
    return runs.recipes("dien", evolution=evolution, auxiliary_weight=weight, auxiliary_loss=loss)


def section(runs: Runs) -> Section:
    marks = {rung: [runs.clicks(recipe) for recipe in recipes_of(runs, rung)] for rung in RUNGS}
    rows: list[Row] = [{"model": rung} | seeds.averaged(found, ["AUC"]) for rung, found in marks.items()]
    by_seed: list[Row] = [
        {"model": rung} | {f"seed {seed}": figures["AUC"] for seed, figures in enumerate(found)}
        for rung, found in marks.items()
    ]
    gains = [(row["model"], row["AUC"] - rows[0]["AUC"]) for row in rows[1:]]
    return Section(
        "The ablation ladder",
        [
            Table(f"Click, {runs.protocol}", rows, seeds.NOTE, digits=4),
            Plot("ladder", "What each idea adds to the plain GRU", "", "AUC gained", {"AUC": gains}, "bars"),
            Table("AUC by seed", by_seed, digits=4),
        ],
        "The rungs differ only in the second GRU and the auxiliary loss. Penchant's auxiliary loss is a "
        "sampled softmax; the paper's is binary cross-entropy on inner products. Scores leave out the "
        "popularity prior.",
    )
