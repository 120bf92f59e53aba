"""The kinds of model. An entry here and a network are all that a new kind needs.

This module imports no torch, so that `penchant --help` can list the kinds.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from penchant.errors import UserError

if TYPE_CHECKING:
    from penchant_train.models.network import Network
    from penchant_train.models.recipe import Recipe

Settings = dict[str, Any]  # fields of `Recipe`

# The click loss must then learn from every event.
WITHOUT_AUXILIARY: Settings = {"auxiliary_weight": 0, "click_targets": 64, "click_negatives": 3}


@dataclass(frozen=True)
class ModelKind:
    network: str  # "module:Class" in this package, a `Network` that takes the recipe and the profile's width
    defaults: Settings = field(default_factory=dict)
    never_fitted: Settings = field(default_factory=dict)  # defaults that hold for every log
    on_sparse_logs: Settings = field(default_factory=dict)
    on_very_sparse_catalogues: Settings = field(default_factory=dict)  # where whole lists are ranked
    most_dropout: float = 0.8
    steps: int = 3300  # optimiser steps after which a dense log gains little from more epochs
    equal_widths: bool = False  # items, users and the context are fields of one width
    scores_by_taste: bool = False  # so the next-item loss alone can train it
    candidate_width: "Callable[[Recipe], int] | None" = None  # if candidates have vectors of their own
    users_pretrained_by: str | None = None  # another kind, for one epoch

    def build(self, recipe: "Recipe", profile_width: int) -> "Network":
        return resolve_name(f"{__package__}.{self.network}")(recipe, profile_width)


KINDS = {
    # Wider vectors sharpen the top of a list there, and cost a little of the AUC over pairs.
    "dien": ModelKind("dien:Dien", on_very_sparse_catalogues={"width": 256}),
    "rtcn": ModelKind(
        "rtcn:Rtcn",
        defaults={
            "history_length": 61,
            "width": 64,
            "user_width": 32,
            "learning_rate": 1.5e-2,
            "embedding_rate": 2e-2,
            "click_weight": 0,
            "horizon": 5,
            "reach": 0.35,
            "auxiliary_negatives": 1400,
            "auxiliary_rivals": 256,
        },
        # At its usual rates, a sparse log's weight decay would erase what it learns.
        on_sparse_logs={"learning_rate": 3e-3, "embedding_rate": 1e-2},
        most_dropout=0.6,
        steps=5500,
        scores_by_taste=True,
        candidate_width=lambda recipe: recipe.width + recipe.user_width + 1,
        users_pretrained_by="deepfm",
    ),
    "din": ModelKind("dien:Din", {"attention": "mlp", "width": 64}),
    "lr": ModelKind(
        "shallow:LogisticRegression",
        WITHOUT_AUXILIARY | {"width": 1, "learning_rate": 3e-2, "embedding_rate": 3e-2},
        never_fitted={"dropout": 0, "embedding_rate": 3e-2, "feature_pace": 1},  # an id has one weight
        equal_widths=True,
    ),
    "fm": ModelKind("shallow:FactorizationMachine", {"width": 64}, equal_widths=True),
    "widedeep": ModelKind(
        "shallow:WideAndDeep",
        WITHOUT_AUXILIARY | {"width": 64, "learning_rate": 1e-2, "embedding_rate": 1e-2},
        equal_widths=True,
    ),
    "deepfm": ModelKind("shallow:DeepFm", {"width": 64}, equal_widths=True),
}


def kind_named(name: str) -> ModelKind:
    if name not in KINDS:
        raise UserError(f"there is no kind of model {name!r}. There are: {', '.join(KINDS)}")
    return KINDS[name]
