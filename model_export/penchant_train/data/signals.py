"""A log's targets with their signals: as a server measures them, and with parts stale or missing."""

from dataclasses import dataclass

import numpy as np

from penchant.bundles.bundle import Card, SignalSettings
from penchant.catalogue.vocabulary import RESERVED
from penchant.records.feedback import DAY, FeedbackRule
from penchant.signals import EVENT_WINDOW
from penchant.signals.counters import SPANS, add_credits, empty_records
from penchant.signals.credits import NO_BEHAVIOR, Credits, LogRows, credits_of
from penchant.signals.measure import faded
from penchant.signals.outcomes import Outcomes
from penchant.signals.replay import Pages, Stream, replay, replay_audience
from penchant.signals.text import measure_text
from penchant.signals.units import AT, COLUMNS
from penchant.system.hashing import keys_of
from penchant_train.data.dataset import Dataset
from penchant_train.data.labels import labels_of

NEGATIVES, OWN_NEGATIVES = 8, 3  # for each click without impressions: from all items, and from the user's own
QUIET = 0.25  # of the log's quietest traffic: below this, counters are unlike any that training saw
LEAST_ROWS = 10.0
AUDIENCE = COLUMNS["audience"]

# How callers fall short. Each row says what is withheld, in the order of `Pages.withheld`.
CLICKS_ONLY, OLD_EXPORT, PLAIN_IDS, PLAIN_IDS_AND_NO_STORE, EVENTS_FROM_ELSEWHERE = range(5)
WITHHELD = np.array([[0, 0, 1, 0], [0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1]], bool)


@dataclass
class SignalSample:
    """M targets, each with its own item and then any negatives."""

    targets: np.ndarray  # [M] ascending places in the dataset
    candidates: np.ndarray  # [M, K] rows
    labels: np.ndarray  # [M, K] bool
    offsets: np.ndarray  # [M, K] added to a logit, so that it does not depend on how negatives were drawn
    complete: np.ndarray  # [M, K, signals]
    partial: np.ndarray  # [M, K, signals]
    shortfalls: np.ndarray  # [M] what `partial` lacks, as a row of WITHHELD


def log_credits(dataset: Dataset, events: np.ndarray, rule: FeedbackRule) -> tuple[Credits, np.ndarray]:
    """What a log's impressions and these of its rows add to the counters, and each one's place in the log."""
    shown = np.flatnonzero(dataset.shown)
    rows = np.r_[shown, events]
    keys = keys_of([""] * RESERVED + dataset.items.vocabulary.ids)[dataset.item[rows]]
    behaviors = keys_of(dataset.behavior.values)[dataset.behavior.codes[rows]]
    behaviors[: len(shown)] = NO_BEHAVIOR
    users, requests = (column[rows].astype(np.int64) for column in (dataset.user, dataset.request))
    log = LogRows(users, keys, dataset.timestamp[rows], behaviors, requests)
    credits, places, _ = credits_of(log, rule)
    return credits, rows[places]


class SignalLog:
    def __init__(self, dataset: Dataset, card: Card, categories: np.ndarray) -> None:
        """categories: [item rows, CATEGORIES_OF_ITEM]"""
        self._dataset, self._categories = dataset, categories
        self._keys = keys_of([""] * RESERVED + dataset.items.vocabulary.ids)
        times, is_shown = dataset.timestamp.astype(float), dataset.shown
        self._shown_ranges = dataset.earlier(np.cumsum(is_shown) - is_shown)
        shown, events = np.flatnonzero(is_shown), np.flatnonzero(dataset.in_history)
        outcomes = Outcomes(card)
        marks, self._attribution = outcomes.marks(dataset.behavior.values), outcomes.rule.attribution
        self._shown, self._events = (
            Stream(dataset.item[rows].astype(np.int64), times[rows], marks[dataset.behavior.codes[rows]])
            for rows in (shown, events)
        )
        self._credits, places = log_credits(dataset, events, outcomes.rule)
        additions = outcomes.additions(self._credits)
        self._additions = additions._replace(rows=dataset.item[places[additions.rows]].astype(np.int64))
        self._target_times = times[dataset.is_target]  # earlier events may reach back far before these
        self.settings = SignalSettings(base_rate=labels_of(dataset).base_rate, floors=self._floors().tolist())

    def _floors(self) -> np.ndarray:
        """[3, SPANS], from the overall sums just before each of 200 evenly spread targets."""
        _, times, amounts = self._additions
        overall, sums, done = empty_records(2, self._additions), [], 0
        for time in np.quantile(self._target_times, np.linspace(0.02, 1, 200), method="lower"):
            until = times.searchsorted(time)
            add_credits(overall, np.zeros(until - done, np.int64), times[done:until], amounts[done:until])
            sums.append(faded(overall[-1], time)[:3])
            done = until
        floors = QUIET * np.quantile(sums, 0.01, axis=0)
        floors[floors < 1] = 0  # such a log has lulls, which are then no fault
        floors[:, SPANS - 1] = floors[:, SPANS - 1].clip(LEAST_ROWS)
        return floors

    def sample(
        self, targets: np.ndarray, clicks: np.ndarray, against_popularity: bool, random: np.random.Generator
    ) -> SignalSample:
        """clicks: [item rows], by which negatives are drawn."""
        dataset = self._dataset
        candidates, labels = dataset.item[targets, None].astype(np.int64), dataset.clicked[targets, None]
        offsets = np.zeros(candidates.shape, np.float32)
        if not dataset.has_impressions:
            candidates, offsets = self._with_negatives(targets, clicks, against_popularity, random)
            labels = np.broadcast_to(np.arange(candidates.shape[1]) == 0, candidates.shape).copy()
        pages = dataset.pages(targets)
        shortfalls = random.integers(len(WITHHELD), size=pages[-1] + 1)[pages]
        complete = self.signals(targets, candidates)
        partial = self._replayed(
            self._pages(targets, candidates, shortfalls), candidates, complete[..., AUDIENCE]
        )
        return SignalSample(targets, candidates, labels, offsets, complete, partial, shortfalls)

    def signals(self, targets: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """targets: [M] ascending; candidates: [M, K] -> [M, K, signals]"""
        pages = self._pages(targets, candidates)
        matches = replay_audience(pages, candidates.ravel(), self._events, self._credits, self._keys)
        return self._replayed(pages, candidates, matches.reshape(*candidates.shape, -1))

    def _pages(
        self, targets: np.ndarray, candidates: np.ndarray, shortfalls: np.ndarray | None = None
    ) -> Pages:
        dataset = self._dataset
        times = dataset.timestamp[targets].astype(float)
        starts = np.flatnonzero(np.diff(dataset.pages(targets), prepend=-1))
        spans = np.stack([starts, np.r_[starts[1:], len(targets)]], 1) * candidates.shape[1]
        order = np.argsort(times[starts], kind="stable")
        first, times = targets[starts[order]], times[starts[order]]
        shown, events = (
            np.stack([start[first], end[first]], 1).astype(np.int64)
            for start, end in (self._shown_ranges, (dataset.start, dataset.end))
        )
        pages = Pages(times, times.copy(), spans[order], shown, events, np.zeros((len(first), 4), bool))
        if shortfalls is not None:
            self._fall_short(pages, shortfalls[starts[order]])
        return pages

    def _replayed(self, pages: Pages, candidates: np.ndarray, matches: np.ndarray) -> np.ndarray:
        """matches: [M, K, MATCHES], which are missing wherever the counters that they go with are"""
        signals = replay(
            pages,
            candidates.ravel(),
            self._shown,
            self._events,
            self._additions,
            self._keys,
            self._categories,
            np.array(self.settings.floors),
            self._attribution,
            self.settings.base_rate,
        )
        if self._dataset.items.text:
            self._measure_text(signals[:, COLUMNS["text"]], candidates.ravel(), pages)
        signals = signals.reshape(*candidates.shape, -1)
        counters = signals[..., [AT.item_shown_14d] * 2 + [AT.item_share_14d] * 2]
        signals[..., AUDIENCE] = np.where(np.isnan(counters), np.nan, matches)
        return signals

    def _measure_text(self, signals: np.ndarray, candidates: np.ndarray, pages: Pages) -> None:
        vectors = self._dataset.items.text_vectors
        for (start, stop), (first, end) in zip(pages.candidates.tolist(), pages.events.tolist(), strict=True):
            history = self._events.items[max(first, end - EVENT_WINDOW) : end]
            measure_text(signals[start:stop], vectors[candidates[start:stop]], vectors[history])

    def _fall_short(self, pages: Pages, way: np.ndarray) -> None:
        random = np.random.default_rng(0)
        pages.withheld[:] = WITHHELD[way]
        began = self._target_times.min()
        stopped = pages.times - (pages.times - began) * random.random(len(way)) ** 2
        never_sent = (way == CLICKS_ONLY) & (random.random(len(way)) < 0.3)
        for ranges, stream, cut in (
            (pages.shown, self._shown, np.isin(way, (CLICKS_ONLY, OLD_EXPORT))),
            (pages.events, self._events, way == OLD_EXPORT),
        ):
            ranges[cut, 1] = _first_from(stream.times, ranges[cut], stopped[cut])
        pages.shown[never_sent, 1] = pages.shown[never_sent, 0]
        # An export may be far older than the log is long.
        aged = (way == OLD_EXPORT) & (random.random(len(way)) < 0.6)
        pages.now[aged] += DAY * 2000 ** random.random(aged.sum()) / 2

    def _with_negatives(
        self, targets: np.ndarray, clicks: np.ndarray, against_popularity: bool, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Noise-contrastive estimation: a logit becomes the log-odds of its item against a random one."""
        dataset = self._dataset
        # From the whole catalogue, which is what is ranked: items that nobody has taken yet belong to it too.
        items = len(clicks) - RESERVED
        shares = (clicks / clicks.sum() + (np.arange(len(clicks)) >= RESERVED) / items) / 2
        stop = dataset.end[targets, None].astype(np.int64)
        count = np.minimum(stop - dataset.start[targets, None], EVENT_WINDOW)
        drawn = random.choice(len(shares), (len(targets), NEGATIVES + OWN_NEGATIVES), p=shares)
        own = dataset.history[
            stop - 1 - random.integers(np.maximum(count, 1), size=(len(targets), OWN_NEGATIVES))
        ]
        drawn[:, NEGATIVES:] = np.where(count > 0, own, drawn[:, NEGATIVES:])
        candidates = np.c_[dataset.item[targets], drawn].astype(np.int64)

        size = len(dataset.history)
        by_item = np.sort(dataset.history.astype(np.int64) * size + np.arange(size))
        had = by_item.searchsorted(candidates * size + stop) - by_item.searchsorted(
            candidates * size + stop - count
        )
        share = shares[candidates]
        expected = NEGATIVES * share + OWN_NEGATIVES * np.where(count > 0, had / np.maximum(count, 1), share)
        reference = (clicks[candidates] + 1) / (clicks + 1).sum() if against_popularity else 1 / items
        return candidates, np.log(reference / expected).astype(np.float32)


def _first_from(times: np.ndarray, ranges: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """In each range of `times`, which ascends there, the first place that is not before its cut."""
    low, high = ranges.T
    while (open_ := low < high).any():
        middle = (low + high) // 2
        before = open_ & (times.take(middle, mode="clip") < cuts)
        low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
    return low
