"""DeepCTR-Torch's DIEN and DIN. They are imported live, because a `state_dict` lacks the columns' order.

`columns` reads a model's inputs, and `column_roles` finds where their values come from. `embeddings` and
`network` copy the weights, and `probes` compares the scores. None imports DeepCTR-Torch.
"""

import sys
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from penchant.bundles.bundle import Card
from penchant.errors import UserError
from penchant.records.history import HistoryRule
from penchant_train.export.gate import raise_if_held
from penchant_train.export.publishing import export
from penchant_train.importers.deepctr.column_roles import ColumnRoles, assign_roles
from penchant_train.importers.deepctr.columns import Codes, read_columns
from penchant_train.importers.deepctr.embeddings import fill_embeddings
from penchant_train.importers.deepctr.network import DeepCtrNetwork
from penchant_train.importers.deepctr.probes import compare
from penchant_train.models.scorer import Scorer

FilePath = str | PathLike[str]


def import_model(
    model: Any,
    out: FilePath,
    *,
    item: str,
    user: str | None = None,
    items: FilePath | None = None,
    users: FilePath | None = None,
    vocabularies: Mapping[str, Codes] | None = None,
    behaviors: Sequence[str] | None = None,
    name: str | None = None,
    force: bool = False,
) -> Path:
    """Publish a DeepCTR-Torch DIEN or DIN under `out`, if the bundle gives that model's own scores.

    item, user: the model's columns that hold the ids.
    items, users: files of attributes. A column that is in neither becomes request context.
    vocabularies: for each label-encoded column, its values' rows. Without one, a value is its row number.
    behaviors: the kinds of event that the model's histories held. Default: all.
    force: skip the gate. Without it, a version that is held back raises `penchant.errors.VersionHeld`.
    """
    if isinstance(behaviors, str):
        raise UserError(f"behaviors is a list, such as [{behaviors!r}]")
    # The caller may be in the middle of training, so their random numbers are left as they were.
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        source = DeepCtrNetwork(model)
        columns = read_columns(model, source.kind, source.head.layers[0].weight, vocabularies or {})
        roles = assign_roles(columns, item, user, _path(items), _path(users))
        print(roles.report(), file=sys.stderr)
        card = _card(source.kind, HistoryRule(columns.steps, tuple(behaviors) if behaviors else None), roles)
        scorer = Scorer(source.recipe(columns, roles), card, roles.items.entities, roles.users.entities)
        fill_embeddings(scorer, columns, roles)
        source.fill_network(scorer, columns, roles)
        bundle = export(
            scorer, Path(out), name, lambda made: compare(model, made, columns, roles), force=force
        )
    raise_if_held(bundle)
    return bundle


def _card(kind: str, history: HistoryRule, roles: ColumnRoles) -> Card:
    return Card(
        kind=kind,
        history=history,
        labels="imported",
        item_features=roles.items.features,
        user_features=roles.users.features,
        context_features=tuple(field.feature for field in roles.context),
    )


def _path(path: FilePath | None) -> Path | None:
    if path is not None and not isinstance(path, str | PathLike):
        raise UserError(f"items and users are paths, not a {type(path).__name__}. Save it as CSV or Parquet")
    return None if path is None else Path(path)
