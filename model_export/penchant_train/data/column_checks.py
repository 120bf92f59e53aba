"""Columns that would give a model which trains well and serves badly."""

import numpy as np

from penchant.bundles.bundle import Card
from penchant.errors import UserError
from penchant_train.data.dataset import Dataset
from penchant_train.evaluation.metrics import aucs_by_group

LEAK_AUC = 0.95
FEWEST_CLICKS = 20  # and non-clicks, to tell a leak from luck


def refuse_blanks(dataset: Dataset) -> None:
    for what, (columns, rows) in dataset.feature_columns().items():
        for name in dataset.kinds[what]:
            is_filled = np.array(columns[name].values, object) != ""
            if name != "category" and not is_filled[columns[name].codes[rows[dataset.is_target]]].any():
                raise UserError(
                    f"the {what} feature {name} is blank in every row that training reads. "
                    "Fill that column, or leave its flag out"
                )


def refuse_varying_context(dataset: Dataset) -> None:
    """A request has one context for all its candidates, so it could never send such a column."""
    rows = np.flatnonzero(dataset.shown)
    pages = np.unique(dataset.pages(rows) * 2**32 + dataset.request[rows], return_inverse=True)[1]
    first = np.unique(pages, return_index=True)[1][pages]
    for name, column in dataset.contexts.items():
        varies = np.bincount(pages, column.codes[rows] != column.codes[rows[first]]) > 0
        if name != "position" and 2 * varies[pages].sum() > len(rows):
            raise UserError(
                f"--context {name} varies within most pages, and a request has one context for all its "
                f"candidates. Use --candidate-feature {name}. If a user's rows of one time are several "
                "requests, pass --allow-varying-context"
            )


def refuse_leaks(dataset: Dataset, card: Card, training: np.ndarray, held: np.ndarray) -> None:
    """A column that predicts the label almost alone was most likely recorded after the click."""
    labels = dataset.clicked[held]
    if min(labels.sum(), (~labels).sum()) < FEWEST_CLICKS:
        return
    for what, (columns, rows) in dataset.feature_columns().items():
        for feature in card.features[what]:
            if feature.name == "category" or feature.kind == "vector":  # nobody named it, or it has no groups
                continue
            column = columns[feature.name]
            # A number's bag starts at the knot below it, so numbers are grouped by quantile.
            groups = np.array([feature.bag(value)[0][0] for value in column.values])[column.codes[rows]]
            clicks, shown = (
                np.bincount(groups[training], weights, feature.size)
                for weights in (dataset.clicked[training], None)
            )
            rates = (clicks + labels.mean()) / (shown + 1)
            [auc] = aucs_by_group(np.zeros_like(held), labels, rates[groups[held]])
            if auc >= LEAK_AUC:
                raise UserError(
                    f"the column {feature.name} alone reaches an AUC of {auc:.3f} on held-out rows, so it is "
                    "likely known only after the click. Leave it out, or pass --allow-leak if it is not"
                )
