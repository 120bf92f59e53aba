"""Items that go with others: first those that users took together, then those with the nearest vectors."""

from typing import NamedTuple

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.catalogue.items import Catalogue
from penchant.scoring.query import Answer, Query
from penchant.scoring.shortlist import best, places_among


class Neighbours(NamedTuple):
    """For each item row, strongest first, and filled up with zeros."""

    rows: np.ndarray  # [item rows, K]
    strengths: np.ndarray  # [item rows, K]


class SimilarItems:
    def __init__(self, bundle: Bundle, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._neighbours = Neighbours(np.zeros((0, 0), np.int32), np.zeros((0, 0)))
        if bundle.has("neighbour_rows.npy"):  # an imported model has seen no log
            self._neighbours = Neighbours(*(bundle.table(f"neighbour_{name}") for name in Neighbours._fields))

    def answer(self, query: Query, k: int) -> Answer:
        """A neighbour scores its mean strength, above 0. Any other item scores (cosine - 1) / 2."""
        catalogue = self._catalogue
        basket = list(dict.fromkeys(query.similar_to or ()))
        given = catalogue.vocabulary.rows(basket)
        is_unknown = catalogue.is_unknown(given)
        unknown, given = [basket[at] for at in is_unknown.nonzero()[0]], given[~is_unknown]
        barred = catalogue.vocabulary.rows([*basket, *query.exclude])

        rows, scores = self._taken_with(given)
        kept = catalogue.eligible(rows, query.filter)
        kept = np.delete(kept, places_among(rows[kept], barred))
        kept = kept[best(scores[kept], k)]
        rows, scores = rows[kept], scores[kept]
        if len(given) and len(rows) < k:
            others = catalogue.on_sale_with(query.filter)
            nearness = self._nearness(given, others)
            nearness[places_among(others, np.r_[barred, rows])] = -np.inf
            nearest = best(nearness, k - len(rows))
            rows, scores = np.r_[rows, others[nearest]], np.r_[scores, nearness[nearest]]
        return Answer(catalogue.vocabulary.ids_at(rows), scores, (), unknown)

    def _taken_with(self, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ascending rows, and their scores."""
        trained = given[given < len(self._neighbours.rows)]
        listed, strengths = (part[trained] for part in self._neighbours)
        rows, places = np.unique(listed[strengths > 0], return_inverse=True)
        sums = np.bincount(places, strengths[strengths > 0])
        return rows.astype(np.intp), (sums / max(len(given), 1)).astype(np.float32)

    def _nearness(self, given: np.ndarray, rows: np.ndarray) -> np.ndarray:
        from penchant.catalogue.inner_products import add_products  # Numba is slow to import

        # A new item has no trained vector, so its text says most of what it is.
        text, cosines = self._catalogue.text, np.zeros(len(rows), np.float32)
        table = text if text and text.take(given).any() else self._catalogue.history
        direction = _unit(_unit(table.take(given)).sum(0))
        add_products(cosines, rows, direction, True, *table.parts())
        return (np.minimum(cosines, 1) - 1) / 2


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
