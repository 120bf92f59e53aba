"""The signals of one request, from its user's rows and the items' counters."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from penchant.bundles.bundle import Blend, SignalSettings
from penchant.catalogue.vocabulary import Vocabulary
from penchant.records.history import Activity
from penchant.scoring.query import Query
from penchant.signals import ATTRIBUTION_MINUTES, EVENT_WINDOW, IMPRESSION_WINDOW, MINUTE
from penchant.signals.counters import OVERALL, ItemCounters
from penchant.signals.measure import COUNT, Moment, flows, measure
from penchant.signals.window import Rows
from penchant.system.hashing import keys_of


class SignalReader:
    def __init__(
        self,
        settings: SignalSettings,
        target: str | None,
        items: Vocabulary,
        categories: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """categories: item rows [N] -> [N, CATEGORIES_OF_ITEM]"""
        #: A server replaces these with counters that follow the store. Empty ones count as missing.
        self.counters = ItemCounters()
        self.attribution = ATTRIBUTION_MINUTES * MINUTE
        self._settings, self._floors = settings, np.array(settings.floors)
        self._target, self._items, self._categories = target, items, categories

    def __call__(self, query: Query, items: Sequence[str], rows: np.ndarray) -> tuple[np.ndarray, Blend]:
        """rows: [C] of `items` -> [C, COUNT], and the blend for as much as could be read."""
        events = query.history[-EVENT_WINDOW:]
        activity = query.activity or Activity([""] * len(events), [np.nan] * len(events))
        uses_shown = self._settings.base_rate > 0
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

        now = time.time() * 1000 if query.timestamp is None else float(query.timestamp)
        impressions_flow, events_flow = flows(records[-1], now, self._floors)
        impressions_flow &= uses_shown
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
                now, self.attribution, self._settings.base_rate, knows_shown, impressions_flow, events_flow
            ),
        )
        settings, knows_user = self._settings, knows_shown if uses_shown else query.activity is not None
        if not events_flow:
            return signals, settings.stale if knows_user else settings.no_store or settings.stale
        if not knows_user:
            return signals, settings.plain_ids
        return signals, settings.clicks_only if uses_shown and not impressions_flow else settings.complete
