"""Items that go with others: first those that the same users take, then those with the nearest vectors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.catalogue.items import Catalogue
from penchant.scoring.query import Answer, Query
from penchant.scoring.shortlist import best, places_among
from penchant.signals import NEWEST_ITEMS

if TYPE_CHECKING:
    from penchant.signals.counters import ItemCounters

MOST_ALIKE, LEAST_COSINE = 1000, 0.5  # of the items whose audiences are like the given ones'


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

    def answer(self, query: Query, k: int, counters: "ItemCounters | None") -> Answer:
        """A neighbour scores its mean strength, above 0. Any other item scores (cosine - 1) / 2."""
        catalogue = self._catalogue
        basket = list(dict.fromkeys(query.similar_to or ()))
        given = catalogue.vocabulary.rows(basket)
        is_unknown = catalogue.is_unknown(given)
        unknown, given = [basket[at] for at in is_unknown.nonzero()[0]], given[~is_unknown]
        barred = catalogue.vocabulary.rows([*basket, *query.exclude])

        rows, strengths = self._taken_with(given)
        if counters and len(given):
            alike, likeness = self._alike(basket, given, counters)
            # Never ahead of the best neighbour, whose strength has another scale.
            rows, strengths = np.r_[rows, alike], np.r_[strengths, likeness * (strengths.max(initial=0) or 1)]
        rows, places = np.unique(rows, return_inverse=True)
        scores = (np.bincount(places, strengths) / max(len(given), 1)).astype(np.float32)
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
        """Their neighbours' rows and strengths."""
        trained = given[given < len(self._neighbours.rows)]
        listed, strengths = (part[trained] for part in self._neighbours)
        return listed[strengths > 0].astype(np.intp), strengths[strengths > 0].astype(float)

    def _alike(
        self, basket: Sequence[str], given: np.ndarray, counters: "ItemCounters"
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows of items with like clickers, and how like, for the pairs that training has not seen."""
        from penchant.system.hashing import keys_of  # Numba is slow to import

        audiences, any_is_new = counters.audiences, self._is_new(given).any()
        taste = _unit(_unit(audiences.tastes(keys_of(basket))).sum(0))
        keys = audiences.closest(taste, MOST_ALIKE, None if any_is_new else NEWEST_ITEMS)
        rows, cosines = self._catalogue.vocabulary.rows_of_keys(keys), _unit(audiences.tastes(keys)) @ taste
        kept = (
            (cosines > LEAST_COSINE) & (any_is_new | self._is_new(rows)) & ~self._catalogue.is_unknown(rows)
        )
        return rows[kept], cosines[kept] ** 2

    def _is_new(self, rows: np.ndarray) -> np.ndarray:
        is_new = rows >= len(self._neighbours.rows)
        is_new[~is_new] = ~self._neighbours.strengths[rows[~is_new]].any(1)
        return is_new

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
