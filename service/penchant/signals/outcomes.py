"""What one model makes of each behaviour: in a user's window, and among an item's counters."""

from collections.abc import Sequence

import numpy as np

from penchant.bundles.bundle import Card
from penchant.records.feedback import FeedbackRule
from penchant.signals.counters import CLICKED, EVENTS, FIELDS, SHOWN, SPANS, ItemCounters, Series
from penchant.signals.credits import Additions, Credits
from penchant.signals.units import MOST_GOALS
from penchant.signals.window import FIRST_GOAL, LIKED, TARGET
from penchant.system.hashing import keys_of
from penchant.system.keyed_ids import places_among_names


class Outcomes:
    """A model's records have the sums of `counters`, and then those of the showings that led to each goal."""

    def __init__(self, card: Card) -> None:
        self.rule = card.feedback or FeedbackRule()
        clicks, goals = ("", *self.rule.clicks), card.goals[:MOST_GOALS]  # a bare id stands for a click
        marks = dict.fromkeys(clicks, LIKED if card.target else LIKED | TARGET)
        if card.target:
            marks[card.target] = LIKED | TARGET
        for number, goal in enumerate(goals):
            marks[goal] = marks.get(goal, 0) | FIRST_GOAL << number
        self._names = tuple(marks)
        self._marks = np.array([*marks.values(), TARGET if card.predicted_behaviors is None else 0], np.uint8)

        self._series = None  # an older model reads the item's own record, where any event is a click
        if card.feedback and (predicted := card.predicted_behaviors):
            events = card.history.behaviors or (*self.rule.clicks, *predicted)
            wanted = [(name, CLICKED, CLICKED) for name in predicted if card.history.keeps(name)]
            wanted += [(name, EVENTS, EVENTS) for name in dict.fromkeys(events)]
            wanted += [(goal, CLICKED, FIELDS + SPANS * number) for number, goal in enumerate(goals)]
            names = list(dict.fromkeys(name for name, _, _ in wanted))
            moves = np.array([(names.index(name), source, target) for name, source, target in wanted])
            self._series = Series(keys_of(names), moves, FIELDS + SPANS * len(goals))

    def marks(self, behaviors: Sequence[str]) -> np.ndarray:
        """[N] as `window.Rows` holds them"""
        return self._marks.take(places_among_names(behaviors, self._names))  # any other gets the last

    def records(self, counters: ItemCounters, keys: np.ndarray) -> np.ndarray:
        return counters.take(keys, self._series)

    def additions(self, credits: Credits) -> Additions:
        """Those that add up to the same records."""
        own = credits.additions()
        if self._series is None:
            return own
        behaviors, moves, fields = self._series
        amounts = np.zeros((len(credits.keys), _kind(fields)), bool)
        amounts[own.rows, 0] = own.amounts[:, 0]
        for behavior, source, target in moves:
            series = credits.additions([behaviors[behavior]])
            amounts[series.rows, _kind(target)] = series.amounts[:, _kind(source)]
        counted = amounts.sum(1) > 0
        counted[own.rows] = True  # which gives the item its age
        rows = np.flatnonzero(counted)
        rows = rows[credits.times[rows].argsort(kind="stable")]
        return Additions(rows, credits.times[rows], amounts[rows])


def _kind(field: int) -> int:
    return (field - SHOWN) // SPANS
