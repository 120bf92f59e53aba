"""The source concatenates embeddings, and we sum them. The two agree if no tables share a column."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from penchant.catalogue.vocabulary import RESERVED, UNKNOWN
from penchant_train.importers.copy_weights import fill, with_reserved_rows
from penchant_train.importers.deepctr.column_roles import ColumnRoles, EntityColumns
from penchant_train.importers.deepctr.columns import Columns, Field
from penchant_train.models.embedding import EntityEmbedding
from penchant_train.models.scorer import Scorer

Placements = dict[Field, tuple[int, Tensor]]  # each field's first column in our vector, and its table


def fill_embeddings(scorer: Scorer, columns: Columns, roles: ColumnRoles) -> None:
    candidate = _concatenated(roles.items.fields)
    history = _concatenated(columns.keys, past=True)
    _fill_entities(scorer.history, roles.items, candidate)
    # A hist_ column has a table of its own, unless its embedding_name says otherwise.
    if not all(
        start == candidate[field][0] and torch.equal(table, field.table)
        for field, (start, table) in history.items()
    ):
        scorer.candidate = copy.deepcopy(scorer.history)
        _fill_entities(scorer.history, roles.items, history)
    _fill_entities(scorer.user, roles.users, _concatenated(roles.users.fields))
    _fill_features(scorer.context, roles.context, _concatenated(roles.context))


def _concatenated(fields: Sequence[Field], past: bool = False) -> Placements:
    tables = [field.past.table if past and field.past else field.table for field in fields]
    starts = accumulate((table.shape[1] for table in tables), initial=0)
    return {field: (start, table) for field, table, start in zip(fields, tables, starts, strict=False)}


def _fill_entities(embedding: EntityEmbedding, entity: EntityColumns, places: Placements) -> None:
    embedding.ids.weight.zero_()
    if entity.key:
        start, table = places[entity.key]
        rows = torch.tensor([entity.key.rows.get(id_, -1) for id_ in entity.entities.vocabulary.ids])
        vectors = with_reserved_rows(table[rows[rows >= 0]])
        known = (rows >= 0).cumsum(0) - 1 + RESERVED
        order = torch.cat([torch.arange(RESERVED), torch.where(rows >= 0, known, UNKNOWN)])
        fill(embedding.ids.weight[:, start:], vectors[order])
    _fill_features(embedding.features, list(entity.attributes.values()), places)


def _fill_features(embeddings: Any, fields: Sequence[Field], places: Placements) -> None:
    for embedding, field in zip(embeddings, fields, strict=True):
        embedding.weight.zero_()
        if field in places:
            start, table = places[field]
            fill(embedding.weight[:, start:], _feature_rows(field, table))


def _feature_rows(field: Field, table: Tensor) -> Tensor:
    """Blank, unseen, and then each value."""
    if field.kind == "linear":
        return torch.tensor([[0.0], [0.0], [1.0]])
    real = table[list(field.rows.values())]
    unseen = real.mean(0, keepdim=True)
    if field.kind == "multi":
        return torch.cat([torch.zeros_like(unseen), unseen, real])
    return torch.cat([table[[field.rows[""]]] if "" in field.rows else unseen, unseen, real])
