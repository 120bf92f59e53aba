"""Every metric, as a function of a weight for each of U users.

Weights of 1 give the figure itself, 0 and 1 a group's, and resampled counts its bootstrap interval.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

CUTOFFS = (1, 5, 10)
SHORT_LIST = 10
PAGE_AUC, PREDICTED, NDCG = "AUC within a page", "predicted over real clicks", f"NDCG@{SHORT_LIST}"
LEAST_ON_MIXED_PAGES = 0.1  # of the rows; with fewer on pages that hold both labels, a log has no real pages
CALIBRATION_BINS = 10
RESAMPLES = 200
LEAST_PROBABILITY = 1e-7  # float32 has nothing between this and certainty

Figures = dict[str, float]  # NaN where the users give no answer
Metrics = Callable[[np.ndarray], Figures]


class ClickMetrics:
    def __init__(
        self,
        user: np.ndarray,
        clicked: np.ndarray,
        scores: np.ndarray,
        probabilities: bool,
        page: np.ndarray | None = None,
        arrived: np.ndarray | float = 1.0,
    ) -> None:
        """user: [N] places among the U users; clicked: [N] bool; scores: [N]; page: [N] numbers from 0

        arrived: [N] the share of each row's chance that has had time to show
        """
        self._user, self._clicked, scores = user, clicked, scores.astype(float)
        self._level = np.unique(scores, return_inverse=True)[1]
        rows = np.bincount(user)
        aucs = aucs_by_group(user, clicked, scores)
        #: Each user's share of a figure's numerator, and of its denominator
        self._ratios = {"per-user AUC": (np.nan_to_num(aucs) * rows, ~np.isnan(aucs) * rows)}
        if page is not None:
            aucs = aucs_by_group(page, clicked, scores)[page]
            share = ~np.isnan(aucs) / np.bincount(page)[page]
            if np.mean(share > 0) > LEAST_ON_MIXED_PAGES:
                sums = np.bincount(user, np.nan_to_num(aucs) * share), np.bincount(user, share)
                self._ratios[PAGE_AUC] = sums
        self._gaps = None
        if probabilities:
            scores = scores * arrived
            losses = -np.log(np.where(clicked, scores, 1 - scores).clip(LEAST_PROBABILITY))
            self._ratios["log loss"] = np.bincount(user, losses), rows
            self._ratios[PREDICTED] = np.bincount(user, scores), np.bincount(user, clicked)
            bins = np.quantile(scores, np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS).searchsorted(scores)
            self._rows, self._gaps = rows, np.zeros((len(rows), CALIBRATION_BINS))
            np.add.at(self._gaps, (user, bins), scores - clicked)

    def __call__(self, weights: np.ndarray) -> Figures:
        """weights: [U]"""
        weight, weights = weights[self._user], weights[: self._user.max() + 1]
        clicks, others = (np.bincount(self._level, weight * side) for side in (self._clicked, ~self._clicked))
        figures = {"AUC": _ratio(clicks @ (others.cumsum() - others / 2), clicks.sum() * others.sum())}
        for name, (part, whole) in self._ratios.items():
            figures[name] = _ratio(weights @ part, weights @ whole)
        if self._gaps is not None:
            figures["calibration error"] = _ratio(np.abs(weights @ self._gaps).sum(), weights @ self._rows)
        return figures


class ListMetrics:
    def __init__(self, places: Sequence[np.ndarray], wanted: Sequence[int], cutoffs: Sequence[int] = CUTOFFS):
        """For each user: where their wanted items stand, from 1 and ascending, and how many they wanted."""
        hits = [np.array([np.count_nonzero(found <= n) for found in places]) for n in cutoffs]
        precisions = [(np.arange(1, len(found) + 1) / found).sum() for found in places]
        gains = [(1 / np.log2(1 + found[found <= SHORT_LIST])).sum() for found in places]
        best_gains = np.cumsum(1 / np.log2(2 + np.arange(SHORT_LIST)))[
            [min(n, SHORT_LIST) - 1 for n in wanted]
        ]
        self._by_user = {
            **{f"Precision@{n}": row / n for n, row in zip(cutoffs, hits, strict=True)},
            **{f"Recall@{n}": row / wanted for n, row in zip(cutoffs, hits, strict=True)},
            f"HR@{SHORT_LIST}": np.sign(gains),
            NDCG: gains / best_gains,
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


def interval(draws: Iterable[float]) -> tuple[float, float]:
    """The middle 95% of those that are numbers."""
    low, high = np.quantile([draw for draw in draws if not np.isnan(draw)] or np.nan, [0.025, 0.975]).tolist()
    return low, high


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
