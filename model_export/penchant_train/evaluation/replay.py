"""Play a log to a model in order of time, as a site would. Histories and counters move; weights do not."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from penchant.bundles.features import Feature
from penchant.records.feedback import FeedbackRule
from penchant.records.history import Activity, Attributes
from penchant.scoring.model import Model
from penchant.scoring.query import Query
from penchant.signals.audience import Walk
from penchant.signals.counters import ItemCounters, sums_of
from penchant.signals.credits import Credits
from penchant_train.data.dataset import Dataset
from penchant_train.data.signals import log_credits


class Visit(NamedTuple):
    """A request, which may know only what is strictly earlier."""

    user_id: str
    timestamp: int
    context: Attributes
    features: Mapping[str, Sequence[str]] = {}  # of the candidates

    @classmethod
    def of(cls, log: Dataset, rows: int | np.ndarray) -> "Visit":
        """rows: a page's, whose items will be the candidates; or one place, for a request about any items"""
        row, of_page = np.ravel(rows)[0], log.candidate_features if np.ndim(rows) else {}
        context = {name: column.values[column.codes[row]] for name, column in log.contexts.items()}
        features = {
            name: [column.values[code] for code in column.codes[np.ravel(rows)]]
            for name, column in of_page.items()
        }
        return cls(log.users.vocabulary.id_at(log.user[row]), int(log.timestamp[row]), context, features)


class ScoresItems(Protocol):
    def score(self, visit: Visit, candidates: Sequence[str]) -> np.ndarray:
        """[C], higher is better. Quickest if visits come in order of time."""


def replay(model: Model, log: Dataset, rows: np.ndarray) -> np.ndarray:
    """rows: [M] ascending places in the log -> [M] the scores that a server would have given them."""
    return score_pages(ServedModel(model, log), log, rows)


def score_pages(recommender: ScoresItems, log: Dataset, rows: np.ndarray) -> np.ndarray:
    scores, ids = np.empty(len(rows)), item_ids(log)[log.item[rows]].tolist()
    for page in requests(log, rows):
        scores[page] = recommender.score(Visit.of(log, rows[page]), ids[page])
    return scores


def requests(log: Dataset, rows: np.ndarray) -> list[slice]:
    """The runs of `rows` that share a user, a time and a context, in order of time."""
    columns = [log.user, log.timestamp, *(column.codes for column in log.contexts.values())]
    starts = np.flatnonzero(np.any([np.diff(column[rows], prepend=-1) for column in columns], axis=0))
    spans = np.c_[starts, np.r_[starts[1:], len(rows)][: len(starts)]]
    return [slice(*span) for span in spans[np.argsort(log.timestamp[rows[starts]], kind="stable")].tolist()]


def item_ids(log: Dataset) -> np.ndarray:
    """[item rows] of strings"""
    vocabulary = log.items.vocabulary
    return np.array([""] * (vocabulary.size - len(vocabulary.ids)) + vocabulary.ids, object)


class UserRows:
    """Some of a log's rows, to be looked up by user and time."""

    def __init__(self, log: Dataset, chosen: np.ndarray) -> None:
        """chosen: [N] bool"""
        self._users, self.rows = log.users.vocabulary, np.flatnonzero(chosen)
        self._starts = log.user[self.rows].searchsorted(np.arange(self._users.size + 1))
        self._times = log.timestamp[self.rows]

    def before(self, visit: Visit, most: int | None = None) -> np.ndarray:
        """The places of the user's newest rows, oldest first."""
        user = self._users.row(visit.user_id)
        start = self._starts[user]
        stop = bisect_left(self._times, visit.timestamp, start, self._starts[user + 1])
        return self.rows[start if most is None else max(start, stop - most) : stop]


class Timeline:
    """What a store would hold of a log, at any moment."""

    def __init__(self, log: Dataset, events: np.ndarray, rule: FeedbackRule | None = None) -> None:
        """events: [N] bool, the rows that enter histories."""
        self.events = UserRows(log, events)
        self.shown = UserRows(log, log.shown)
        self._log, self._ids = log, item_ids(log)
        self._rule = rule or FeedbackRule()
        self._counters, self._counted = ItemCounters(), 0
        self._walk: Walk | None = None

    def items(self, rows: np.ndarray) -> list[str]:
        return self._ids[self._log.item[rows]].tolist()

    def counters(self, timestamp: int) -> ItemCounters:
        """Of strictly earlier rows. Going back in time starts the count again."""
        until = bisect_left(self._credits.times, timestamp)
        if until < self._counted or not self._walk:
            self._counters, self._counted = ItemCounters(), 0
            self._walk = Walk(self._counters.audiences, self._credits)
        if until > self._counted:
            self._counters.add(*sums_of(self._credits.at(slice(self._counted, until))))
            self._walk.until(timestamp)
            self._counted = until
        return self._counters

    @cached_property
    def _credits(self) -> Credits:
        credits, _ = log_credits(self._log, self.events.rows, self._rule)
        return credits.at(credits.times.argsort(kind="stable"))


class ServedModel:
    """The queries of `/v1/score` and `/v1/rank`. It takes over the model's counters, so use no live model."""

    gives_probabilities = True

    def __init__(self, model: Model, log: Dataset, goal: str | None = None) -> None:
        """goal: score by its chance"""
        self._goal = goal
        self._model, self._log, self._behaviors = model, log, np.array(log.behavior.values, object)
        kept = np.array([model.rule.keeps(behavior) for behavior in log.behavior.values])
        self._timeline = Timeline(log, log.in_history & kept[log.behavior.codes], model.manifest.feedback)

    def score(self, visit: Visit, candidates: Sequence[str]) -> np.ndarray:
        answer = self._model.answer(self.query(visit, candidates))
        return answer.goals[self._goal] if self._goal else answer.scores

    def places(self, visit: Visit, items: Sequence[str]) -> np.ndarray:
        vocabulary = self._model.catalogue.vocabulary
        ranking = self._model.answer(self.query(visit, None)).items
        places = np.full(vocabulary.size, np.inf)
        places[vocabulary.rows(ranking)] = np.arange(1, len(ranking) + 1)
        return places[vocabulary.rows(items)]

    def query(self, visit: Visit, candidates: Sequence[str] | None) -> Query:
        model, rule, log, timeline = self._model, self._model.rule, self._log, self._timeline
        if model.signals:
            model.signals.reader.counters = timeline.counters(visit.timestamp)
        events = timeline.events.before(visit, rule.window or rule.length)
        card = model.manifest
        context = {one.name: _sent(one, visit.context.get(one.name)) for one in card.context_features}
        query = Query(visit.user_id, candidates, timeline.items(events), context, timestamp=visit.timestamp)
        query.features = {
            one.name: [_sent(one, value) for value in visit.features[one.name]]
            for one in card.candidate_features
            if one.name in visit.features
        }
        if rule.window:
            shown = timeline.shown.before(visit, rule.impressions)
            query.activity = Activity(
                self._behaviors[log.behavior.codes[events]].tolist(),
                log.timestamp[events].tolist(),
                timeline.items(shown) if rule.impressions else None,
                log.timestamp[shown].tolist(),
            )
        return query


def _sent(feature: Feature, value: Any) -> Any:
    """A log may hold a word among numbers, which a server would refuse."""
    return value if feature.accepts(value) else None
