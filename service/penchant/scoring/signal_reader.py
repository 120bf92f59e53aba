"""The signals of one request, from its user's rows and the items' counters."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from penchant.bundles.blend import COMPLETE, Situation
from penchant.bundles.bundle import Card
from penchant.catalogue.vocabulary import Vocabulary
from penchant.records.history import Activity
from penchant.records.timestamps import now_ms
from penchant.scoring.query import Query
from penchant.signals import CATEGORIES_OF_ITEM, EVENT_WINDOW, IMPRESSION_WINDOW, NEWEST_ITEMS
from penchant.signals.counters import OVERALL_KEY, ItemCounters
from penchant.signals.measure import Moment, flows, measure
from penchant.signals.outcomes import Outcomes
from penchant.signals.tastes import LASTING, Clicks, liked_among, match, tastes_of
from penchant.signals.text import measure_text
from penchant.signals.units import AT, COLUMNS, COUNT, NAMES, is_repeat, leave_out
from penchant.signals.window import Rows
from penchant.system.hashing import keys_of

FAVOURITES = 100  # new items that their audiences bring to a user's shortlist

_AUDIENCE, _OF_SHOWINGS = COLUMNS["audience"], slice(AT.audience_lift, AT.audience_clickers)
_NEEDS_IMPRESSIONS = np.array(
    [bool(re.search("item_shown|item_rate|audience_(lift|shown)", name)) for name in NAMES]
)
_NEEDS_EVENTS = np.array([name.startswith(("item_share", "audience")) for name in NAMES])
_NEEDS_EITHER = np.array([name == "item_age" for name in NAMES])
_TRUSTED = np.ones(COUNT, np.float32)
_NO_ROWS = Rows(
    np.zeros(0, np.int64), np.zeros(0), np.zeros((0, CATEGORIES_OF_ITEM), np.int32), np.zeros(0, np.uint8)
)


ByRow = Callable[[np.ndarray], np.ndarray]


class Reading(NamedTuple):
    signals: np.ndarray  # [C, COUNT]
    trust: np.ndarray = _TRUSTED  # [COUNT] from 0 to 1: how much of each signal's effect is kept
    situations: Mapping[Situation, float] = COMPLETE
    without: str = ""  # the query's

    @property
    def is_repeat(self) -> np.ndarray:
        return is_repeat(self.signals)


class SignalReader:
    def __init__(self, card: Card, items: Vocabulary, categories: ByRow, texts: ByRow | None = None) -> None:
        """categories: item rows [N] -> [N, CATEGORIES_OF_ITEM]; texts: likewise [N, TEXT_WIDTH]"""
        assert card.signals
        #: A server replaces these with counters that follow the store. Empty ones count as missing.
        self.counters = ItemCounters()
        self._base_rate, self._floors = card.signals.base_rate, np.array(card.signals.floors)
        self._uses_shown = card.history.impressions > 0
        self._outcomes, self._items, self._categories = Outcomes(card), items, categories
        self._texts = texts
        self.attribution = float(self._outcomes.rule.attribution)
        self.reads_audience = True  # False spares an older model the work

    def readable(self) -> float:
        """From 0 to 1, how much of the items' counters a request could read now."""
        [overall] = self._outcomes.records(self.counters, np.array([OVERALL_KEY]))
        impressions, events = flows(overall, float(now_ms()), self._floors)
        return (impressions + events) / 2 if self._uses_shown else events

    def __call__(self, query: Query, items: Sequence[str], rows: np.ndarray) -> Reading:
        """rows: [C] of `items`"""
        if query.signals is not None:
            return Reading(query.signals)
        uses_shown, activity, events = self._uses_shown, query.activity, self._events(query)
        knows_shown = uses_shown and activity is not None and activity.shown is not None
        shown = _NO_ROWS
        if uses_shown and activity and activity.shown:
            shown = self._rows(activity.shown[-IMPRESSION_WINDOW:], activity.shown_times[-IMPRESSION_WINDOW:])
        keys = np.append(keys_of(items), OVERALL_KEY)
        records = self._outcomes.records(self.counters, keys)

        now = float(now_ms() if query.timestamp is None else query.timestamp)
        impressions_flow, events_flow = flows(records[-1], now, self._floors)
        impressions_flow = impressions_flow if uses_shown else events_flow
        signals = np.empty((len(items), COUNT), np.float32)
        measure(
            signals,
            keys[:-1],
            self._categories(rows),
            records[:-1],
            records[-1],
            shown,
            events,
            Moment(
                now,
                self.attribution,
                self._base_rate,
                knows_shown,
                uses_shown and impressions_flow > 0,
                events_flow > 0,
            ),
        )
        if events_flow and self.reads_audience and (found := self._clicks(events, keys[:-1])):
            sums, clicks, places = found
            match(signals[:, _AUDIENCE], sums, tastes_of(sums, clicks), places)
            if not (uses_shown and impressions_flow):
                signals[:, _OF_SHOWINGS] = np.nan
        if self._texts:
            measure_text(
                signals[:, COLUMNS["text"]],
                self._texts(rows),
                self._texts(self._items.rows_of_keys(events.keys)),
            )
        if query.without in COLUMNS:
            leave_out(signals, query.without)
        knows_user = knows_shown if uses_shown else activity is not None
        return Reading(
            signals, *_fading(impressions_flow, events_flow, knows_user, uses_shown), query.without
        )

    def favoured(self, query: Query) -> np.ndarray:
        """The rows of items that the signals may lift: the user's own, the trending, and some new ones."""
        keys = [keys_of(query.history), self.counters.trending()]
        if self.reads_audience and (found := self._clicks(self._events(query), keys[0][:0])):
            taste = tastes_of(*found[:2])[LASTING]
            keys.append(self.counters.audiences.closest(taste, FAVOURITES, NEWEST_ITEMS))
        return self._items.rows_of_keys(np.concatenate(keys))

    def _events(self, query: Query) -> Rows:
        items = query.history[-EVENT_WINDOW:]
        behaviors, times = (query.activity or Activity([""] * len(items), [np.nan] * len(items)))[:2]
        return self._rows(items, times[-EVENT_WINDOW:], self._outcomes.marks(behaviors[-EVENT_WINDOW:]))

    def _rows(self, items: Sequence[str], times: Sequence[float], marks: np.ndarray = _NO_ROWS.marks) -> Rows:
        keys = keys_of(items)
        return Rows(keys, np.array(times, float), self._categories(self._items.rows_of_keys(keys)), marks)

    def _clicks(self, events: Rows, keys: np.ndarray) -> tuple[np.ndarray, Clicks, np.ndarray] | None:
        """The audiences' table, the user's clicks, and the places of `keys`. None if they have no click."""
        liked = liked_among(events.times, events.marks)
        if not len(liked):
            return None
        own = events.keys[liked]
        sums, places = self.counters.audiences.find(np.concatenate([own, keys]))
        return sums, Clicks(own, places[: len(own)], events.times[liked]), places[len(own) :]


def _fading(
    impressions: float, events: float, knows_user: bool, uses_shown: bool
) -> tuple[np.ndarray, Mapping[Situation, float]]:
    """From how far impressions and events flow: each signal's trust, and each situation's share."""
    trust = _TRUSTED
    if min(impressions, events) < 1:
        needs = [_NEEDS_IMPRESSIONS, _NEEDS_EVENTS, _NEEDS_EITHER]
        trust = np.select(needs, [impressions, events, max(impressions, events)], 1).astype(np.float32)
    if not knows_user:
        return trust, {"plain_ids": events, "no_store": 1 - events}
    complete = events * impressions if uses_shown else events
    return trust, {"complete": complete, "clicks_only": events - complete, "stale": 1 - events}
