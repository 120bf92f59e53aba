"""A log as a few flat arrays, in the order of the history rule. Samples are views of these, never copies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from penchant.bundles.steps import gap_codes
from penchant.records.delays import Delays
from penchant.records.feedback import CLICK, FeedbackRule
from penchant_train.data.arrivals import recorded_shares
from penchant_train.data.entities import Column, Entities

POSITIONS = 64  # later places on a page share the last one
LEAST_SHARE = 0.01  # of a showing's outcomes that count as having come


@dataclass
class Dataset:
    """The log's N rows, by user and time. Each is an impression or an event."""

    items: Entities  # in order of first appearance
    users: Entities
    contexts: dict[str, Column]
    candidate_features: dict[str, Column]
    kinds: dict[str, dict[str, str | None]]  # of the declared features, by what they describe
    behaviors: tuple[str, ...] | None
    feedback: FeedbackRule | None  # None where any event is a click
    target: str | None
    goals: tuple[str, ...]
    delays: dict[str, Delays]  # by outcome
    ends: int  # when the log was cut
    deletions: Sequence[str]  # of users, as a dump lists them
    behavior: Column
    user: np.ndarray  # [N] rows
    item: np.ndarray  # [N] rows
    timestamp: np.ndarray  # [N]
    shown: np.ndarray  # [N] bool: an impression
    acted: np.ndarray  # [N] bool: an event
    clicked: np.ndarray  # [N] bool: what the model is to predict
    reached: np.ndarray  # [N, goals] bool: what an impression led to
    request: np.ndarray  # [N] a hash of the request id; 0 for none
    again: np.ndarray  # [N] bool: the same event as the row before it, which a history holds only once
    position: np.ndarray  # [N] the place on the page, from 1; 0 if unknown

    def __post_init__(self) -> None:
        self.in_history = self.acted & ~self.again
        self.history = self.item[self.in_history]
        #: [N] events before each row; an event's own place in `history`
        self.place = np.cumsum(self.in_history, dtype=np.int32) - self.acted
        #: [N] row i may see `history[start[i]:end[i]]`: its user's events, strictly earlier than itself
        self.start, self.end = self.earlier(self.place)
        #: [item rows] when each item first appears
        self.first_seen = np.full(self.items.vocabulary.size, np.iinfo(np.int64).max)
        np.minimum.at(self.first_seen, self.item, self.timestamp)

    def earlier(self, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """before: [N] a running count -> its values where each row's user begins, and where its time does."""
        new_user = np.diff(self.user, prepend=-1) != 0
        new_time = new_user | (np.diff(self.timestamp, prepend=0) != 0)
        return np.maximum.accumulate(before * new_user), np.maximum.accumulate(before * new_time)

    def pairs(self) -> np.ndarray:
        """[N] a number, from 0, for each row's user and item."""
        return np.unique(
            self.user.astype(np.int64) * self.items.vocabulary.size + self.item, return_inverse=True
        )[1]

    @cached_property
    def click_place(self) -> np.ndarray:
        """[N] as `place`, but a clicked impression has that of the next event on its item, or the last."""
        places, rows = self.place.copy(), np.flatnonzero(self.shown & self.clicked)
        if len(rows):
            starts = self.pairs() * (span := len(self.history) + 1)
            events = np.sort((starts + self.place)[self.in_history])
            following = events.searchsorted(starts[rows] + self.end[rows])
            is_past = following == events.searchsorted(starts[rows] + span)
            places[rows] = events[following - is_past] - starts[rows]
        return places

    def pages(self, rows: np.ndarray) -> np.ndarray:
        """rows: [M] ascending -> a number from 0 for each, which a user's rows of one time share."""
        users, times = self.user[rows], self.timestamp[rows]
        return np.cumsum((np.diff(users, prepend=users[:1]) != 0) | (np.diff(times, prepend=times[:1]) != 0))

    def share_of_repeats(self) -> float:
        """Of the clicks among the first million events, those on an item that the user has had before."""
        rows = np.flatnonzero(self.in_history)[:1_000_000]
        pairs, is_click = (
            self.user[rows].astype(np.int64) * self.items.vocabulary.size + self.item[rows],
            self.is_click[rows],
        )
        return 1 - is_click[np.unique(pairs, return_index=True)[1]].sum() / max(is_click.sum(), 1)

    def basket_size(self) -> float:
        """The mean number of a user's events that share a time."""
        return len(self.history) / np.count_nonzero(self.in_history & (self.place == self.end))

    @cached_property
    def has_impressions(self) -> bool:
        return bool(self.shown.any())

    @property
    def has_positions(self) -> bool:
        return bool(self.position.any())

    @cached_property
    def is_target(self) -> np.ndarray:
        """[N] the rows that a model can learn from, or be judged on."""
        return self.shown if self.has_impressions else self.clicked

    @property
    def counted_times(self) -> np.ndarray:
        """Of the rows by which a log's size is told: its impressions, or else its events."""
        return self.timestamp[self.shown] if self.has_impressions else self.timestamp

    @property
    def predicted(self) -> tuple[str, ...] | None:
        """The behaviours that make the label. None for any."""
        return (self.target,) if self.target else self.feedback.clicks if self.feedback else None

    @cached_property
    def is_click(self) -> np.ndarray:
        """[N] the events of those behaviours."""
        predicted = np.isin(self.behavior.values, self.predicted or self.behavior.values)
        return self.in_history & predicted[self.behavior.codes]

    def outcomes(self, rows: np.ndarray) -> np.ndarray:
        """[M, 1 + goals] bool: the label, and then each goal."""
        return np.c_[self.clicked[rows], self.reached[rows]]

    def for_goal(self, goal: str) -> "Dataset":
        """With that goal as its label."""
        reached = self.reached[:, self.goals.index(goal)]
        return replace(self, target=goal, clicked=reached, goals=(), reached=self.reached[:, :0])

    def arrived(self, rows: np.ndarray) -> np.ndarray:
        """[M, 1 + goals] of the outcomes that these rows will have in the end, the share that has come."""
        ages, names = np.maximum(self.ends - self.timestamp[rows], 0), (self.target or CLICK, *self.goals)
        shares = [self.delays.get(name, Delays()).arrived_share(ages) for name in names]
        return np.stack(shares, -1).clip(LEAST_SHARE)

    @cached_property
    def observed(self) -> np.ndarray:
        """[N, 1 + goals] as `arrived`, and less on days whose outcomes were partly lost."""
        shares = np.ones((len(self.shown), 1 + len(self.goals)), np.float32)
        if len(rows := np.flatnonzero(self.shown)):
            ages = np.maximum(self.ends - self.timestamp[rows], 0)
            for at, (outcomes, arrived) in enumerate(
                zip(self.outcomes(rows).T, self.arrived(rows).T, strict=True)
            ):
                shares[rows, at] = (arrived * recorded_shares(ages, outcomes, arrived)).clip(LEAST_SHARE)
        return shares

    def rates(self, rows: np.ndarray) -> np.ndarray:
        """[1 + goals] the share of these impressions that lead to each outcome in the end."""
        return (self.outcomes(rows).sum(0) / self.observed[rows].sum(0, dtype=float)).clip(1e-6, 1 - 1e-6)

    def feature_columns(self) -> dict[str, tuple[dict[str, Column], np.ndarray]]:
        """By what the features describe: their columns, and each of the log's rows' place in those."""
        own = np.arange(len(self.user), dtype=np.int32)
        return {
            "item": (self.items.attributes, self.item),
            "user": (self.users.attributes, self.user),
            "context": (self.contexts, own),
            "candidate": (self.candidate_features, own),
        }

    @cached_property
    def gap_codes(self) -> np.ndarray:
        """For each step of `history`."""
        gaps = np.diff(self.timestamp[self.in_history], prepend=0).astype(float)
        gaps[np.diff(self.user[self.in_history], prepend=-1) != 0] = np.inf
        return gap_codes(gaps).astype(np.int8)
