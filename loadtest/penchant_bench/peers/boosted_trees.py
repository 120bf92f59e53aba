"""LightGBM over decayed counters: the usual strong model for a log of impressions.

The counters are written apart from `penchant.signals`, so that a fault there cannot weaken this peer.
"""

from collections.abc import Sequence

import lightgbm
import numba
import numpy as np

from penchant.bundles.features import number, parts, vector
from penchant.records.feedback import DAY, HOUR
from penchant_train.data.columns import fit_feature
from penchant_train.data.dataset import Dataset
from penchant_train.data.entities import Column

ITEM_HALF_LIVES = (HOUR / 4, 2 * HOUR, DAY, np.inf)
USER_HALF_LIVES = (HOUR, np.inf)
PRIOR_IMPRESSIONS = 5
STOPPING_SHARE = 0.15  # the newest part of the past, which chooses the number of trees
MOST_TREES, PATIENCE = 2000, 50
SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.05,
    "num_leaves": 31,
    "min_data_in_leaf": 200,
    "feature_fraction": 0.7,
    "num_threads": 1,
    "seed": 0,
    "verbose": -1,
}


class BoostedTrees:
    """One table of features for a log's N rows, from which each outcome gets its own trees."""

    def __init__(
        self, log: Dataset, past: np.ndarray, clicks: np.ndarray, credited: Sequence[np.ndarray]
    ) -> None:
        """Each is [N] bool. past: the impressions to learn from. clicks: with or without a showing.

        credited: for each outcome, its events that have a showing. The clicks come first.
        """
        self._log, self._past = log, past
        columns, self._categorical = _named_columns(log, past)
        known = log.timestamp <= log.timestamp[past].max()
        columns += [counters(log, events, events[known].sum() / past.sum()) for events in credited]
        if np.any(clicks & ~credited[0]):
            columns += click_counts(log, clicks)
        self.table = np.column_stack(columns).astype(np.float32)

    def fit(self, labels: np.ndarray, trees: int | None = None) -> lightgbm.Booster:
        """labels: [N] bool. By default, the newest part of the past chooses the number of trees."""

        def examples(rows: np.ndarray) -> lightgbm.Dataset:
            return lightgbm.Dataset(self.table[rows], labels[rows], categorical_feature=self._categorical)

        past, times = self._past, self._log.timestamp
        if trees is None:
            newest = times >= np.quantile(times[past], 1 - STOPPING_SHARE)
            older, stop = examples(past & ~newest), lightgbm.early_stopping(PATIENCE, verbose=False)
            trees = lightgbm.train(
                SETTINGS, older, MOST_TREES, [examples(past & newest)], callbacks=[stop]
            ).best_iteration
        return lightgbm.train(SETTINGS, examples(past), trees)


def counters(log: Dataset, events: np.ndarray, rate: float) -> np.ndarray:
    """events: [N] bool -> [N, counters] of showings and those events, from strictly earlier rows."""
    counted, user = np.flatnonzero(log.shown | events), log.user.astype(np.int64)

    def of(keys: np.ndarray, half_lives: tuple[float, ...], rows: np.ndarray) -> np.ndarray:
        order = np.lexsort((log.timestamp[rows], keys))
        rows, found = rows[order], np.empty((len(rows), 3 * len(half_lives) + 2), np.float32)
        times = log.timestamp[rows].astype(float)
        found[order] = _count(keys[order], times, log.shown[rows], events[rows], np.array(half_lives), rate)
        return found

    kinds = (
        (log.item.astype(np.int64), ITEM_HALF_LIVES),
        (user, USER_HALF_LIVES),
        (log.pairs(), USER_HALF_LIVES),
    )
    groups = [of(keys[counted], half_lives, counted) for keys, half_lives in kinds]
    if "category" in log.items.attributes:
        # An item in several categories takes the mean of their counters.
        categories = _each_value(log.items.attributes["category"])[log.item[counted]]
        owners, places = np.nonzero(categories)
        rows = counted[owners]
        found = of(user[rows] * (categories.max() + 1) + categories[owners, places], (np.inf,), rows)
        with np.errstate(invalid="ignore"):
            for values in found.T:
                known = ~np.isnan(values)
                sums, counts = (np.bincount(owners[known], w, len(counted)) for w in (values[known], None))
                groups.append(sums / counts)
    found = np.column_stack(groups)
    table = np.full((len(user), found.shape[1]), np.nan, np.float32)
    table[counted] = found
    return table


def click_counts(log: Dataset, clicks: np.ndarray) -> list[np.ndarray]:
    """Each [N]: strictly earlier clicks, in the last day and ever, by user, item, pair and category."""
    times = log.timestamp - log.timestamp.min()

    def of(keys: np.ndarray) -> list[np.ndarray]:
        origin = np.unique(keys, return_inverse=True)[1] * (times.max() + 1)  # each key has a span of its own
        before = np.sort((origin + times)[clicks]).searchsorted
        return [before(origin + times) - before(origin + since) for since in (np.maximum(times - DAY, 0), 0)]

    columns = [*of(log.user), *of(log.item), *of(log.pairs())]
    if "category" in log.items.attributes:
        category = _each_value(log.items.attributes["category"])[log.item, 0]
        columns += of(log.user.astype(np.int64) * (category.max() + 1) + category)
        columns.append(columns[-1] / np.maximum(columns[1], 1))  # its share of the user's clicks
    return columns


@numba.njit
def _count(
    keys: np.ndarray,
    times: np.ndarray,
    is_shown: np.ndarray,
    clicked: np.ndarray,
    half_lives: np.ndarray,
    rate: float,
) -> np.ndarray:
    """Rows are by key and time -> shown, clicked and rate for each half-life, then two ages."""
    found = np.empty((len(keys), 3 * len(half_lives) + 2), np.float32)
    shown, clicks = np.zeros(len(half_lives)), np.zeros(len(half_lives))
    first = last = np.nan
    for row in range(len(keys)):
        if row == 0 or keys[row] != keys[row - 1]:
            first = last = np.nan
            for span in range(len(half_lives)):
                shown[span] = clicks[span] = 0.0
        tied, age = times[row] == last, times[row] - last
        for span in range(len(half_lives)):
            if age > 0:
                kept = 0.5 ** (age / half_lives[span])
                shown[span], clicks[span] = shown[span] * kept, clicks[span] * kept
            found[row, 3 * span], found[row, 3 * span + 1] = shown[span], clicks[span]
            found[row, 3 * span + 2] = (clicks[span] + PRIOR_IMPRESSIONS * rate) / (
                shown[span] + PRIOR_IMPRESSIONS
            )
            shown[span] += is_shown[row]
            clicks[span] += clicked[row]
        found[row, -2], found[row, -1] = age, times[row] - first
        if tied:
            for at in range(found.shape[1]):
                found[row, at] = found[row - 1, at]
        first, last = times[row] if np.isnan(first) else first, times[row]
    return found


def _named_columns(log: Dataset, past: np.ndarray) -> tuple[list[np.ndarray], list[int]]:
    """The columns that Penchant was given, each [N], and the places of the categorical ones."""
    columns: list[np.ndarray] = []
    categorical = []
    for what, (attributes, rows) in log.feature_columns().items():
        for name, declared in log.kinds[what].items():
            column = attributes[name]
            feature = fit_feature(name, declared, column, rows[past])
            kind = feature.kind
            if kind == "numeric":
                columns.append(np.array(list(map(number, column.values)), float)[column.codes[rows]])
            elif kind == "vector":
                vectors = list(map(vector, column.values))
                blank = np.full(len(feature.centre), np.nan)
                table = np.array([blank if v is None or len(v) != len(blank) else v for v in vectors])
                columns.extend(table[column.codes[rows]].T)
            else:
                categorical.append(len(columns))
                columns.append((_each_value(column)[:, 0] if kind == "multi" else column.codes)[rows])
    return columns, categorical


def _each_value(column: Column) -> np.ndarray:
    """[rows, most values] codes from 1, filled up with 0."""
    codes: dict[str, int] = {}
    lists = [[codes.setdefault(part, len(codes) + 1) for part in parts(text)] for text in column.values]
    width = max(1, *map(len, lists))
    return np.array([found + [0] * (width - len(found)) for found in lists])[column.codes]
