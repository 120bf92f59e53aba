"""The signals of one request, from its user's rows and the items' counters."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from penchant.bundles.blend import COMPLETE, Situation
from penchant.bundles.bundle import Card
from penchant.catalogue.vocabulary import Vocabulary
from penchant.records.history import Activity
from penchant.scoring.query import Query
from penchant.signals import ATTRIBUTION_MINUTES, EVENT_WINDOW, IMPRESSION_WINDOW, MINUTE
from penchant.signals.counters import OVERALL, ItemCounters
from penchant.signals.measure import Moment, flows, measure
from penchant.signals.units import COUNT, NAMES, is_repeat
from penchant.signals.window import Rows
from penchant.system.hashing import keys_of

_NEEDS_IMPRESSIONS = np.array([name.startswith(("item_shown", "item_rate")) for name in NAMES])
_NEEDS_EVENTS = np.array([name.startswith("item_share") for name in NAMES])
_NEEDS_EITHER = np.array([name == "item_age" for name in NAMES])
_TRUSTED = np.ones(COUNT, np.float32)


class Reading(NamedTuple):
    signals: np.ndarray  # [C, COUNT]
    trust: np.ndarray = _TRUSTED  # [COUNT] from 0 to 1: how much of each signal's effect is kept
    situations: Mapping[Situation, float] = COMPLETE

    @property
    def is_repeat(self) -> np.ndarray:
        return is_repeat(self.signals)


class SignalReader:
    def __init__(self, card: Card, items: Vocabulary, categories: Callable[[np.ndarray], np.ndarray]) -> None:
        """categories: item rows [N] -> [N, CATEGORIES_OF_ITEM]"""
        assert card.signals
        #: A server replaces these with counters that follow the store. Empty ones count as missing.
        self.counters = ItemCounters()
        self.attribution = ATTRIBUTION_MINUTES * MINUTE
        self._base_rate, self._floors = card.signals.base_rate, np.array(card.signals.floors)
        self._uses_shown = card.history.impressions > 0
        self._target, self._items, self._categories = card.target, items, categories

    def readable(self) -> float:
        """From 0 to 1, how much of the items' counters a request could read now."""
        impressions, events = flows(self.counters.take(keys_of([OVERALL]))[0], _clock(), self._floors)
        return (impressions + events) / 2 if self._uses_shown else events

    def __call__(self, query: Query, items: Sequence[str], rows: np.ndarray) -> Reading:
        """rows: [C] of `items`"""
        if query.signals is not None:
            return Reading(query.signals)
        events = query.history[-EVENT_WINDOW:]
        activity = query.activity or Activity([""] * len(events), [np.nan] * len(events))
        uses_shown = self._uses_shown
        knows_shown = uses_shown and activity.shown is not None
        shown = (activity.shown or ())[-IMPRESSION_WINDOW:] if uses_shown else ()
        recent = [*events, *shown]
        keys = keys_of([*recent, *items, OVERALL])
        records = self.counters.take(keys[len(recent) :])

        times, is_target = np.empty(len(recent)), np.ones(len(recent), bool)
        times[: len(events)] = activity.times[-EVENT_WINDOW:]
        if shown:
            times[len(events) :] = activity.shown_times[-IMPRESSION_WINDOW:]
        if self._target is not None:
            is_target[: len(events)] = [each == self._target for each in activity.behaviors[-EVENT_WINDOW:]]
        columns = keys[: len(recent)], times, self._categories(self._items.rows(recent)), is_target

        now = _clock() if query.timestamp is None else float(query.timestamp)
        impressions_flow, events_flow = flows(records[-1], now, self._floors)
        impressions_flow = impressions_flow if uses_shown else events_flow
        signals = np.empty((len(items), COUNT), np.float32)
        measure(
            signals,
            keys[len(recent) : -1],
            self._categories(rows),
            records[:-1],
            records[-1],
            Rows(*(column[len(events) :] for column in columns)),
            Rows(*(column[: len(events)] for column in columns)),
            Moment(
                now,
                self.attribution,
                self._base_rate,
                knows_shown,
                uses_shown and impressions_flow > 0,
                events_flow > 0,
            ),
        )
        knows_user = knows_shown if uses_shown else query.activity is not None
        return Reading(signals, *_fading(impressions_flow, events_flow, knows_user, uses_shown))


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


def _clock() -> float:
    return time.time() * 1000
