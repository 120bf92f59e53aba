"""The DIEN paper's picture: where one user's evolving interest goes under different candidates."""

import numpy as np
import torch
from sklearn.decomposition import PCA

from penchant.reports.report import Plot, Row, Section, Table
from penchant_train.evaluation.replay import Visit
from penchant_train.models.evolution import Evolution
from penchant_train.models.scorer import Scorer
from penchant_train.study.runs import Runs

TITLE = "One user's evolving interest"
MOST_STEPS = 20  # more would crowd the picture
STRANGERS = 500  # items among which the unrelated one is sought


def section(runs: Runs) -> Section:
    scorer = runs.scorer(runs.recipes("dien", evolution="augru")[0])
    steps = min(MOST_STEPS, scorer.recipe.history_length)
    case = max(runs.cases.wanting_new, key=lambda case: min(len(case.seen), steps), default=None)
    if case is None:
        return Section(
            TITLE, [], "No user has both a history and a new item after it, so there is no picture."
        )
    visit, history, related = case.visit, case.seen[-steps:], case.new[0]
    unrelated = _unrelated(scorer, visit, history)
    attention, states = evolving_states(scorer, visit, history, [unrelated, related])
    points = PCA(2).fit_transform(states.reshape(-1, states.shape[2])).reshape(3, -1, 2)
    names = ("no attention", "unrelated candidate", "related candidate")
    paths = {name: [(x, y) for x, y in path] for name, path in zip(names, points.tolist(), strict=True)}
    rows: list[Row] = [
        {"step": step, "item": _described(scorer, item_id)} | dict(zip(names[1:], weights[1:], strict=True))
        for step, (item_id, weights) in enumerate(zip(history, attention.round(3).tolist(), strict=True), 1)
    ]
    note = "Attention shows what moved the state. It is not each event's causal share of the score."
    return Section(
        TITLE,
        [
            Plot(
                "interest",
                "The AUGRU's states, by PCA",
                "first component",
                "second component",
                paths,
                "paths",
            ),
            Table("Attention over the history", rows, note, names=2),
        ],
        f"User {visit.user_id} is the first in the sample with a history this long. The related candidate "
        f"is the item that they went on to pick: {_described(scorer, related)}. The unrelated one is "
        f"{_described(scorer, unrelated)}, the worst fit in a sample of the catalogue. Without attention, "
        "every step has the same weight. The three paths start together, at the zero state, and each "
        "arrow is one event.",
    )


@torch.no_grad()
def evolving_states(
    scorer: Scorer, visit: Visit, history: list[str], candidates: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Even attention, then each of C candidates' [T, 1 + C], and the states under each [1 + C, 1 + T, H]."""
    values = scorer.trace(visit.user_id, candidates, history, visit.context)
    even = torch.full((1, len(history), 1), 1 / len(history))
    attention = torch.cat([even, values["attention"]], 2)
    evolution = scorer.network.stages["evolve"]
    assert isinstance(evolution, Evolution)
    states = list(evolution.states(attention, values["valid"], values["drive"]))
    return attention[0].double().numpy(), torch.stack([torch.zeros_like(states[0]), *states], 2)[0].numpy()


def _unrelated(scorer: Scorer, visit: Visit, history: list[str]) -> str:
    ids = scorer.items.vocabulary.ids
    sample = [ids[at] for at in np.random.default_rng(0).permutation(len(ids))[:STRANGERS]]
    return sample[int(scorer.trace(visit.user_id, sample, history, visit.context)["logits"].argmin())]


def _described(scorer: Scorer, item_id: str) -> str:
    attributes = scorer.items.attributes_at(scorer.items.vocabulary.row(item_id))
    category = f" (category {attributes['category']})" if "category" in attributes else ""
    return attributes.get("title", f"item {item_id}") + category
