"""Items that a user did not pick, for logs that record only what they did."""

import numpy as np

from penchant.catalogue.vocabulary import RESERVED
from penchant_train.data.dataset import Dataset


class Negatives:
    """Draws in proportion to `weights`, among the items that had appeared by a target's time.

    Item rows are in order of first appearance, so those items are a prefix of the rows.
    """

    def __init__(self, dataset: Dataset, weights: np.ndarray) -> None:
        """weights: [item rows] whole numbers, 0 for the reserved rows."""
        self._dataset, self._weights = dataset, weights
        self._before = np.r_[0, np.cumsum(weights)]
        self.drawn = np.zeros(len(weights), np.int64)

    def existing(self, targets: np.ndarray) -> np.ndarray:
        """The first row that did not exist yet, for each target."""
        born = self._dataset.first_seen[RESERVED:]
        return RESERVED + np.searchsorted(born, self._dataset.timestamp[targets], side="right")

    def for_each(
        self, targets: np.ndarray, count: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """targets: [...] -> rows [..., count], and whether each target has any legal negative [...]"""
        true = self._dataset.item[targets][..., None]
        mass = self._before[self.existing(targets)][..., None] - self._weights[true]
        ticket = random.integers(np.maximum(mass, 1), size=(*targets.shape, count))
        # Step over the true item's share, so that no draw has to be thrown away.
        ticket += self._weights[true] * (ticket >= self._before[true])
        legal = mass[..., 0] > 0
        rows = np.where(legal[..., None], self._row_of(ticket), true)
        np.add.at(self.drawn, rows[legal], 1)
        return rows, legal

    def shared(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Distinct ascending rows for a whole batch, legal or not, and the weight that each stands for."""
        # Evenly spaced draws never miss a popular item, which steadies the softmax's estimate.
        spacing = self._before[-1] / count
        tickets = (np.arange(count) + random.random()) * spacing
        rows, times = np.unique(self._row_of(tickets.astype(np.int64)), return_counts=True)
        self.drawn[rows] += times
        return rows, np.maximum(self._weights[rows], spacing)

    def distribution(self) -> dict[str, float]:
        """How the draws since the last call fell on the catalogue."""
        by_popularity = self.drawn[
            np.argsort(-self._weights, kind="stable")[: np.count_nonzero(self._weights)]
        ]
        total, self.drawn = max(1, by_popularity.sum()), np.zeros_like(self.drawn)
        return {
            "negatives_top_1%": float(by_popularity[: -(-len(by_popularity) // 100)].sum() / total),
            "negatives_top_10%": float(by_popularity[: -(-len(by_popularity) // 10)].sum() / total),
            "negatives_coverage": float(np.mean(by_popularity > 0)),
        }

    def _row_of(self, tickets: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._before, tickets, side="right") - 1
