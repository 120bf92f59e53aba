"""Which of a log's rows train a model, and which later ones validate it."""

import math

import numpy as np

from penchant_train.data.dataset import Dataset

MOST_USERS, FEWEST_TARGETS = 3_000, 300  # whose last events are held out
MOST_HELD = 200_000
# Caps against bots: on one user's targets for one item, and on a user's targets in all.
MOST_FOR_A_PAIR, MOST_TIMES_THE_MEAN, MOST_SHARE = 12, 10, 0.01


def some_pages(dataset: Dataset, targets: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
    """About `most` of the targets at most, with a user's rows of one time kept together."""
    if len(targets) <= most:
        return targets
    pages = dataset.pages(targets)
    return targets[(random.random(pages[-1] + 1) < most / len(targets))[pages]]


def capped(dataset: Dataset, random: np.random.Generator) -> np.ndarray:
    """[N] bool: the targets, thinned at random where one user has too many."""
    counted, draws = dataset.is_target.copy(), random.random(len(dataset.user), np.float32)
    pairs = dataset.pairs()
    by_pair = np.bincount(pairs, counted)
    counted &= draws * by_pair[pairs] < max(MOST_FOR_A_PAIR, 2 * np.quantile(by_pair, 0.98))
    by_user = np.bincount(dataset.user, counted)
    most = max(MOST_TIMES_THE_MEAN * by_user[by_user > 0].mean(), MOST_SHARE * by_user.sum())
    return counted & (random.random(len(draws), np.float32) * by_user[dataset.user] < most)


def newest(dataset: Dataset, counted: np.ndarray, share: float) -> np.ndarray:
    times = dataset.timestamp[counted]
    cut = np.quantile(times, 1 - min(share, MOST_HELD / len(times)), method="lower")
    return dataset.timestamp > cut if cut < times.max() else dataset.timestamp >= cut


def last_events(dataset: Dataset, random: np.random.Generator) -> np.ndarray:
    pages = dataset.pages(np.arange(len(dataset.user)))
    follows = np.flatnonzero(dataset.is_target & (dataset.end > dataset.start))
    last = follows[np.diff(dataset.user[follows], append=-1) != 0]
    wanted = min(MOST_USERS, pages[-1] // 50 + 1)
    chosen = random.choice(last, min(wanted, math.ceil(len(last) / 2)), replace=False)
    each = math.ceil(min(wanted, FEWEST_TARGETS) / max(len(chosen), 1))  # several, if users are few
    first_held = np.full(dataset.users.vocabulary.size, pages[-1] + 1)
    first_held[dataset.user[chosen]] = pages[chosen] - each + 1
    return (pages >= first_held[dataset.user]) & (dataset.end > dataset.start)
