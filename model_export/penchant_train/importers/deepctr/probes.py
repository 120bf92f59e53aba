"""Random requests, scored by the source model and by the bundle."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from penchant.bundles.features import SEPARATOR, parts, spelling
from penchant.catalogue.vocabulary import RESERVED
from penchant.errors import UserError
from penchant.scoring.model import Model
from penchant_train.importers.deepctr.column_roles import ColumnRoles, EntityColumns
from penchant_train.importers.deepctr.columns import Columns, Field

TOLERANCE = 1e-5
REQUESTS, CANDIDATES = 24, 8
SAMPLE = 500  # items or users to draw from

Inputs = dict[Field, Sequence[float]]  # what the source takes for each field: rows, or a number
Known = list[tuple[str, Inputs]]


def compare(source: Any, bundle: Model, columns: Columns, roles: ColumnRoles) -> None:
    random = np.random.default_rng(0)
    items = _known(roles.items, "item", random)
    users = _known(roles.users, "user", random) if roles.users.fields else [("anyone", {})]
    context_values = {field: list(field.rows) for field in roles.context}
    size = max(stop for _, stop in source.feature_index.values())

    def draw(known: Known, count: int) -> Known:
        return [known[at] for at in random.integers(len(known), size=count)]

    steps = columns.steps
    rows, scores = [], []
    for length in [0, 1, 2, steps - 1, steps, steps + 1, *random.integers(steps + 1, size=REQUESTS - 6)]:
        [(user_id, user)], history, candidates = draw(users, 1), draw(items, length), draw(items, CANDIDATES)
        context, request = {}, dict(user)
        for field, values in context_values.items():
            context[field.name], request[field] = _random_value(field, values, random)
        past = [inputs for _, inputs in history[-steps:]]
        rows += [_source_row(size, columns, request | inputs, past) for _, inputs in candidates]
        candidate_ids, history_ids = ([id_ for id_, _ in drawn] for drawn in (candidates, history))
        scores.append(bundle.score(user_id, candidate_ids, history=history_ids, context=context))
    error = np.abs(np.concatenate(scores) - _predict(source, np.stack(rows))).max()
    if not error <= TOLERANCE:
        raise UserError(
            f"the imported model misses its source's scores by up to {error:.1e}, so nothing was published. "
            "Only the layers of DeepCTR-Torch 0.3 are carried over: undo any change to the model's code"
        )


def _known(entity: EntityColumns, what: str, random: np.random.Generator) -> Known:
    """A sample of the items or users whose values all have a row in the source model."""
    ids, known = entity.entities.vocabulary.ids, []
    codes = {
        field: {spelling(text): row for text, row in field.rows.items()}
        for field in entity.attributes.values()
    }
    for at in random.permutation(len(ids)):
        texts = entity.entities.attributes_at(at + RESERVED)
        inputs = {
            field: _encode(field, texts.get(name, ""), codes[field])
            for name, field in entity.attributes.items()
        }
        if entity.key:
            inputs[entity.key] = _encode(entity.key, ids[at], entity.key.rows)
        if None not in inputs.values():
            known.append((ids[at], inputs))
        if len(known) == SAMPLE:
            break
    if not known:
        names = ", ".join(field.name for field in entity.fields)
        raise UserError(
            f"no {what} has a value that the model knows in each of {names}. Fill in the {what}s file"
        )
    return known  # type: ignore[return-value]


def _encode(field: Field, text: str, codes: dict[str, int]) -> Sequence[float] | None:
    if field.kind == "linear":
        return [float(text or 0)]
    values = parts(text) if field.kind == "multi" else [text]
    fits = len(values) <= len(field.inputs) and all(value in codes for value in values)
    return [codes[value] for value in values] if fits else None


def _random_value(
    field: Field, values: list[str], random: np.random.Generator
) -> tuple[str, Sequence[float]]:
    if field.kind == "linear":
        amount = random.random()
        return str(amount), [amount]
    count = min(len(field.inputs), len(values), 3)
    chosen = [values[at] for at in random.choice(len(values), count, replace=False)]
    return SEPARATOR.join(chosen), [field.rows[value] for value in chosen]


def _source_row(size: int, columns: Columns, request: Inputs, history: Sequence[Inputs]) -> np.ndarray:
    row = np.zeros(size, np.float32)
    for field, values in request.items():
        row[field.inputs[: len(values)]] = values
        if field.length_input is not None:
            row[field.length_input] = len(values)
        if field.past:
            row[field.past.inputs[: len(history)]] = [step[field][0] for step in history]
    row[columns.length_input] = len(history)
    return row


def _predict(source: Any, rows: np.ndarray) -> np.ndarray:
    """In one batch, because the library fails on one in which every history is empty."""
    was_training = source.training
    try:
        with torch.backends.cudnn.flags(enabled=False):  # on a GPU its GRU rounds to TF32
            return source.predict([rows], batch_size=len(rows)).ravel()
    finally:
        source.train(was_training)
