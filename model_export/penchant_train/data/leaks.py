"""A column that predicts the label almost alone was most likely recorded after the click."""

import numpy as np

from penchant.bundles.bundle import Card
from penchant.errors import UserError
from penchant_train.data.dataset import Dataset
from penchant_train.evaluation.metrics import aucs_by_group

LEAK_AUC = 0.95
FEWEST_CLICKS = 20  # and non-clicks, to tell a leak from luck


def refuse_leaks(dataset: Dataset, card: Card, training: np.ndarray, held: np.ndarray) -> None:
    """Each feature scores the held rows by the click rate that its value had in training."""
    labels = dataset.clicked[held]
    if min(labels.sum(), (~labels).sum()) < FEWEST_CLICKS:
        return
    for features, columns, rows in (
        (card.context_features, dataset.contexts, np.arange(len(dataset.user))),
        (card.item_features, dataset.items.attributes, dataset.item),
        (card.user_features, dataset.users.attributes, dataset.user),
    ):
        for feature in features:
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
