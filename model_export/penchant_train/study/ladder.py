"""DIEN built up one idea at a time, as in its paper's ablation."""

from collections.abc import Mapping

from penchant.reports.report import Plot, Row, Section, Table
from penchant.reports.table import shown
from penchant_train.models.recipe import Recipe, recipe_for
from penchant_train.study import costs
from penchant_train.study.runs import Runs
from penchant_train.study.standings import Standings

PLAIN = "GRU"
# Each rung's evolution and auxiliary loss.
RUNGS = {
    PLAIN: ("gru", None),
    "GRU + auxiliary loss": ("gru", "softmax"),
    "AIGRU": ("aigru", None),
    "AGRU": ("agru", None),
    "AUGRU": ("augru", None),
    "AUGRU + auxiliary loss": ("augru", "softmax"),
    "AUGRU + the paper's loss": ("augru", "inner_product"),
    "Scan": ("scan", None),
    "Scan + auxiliary loss": ("scan", "softmax"),
}


def recipes_of(runs: Runs, rung: str) -> list[Recipe]:
    evolution, loss = RUNGS[rung]
    if loss is None:
        return runs.recipes("dien", evolution=evolution, auxiliary_weight=0)
    # An impression log trains without the auxiliary loss unless it is asked for.
    weight = runs.recipes("dien")[0].auxiliary_weight or recipe_for("dien").auxiliary_weight
    return runs.recipes("dien", evolution=evolution, auxiliary_weight=weight, auxiliary_loss=loss)


def section(runs: Runs) -> Section:
    recipes = {rung: recipes_of(runs, rung) for rung in RUNGS}
    measurements = {rung: list(map(runs.clicks, each)) for rung, each in recipes.items()}
    standings, spent = Standings("AUC", measurements), costs.measure(runs, recipes)
    gains = {rung: standings.gap(rung, PLAIN) for rung in RUNGS if rung != PLAIN}
    parts: list[Table | Plot] = [
        Table(f"Click, {runs.protocol}", [standings.row(rung) for rung in RUNGS], standings.note, digits=4),
        Plot(
            "ladder",
            "What each idea adds to the plain GRU",
            "",
            "AUC gained",
            {"AUC": [(rung, gain.value) for rung, gain in gains.items()]},
            "bars",
            note="The black lines are 95% intervals of the gains. One that crosses zero shows no clear gain.",
            intervals={rung: (gain.low, gain.high) for rung, gain in gains.items()},
        ),
        Table("Cost", [{"model": rung} | cost.cells() for rung, cost in spent.items()], costs.NOTE),
    ]
    if runs.seeds > 1:
        by_seed: list[Row] = [
            {"model": rung} | {f"seed {seed}": one.figures["AUC"] for seed, one in enumerate(each)}
            for rung, each in measurements.items()
        ]
        parts.append(Table("AUC by seed", by_seed, digits=4))
    return Section(
        "The ablation ladder",
        parts,
        "The rungs differ only in the second GRU and the auxiliary loss. Penchant's auxiliary loss is a "
        "sampled softmax; the paper's is binary cross-entropy on inner products. Scores leave out the "
        "popularity prior.",
        conclusion(standings, spent),
    )


def conclusion(standings: Standings, spent: Mapping[str, costs.Expense]) -> str:
    best = standings.best(list(spent))
    cost, gain = spent[best], standings.gap(best, PLAIN)
    sentences = [
        f"The best rung is {best}, with AUC {standings.figure(best):.4f}.",
        f"It takes {shown(cost.training)} {cost.clock} to train, and {shown(cost.serving)} ms to score "
        f"{costs.CANDIDATES} candidates.",
    ]
    if best != PLAIN:
        verdict = "is clear" if gain.is_clear else "may be chance"
        sentences.append(f"Its gain over the plain GRU is {gain.as_gap()}, which {verdict}.")
    level = [rung for rung in spent if not standings.gap(rung, best).is_clear]
    quickest = min(level, key=lambda rung: spent[rung].serving)
    if quickest != best:
        sentences.append(
            f"Of the rungs that cannot be told from it, the quickest to serve is {quickest}, at "
            f"{shown(spent[quickest].serving)} ms."
        )
    return " ".join(sentences)
