"""A trained model with room for a later log's items, users and values. It scores as it did."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from penchant.bundles.bundle import Card
from penchant.bundles.features import UNSEEN, Feature
from penchant.bundles.steps import NOT_GIVEN
from penchant.catalogue.vocabulary import RESERVED, UNKNOWN
from penchant.scoring.similarity import Neighbours
from penchant_train.data.columns import fit_feature
from penchant_train.data.dataset import Dataset
from penchant_train.data.entities import Column
from penchant_train.models.embedding import EntityEmbedding, FeatureEmbedding
from penchant_train.models.recipe import Recipe
from penchant_train.models.scorer import Scorer
from penchant_train.training.text import with_earlier_text
from penchant_train.training.trainer import MOST_BEHAVIORS, trained_rows


def with_earlier_entities(dataset: Dataset, old: Scorer, absent_users: Collection[str] | None) -> Dataset:
    """Those that the log no longer mentions come after its own, so that its rows stay as they are.

    absent_users: those to keep; None for all
    """
    items = with_earlier_text(dataset.items.merged(old.items), old.items)
    return replace(dataset, items=items, users=dataset.users.merged(old.users, absent_users))


@torch.no_grad()
def grown(old: Scorer, dataset: Dataset, recipe: Recipe) -> Scorer:
    """A new id starts as the unknown one, and a new value or behaviour as an unseen one."""
    card = _grown_card(old.card, dataset)
    scorer, weights = Scorer(recipe, card, dataset.items, dataset.users), old.state_dict()
    items, users = old.items.rows_of(dataset.items), old.users.rows_of(dataset.users)
    weights["prior"] = old.prior[items]
    for name, module in scorer.named_modules():
        if isinstance(module, EntityEmbedding):
            rows = torch.tensor(users if name.endswith("user") else items)
            trained = weights[f"{name}.trained"] = weights[f"{name}.trained"][rows] & (rows >= RESERVED)
            rows[RESERVED:][~trained[RESERVED:]] = UNKNOWN
            weights[f"{name}.ids.weight"] = weights[f"{name}.ids.weight"][rows]
        elif isinstance(module, FeatureEmbedding):
            for key, table in module.state_dict(prefix=f"{name}.").items():
                weights[key] = _extended(weights[key], table, 0, UNSEEN)
    if scorer.steps:
        for key, axis in (("steps.behavior", 1), ("steps.behavior_gain", 0)):
            weights[key] = _extended(weights[key], scorer.get_parameter(key), axis, NOT_GIVEN)
    scorer.load_state_dict(weights)
    return scorer.eval()


def _extended(table: torch.Tensor, like: torch.Tensor, axis: int, filler: int) -> torch.Tensor:
    rows = torch.arange(like.shape[axis])
    return table.index_select(axis, torch.where(rows < table.shape[axis], rows, filler))


def _grown_card(old: Card, dataset: Dataset) -> Card:
    behaviors = old.step_behaviors
    if behaviors:
        behaviors = tuple(dict.fromkeys([*behaviors, *filter(None, dataset.behavior.values)]))[
            :MOST_BEHAVIORS
        ]
    changes: dict[str, Any] = {"step_behaviors": behaviors}
    for what, (columns, rows) in dataset.feature_columns().items():
        seen = trained_rows(dataset, what, rows)
        changes[f"{what}_features"] = tuple(
            _with_new_values(one, columns[one.name], seen) for one in old.features[what]
        )
    return old.model_copy(update=changes, deep=True)


def _with_new_values(feature: Feature, column: Column, rows: np.ndarray) -> Feature:
    if feature.kind not in ("categorical", "multi"):
        return feature
    return feature.with_values(fit_feature(feature.name, feature.kind, column, rows, feature.folds).values)


def with_earlier_neighbours(new: Scorer, old: Scorer, share: float) -> Neighbours | None:
    """For a log that is only the newer part. share: the weight of its own neighbours"""
    if not (new.neighbours and old.neighbours):
        return new.neighbours
    size, most = new.neighbours.rows.shape
    both = sparse.csr_array((size, size))
    for source, (rows, strengths), weight in ((new, new.neighbours, share), (old, old.neighbours, 1 - share)):
        moved, listed = new.items.rows_of(source.items), strengths > 0
        places = moved[listed.nonzero()[0]], moved[rows[listed]]
        both += sparse.csr_array((weight * strengths[listed].astype(float), places), (size, size))
    found = Neighbours(*map(np.zeros_like, new.neighbours))
    pairs = both.tocoo()
    order = np.lexsort((-pairs.data, pairs.row))
    place = np.arange(len(order)) - pairs.row[order].searchsorted(pairs.row[order])
    kept, place = order[place < most], place[place < most]
    found.rows[pairs.row[kept], place], found.strengths[pairs.row[kept], place] = (
        pairs.col[kept],
        pairs.data[kept],
    )
    return found
