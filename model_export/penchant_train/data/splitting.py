"""Which of a log's rows train a model, and which later ones validate it."""

import math

import numpy as np

from penchant.errors import UserError
from penchant_train.data.dataset import Dataset

FEWEST_EVENTS = 50
MOST_USERS, FEWEST_TARGETS = 3_000, 300  # whose last events are held out
NEWEST_SHARE = {True: 0.15, False: 0.1}  # the share held out, by whether the log has impressions
MOST_HELD = 200_000
# Caps against bots: on one user's targets for one item, and on a user's targets in all.
MOST_FOR_A_PAIR, MOST_TIMES_THE_MEAN, MOST_SHARE = 12, 10, 0.01


def split(dataset: Dataset, by_time: bool, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Places of the training targets and of the validation targets. Rows of one time stay together.

    Without `by_time`, times are not compared across users, and some users' last events are held out.
    """
    counted = capped(dataset, random)
    if not dataset.has_impressions:
        _check_sequences(dataset)
    elif not np.ptp(dataset.timestamp):
        raise UserError(
            "every row has the same time, so there are no later ones to validate on. "
            "Name a finer time with --column timestamp=NAME"
        )
    by_time = by_time or dataset.has_impressions
    late = _newest(dataset, counted) if by_time else _last_events(dataset, random)
    if not dataset.has_impressions and not _can_validate(dataset, counted, late):
        late = _last_events(dataset, random)  # every user's clock may start at the same moment
    training, held = counted & ~late, counted & late
    if dataset.has_impressions and (
        counted.sum() < FEWEST_EVENTS
        or any(len(np.unique(dataset.clicked[part])) < 2 for part in (training, held))
    ):
        raise UserError(
            f"too little data: {dataset.clicked.sum()} clicks in {dataset.shown.sum()} impressions. "
            "The newest rows, which validate, and the rest, which train, each need clicks and non-clicks"
        )
    if not (training.any() and held.any()):
        raise UserError(f"too little data to both train and validate. Events to predict: {counted.sum()}")
    return np.flatnonzero(training).astype(np.int32), np.flatnonzero(held).astype(np.int32)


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


def _check_sequences(dataset: Dataset) -> None:
    has_history = dataset.end > dataset.start
    if np.ptp(dataset.item) < 2:
        raise UserError("too little data: training needs three different items. Check --column item_id=NAME")
    if has_history.sum() < FEWEST_EVENTS:
        raise UserError(
            f"too little data: {has_history.sum()} of {len(has_history)} events follow an earlier one by the "
            f"same user. Training needs {FEWEST_EVENTS} of those. Events with one timestamp "
            "do not follow each other: name a finer time with --column timestamp=NAME, "
            "or what orders them with --column order=NAME"
        )


def _newest(dataset: Dataset, counted: np.ndarray) -> np.ndarray:
    times = dataset.timestamp[counted]
    share = min(NEWEST_SHARE[dataset.has_impressions], MOST_HELD / len(times))
    cut = np.quantile(times, 1 - share, method="lower")
    return dataset.timestamp > cut if cut < times.max() else dataset.timestamp >= cut


def _can_validate(dataset: Dataset, counted: np.ndarray, late: np.ndarray) -> bool:
    follows = counted & (dataset.end > dataset.start)
    return bool((follows & late).any() and (follows & ~late).sum() >= follows.sum() / 2)


def _last_events(dataset: Dataset, random: np.random.Generator) -> np.ndarray:
    pages = dataset.pages(np.arange(len(dataset.user)))
    follows = np.flatnonzero(dataset.is_target & (dataset.end > dataset.start))
    last = follows[np.diff(dataset.user[follows], append=-1) != 0]
    wanted = min(MOST_USERS, pages[-1] // 50 + 1)
    chosen = random.choice(last, min(wanted, math.ceil(len(last) / 2)), replace=False)
    each = math.ceil(min(wanted, FEWEST_TARGETS) / max(len(chosen), 1))  # several, if users are few
    first_held = np.full(dataset.users.vocabulary.size, pages[-1] + 1)
    first_held[dataset.user[chosen]] = pages[chosen] - each + 1
    return (pages >= first_held[dataset.user]) & (dataset.end > dataset.start)
