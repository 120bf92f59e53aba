"""LightGBM over decayed counters: the usual strong model for a log of impressions.

The counters are written apart from `penchant.signals`, so that a fault there cannot weaken this peer.
"""

import lightgbm
import numba
import numpy as np

from penchant.bundles.features import number, parts, vector
from penchant_train.data.columns import fit_feature
from penchant_train.data.dataset import Dataset
from penchant_train.data.entities import Column

HOUR = 3_600_000.0
ITEM_HALF_LIVES = (HOUR / 4, 2 * HOUR, 24 * HOUR, np.inf)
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


def predict(log: Dataset, later: np.ndarray) -> np.ndarray:
    """later: [N] bool. Fit on the other impressions -> a click probability for each later one."""
    past = log.shown & ~later
    columns, categorical = _named_columns(log, past)
    table = np.column_stack([*columns, counters(log, log.clicked[past].mean())]).astype(np.float32)

    def examples(rows: np.ndarray) -> lightgbm.Dataset:
        return lightgbm.Dataset(table[rows], log.clicked[rows], categorical_feature=categorical)

    newest = log.timestamp >= np.quantile(log.timestamp[past], 1 - STOPPING_SHARE)
    stop = lightgbm.early_stopping(PATIENCE, verbose=False)
    trial = lightgbm.train(
        SETTINGS, examples(past & ~newest), MOST_TREES, [examples(past & newest)], callbacks=[stop]
    )
    trees = lightgbm.train(SETTINGS, examples(past), trial.best_iteration)
    return np.asarray(trees.predict(table[log.shown & later], num_threads=1))


def counters(log: Dataset, rate: float) -> np.ndarray:
    """[N, counters], each row's from strictly earlier rows."""
    rows, user = np.arange(len(log.user)), log.user.astype(np.int64)
    clicks = log.is_click | (log.again & log.clicked)  # a repeated row counts as shown again, too

    def of(keys: np.ndarray, half_lives: tuple[float, ...], rows: np.ndarray = rows) -> np.ndarray:
        order = np.lexsort((log.timestamp[rows], keys))
        rows, found = rows[order], np.empty((len(rows), 3 * len(half_lives) + 2), np.float32)
        times = log.timestamp[rows].astype(float)
        found[order] = _count(keys[order], times, log.shown[rows], clicks[rows], np.array(half_lives), rate)
        return found

    groups = [of(log.item.astype(np.int64), ITEM_HALF_LIVES), of(user, USER_HALF_LIVES)]
    groups.append(of(user * log.items.vocabulary.size + log.item, USER_HALF_LIVES))
    if "category" in log.items.attributes:
        # An item in several categories takes the mean of their counters.
        categories = _each_value(log.items.attributes["category"])[log.item]
        owners, places = np.nonzero(categories)
        found = of(user[owners] * (categories.max() + 1) + categories[owners, places], (np.inf,), owners)
        with np.errstate(invalid="ignore"):
            for values in found.T:
                known = ~np.isnan(values)
                sums, counts = (np.bincount(owners[known], w, len(rows)) for w in (values[known], None))
                groups.append(sums / counts)
    return np.column_stack(groups)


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
    for what, attributes, rows in (
        ("context", log.contexts, np.arange(len(past))),
        ("item", log.items.attributes, log.item),
        ("user", log.users.attributes, log.user),
    ):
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
