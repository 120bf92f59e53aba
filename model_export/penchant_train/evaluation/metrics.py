"""Every metric, as a function of a weight for each of U users.

Weights of 1 give the figure itself, 0 and 1 a group's, and resampled counts its bootstrap interval.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

CUTOFFS = (1, 5, 10)
CALIBRATION_BINS = 10
RESAMPLES = 200
LEAST_PROBABILITY = 1e-7  # float32 has nothing between this and certainty

Figures = dict[str, float]  # NaN where the users give no answer
Metrics = Callable[[np.ndarray], Figures]


class ClickMetrics:
    def __init__(
        self, user: np.ndarray, clicked: np.ndarray, scores: np.ndarray, probabilities: bool
    ) -> None:
        """user: [N] places among the U users; clicked: [N] bool; scores: [N]"""
        self._user, self._clicked, self._scores = user, clicked, scores.astype(float)
        self._probabilities = probabilities
        self._level = np.unique(scores, return_inverse=True)[1]
        self._user_aucs = aucs_by_group(user, clicked, scores)[user]
        edges = np.quantile(self._scores, np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS)
        self._bin = edges.searchsorted(self._scores)
        truth = np.where(clicked, self._scores, 1 - self._scores)
        self._losses = -np.log(truth.clip(LEAST_PROBABILITY))

    def __call__(self, weights: np.ndarray) -> Figures:
        """weights: [U]"""
        weight = weights[self._user]
        clicks, others = (np.bincount(self._level, weight * side) for side in (self._clicked, ~self._clicked))
        both = ~np.isnan(self._user_aucs)
        figures = {
            "AUC": _ratio(clicks @ (others.cumsum() - others / 2), clicks.sum() * others.sum()),
            "per-user AUC": _ratio(weight[both] @ self._user_aucs[both], weight[both].sum()),
        }
        if self._probabilities:
            gaps = np.bincount(self._bin, weight * (self._scores - self._clicked))
            figures["log loss"] = _ratio(weight @ self._losses, weight.sum())
            figures["calibration error"] = _ratio(np.abs(gaps).sum(), weight.sum())
        return figures


class ListMetrics:
    def __init__(self, places: Sequence[np.ndarray], wanted: Sequence[int], cutoffs: Sequence[int] = CUTOFFS):
        """For each user: where their wanted items stand, from 1 and ascending, and how many they wanted."""
        hits = np.array([found.searchsorted(cutoffs, side="right") for found in places]).T  # [cutoffs, U]
        precisions = [(np.arange(1, len(found) + 1) / found).sum() for found in places]
        self._by_user = {
            **{f"Precision@{n}": row / n for n, row in zip(cutoffs, hits, strict=True)},
            **{f"Recall@{n}": row / wanted for n, row in zip(cutoffs, hits, strict=True)},
            "MAP": np.divide(precisions, wanted),
        }

    def __call__(self, weights: np.ndarray) -> Figures:
        """weights: [U]"""
        return {name: _ratio(weights @ values, weights.sum()) for name, values in self._by_user.items()}


def resampled(metrics: Metrics, users: int, seed: int = 0) -> list[Figures]:
    """Whole users are resampled, because one user's events are not independent."""
    random = np.random.default_rng(seed)
    return [
        metrics(np.bincount(random.integers(users, size=users), minlength=users)) for _ in range(RESAMPLES)
    ]


def intervals(metrics: Metrics, users: int, seed: int = 0) -> Mapping[str, tuple[float, float]]:
    """95% intervals."""
    draws = resampled(metrics, users, seed)
    found = {}
    for name in draws[0]:
        values = [draw[name] for draw in draws if not np.isnan(draw[name])]
        low, high = np.quantile(values or np.nan, [0.025, 0.975]).tolist()
        found[name] = low, high
    return found


def aucs_by_group(group: np.ndarray, clicked: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each [N] -> each group's AUC by the rank-sum formula, NaN for a group with one kind of label."""
    level = np.unique(scores, return_inverse=True)[1]
    key = group.astype(np.int64) * (level.max() + 1) + level
    ordered, rows, clicks = np.sort(key), np.bincount(group), np.bincount(group, clicked)
    rank = (ordered.searchsorted(key) + ordered.searchsorted(key, side="right") + 1) / 2
    rank_sums = np.bincount(group, clicked * (rank - (rows.cumsum() - rows)[group]))
    with np.errstate(invalid="ignore"):
        return (rank_sums - clicks * (clicks + 1) / 2) / (clicks * (rows - clicks))


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else np.nan
