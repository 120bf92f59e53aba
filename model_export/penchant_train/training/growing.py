"""A trained model with room for a later log's items, users and values. It scores as it did."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse

from penchant.bundles.bundle import Card
from penchant.bundles.features import UNSEEN, Feature
from penchant.bundles.steps import NOT_GIVEN
from penchant.catalogue.vocabulary import PADDING, RESERVED, UNKNOWN, Vocabulary
from penchant.scoring.similarity import Neighbours
from penchant_train.data.columns import fit_feature
from penchant_train.data.dataset import Dataset
from penchant_train.data.entities import Column, Entities
from penchant_train.models.embedding import EntityEmbedding, FeatureEmbedding
from penchant_train.models.recipe import Recipe
from penchant_train.models.scorer import Scorer
from penchant_train.training.trainer import MOST_BEHAVIORS


def with_earlier_entities(dataset: Dataset, old: Scorer, keep_users: bool) -> Dataset:
    """Those that the log no longer mentions come after its own, so that its rows stay as they are."""
    return replace(
        dataset,
        items=_merged(dataset.items, old.items, True),
        users=_merged(dataset.users, old.users, keep_users),
    )


def _merged(new: Entities, old: Entities, keep_absent: bool) -> Entities:
    absent = [id_ for id_ in old.vocabulary.ids if keep_absent and new.vocabulary.row(id_) == UNKNOWN]
    vocabulary = Vocabulary(new.vocabulary.ids + absent)
    own, earlier = _rows_in(new.vocabulary, vocabulary), _rows_in(old.vocabulary, vocabulary)
    attributes = {}
    for name in old.attributes | new.attributes:
        now, before = _texts(new, name)[own], _texts(old, name)[earlier]
        attributes[name] = Column.of(np.where(now == "", before, now).tolist())
    return Entities(vocabulary, attributes)


def _texts(entities: Entities, name: str) -> np.ndarray:
    column = entities.attributes.get(name) or Column([""], np.zeros(entities.vocabulary.size, np.int32))
    return np.array(column.values, object)[column.codes]


def _rows_in(source: Vocabulary, vocabulary: Vocabulary) -> np.ndarray:
    """For each row of `vocabulary`, the same id's in `source`."""
    return np.r_[PADDING, UNKNOWN, source.rows(vocabulary.ids)]


@torch.no_grad()
def grown(old: Scorer, dataset: Dataset, recipe: Recipe) -> Scorer:
    """A new id starts as the unknown one, and a new value or behaviour as an unseen one."""
    card = _grown_card(old.card, dataset)
    scorer, weights = Scorer(recipe, card, dataset.items, dataset.users), old.state_dict()
    items, users = (
        _rows_in(old.items.vocabulary, dataset.items.vocabulary),
        _rows_in(old.users.vocabulary, dataset.users.vocabulary),
    )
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
    def features(
        known: tuple[Feature, ...], columns: Mapping[str, Column], rows: np.ndarray
    ) -> tuple[Feature, ...]:
        return tuple(_with_new_values(feature, columns[feature.name], rows) for feature in known)

    behaviors = old.step_behaviors
    if behaviors:
        behaviors = tuple(dict.fromkeys([*behaviors, *filter(None, dataset.behavior.values)]))[
            :MOST_BEHAVIORS
        ]
    changes = {
        "item_features": features(old.item_features, dataset.items.attributes, np.unique(dataset.item)),
        "user_features": features(old.user_features, dataset.users.attributes, np.unique(dataset.user)),
        "context_features": features(
            old.context_features, dataset.contexts, np.flatnonzero(dataset.is_target)
        ),
        "step_behaviors": behaviors,
    }
    return old.model_copy(update=changes, deep=True)


def _with_new_values(feature: Feature, column: Column, rows: np.ndarray) -> Feature:
    if feature.kind not in ("categorical", "multi"):
        return feature
    found = fit_feature(feature.name, feature.kind, column, rows).values
    return replace(feature, values=tuple(dict.fromkeys(feature.values + found)))


def with_earlier_neighbours(new: Scorer, old: Scorer, share: float) -> Neighbours | None:
    """For a log that is only the newer part. share: the weight of its own neighbours"""
    if not (new.neighbours and old.neighbours):
        return new.neighbours
    size, most = new.neighbours.rows.shape
    both = sparse.csr_array((size, size))
    for source, (rows, strengths), weight in ((new, new.neighbours, share), (old, old.neighbours, 1 - share)):
        moved, listed = _rows_in(new.items.vocabulary, source.items.vocabulary), strengths > 0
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
