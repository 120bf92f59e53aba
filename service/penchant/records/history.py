"""The one rule that turns a user's events into a history, in training, evaluation and serving.

- Events are ordered by timestamp, then item id, then behaviour. Arrival order never matters.
- The same user, item, behaviour and timestamp is one event sent twice. `Buy` and `buy` are one behaviour.
- A model keeps the behaviours that it was trained on, then the newest `length` events.
  An event without a behaviour always counts.
- From version 2, a model may have a `window`: that many events are read with their behaviours and times,
  and those of one time are then put in the order of `steps.tie_ranks`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

from penchant.records.names import behavior_name

RULE_VERSION = 2
MAX_ID_BYTES = 128
MOST_ATTRIBUTES = 256  # of an item, or in a context
DELETED = "_deleted"  # an attribute that no caller can name, so that stores and dumps keep it as any other

Attributes = Mapping[str, str | float | bool | list[str] | list[float] | None]


class Event(NamedTuple):
    """Something a user did. The same user, timestamp, item and behaviour is one event sent twice."""

    user_id: str
    timestamp: int  # milliseconds since the epoch
    item_id: str
    behavior: str = ""
    request_id: str | None = None  # of the page that it came from
    value: float | None = None  # such as an order line's revenue


class Impression(NamedTuple):
    """What one user was shown on one page.

    A showing is an item, its position and the context, under one `request_id`, or without one at one
    timestamp. Sent twice, it counts once.
    """

    user_id: str
    timestamp: int
    items: Sequence[str]
    positions: Sequence[int | None] | None = None  # None where they are 0, 1, 2 and so on
    scores: Sequence[float] | None = None
    context: Mapping[str, str] | None = None
    request_id: str | None = None
    model: str | None = None
    version: int | None = None
    traffic_share: float | None = None  # the arm's, in the A/B split of that moment
    request_hash: str | None = None  # of the ranking that recorded it, by which a retry is known
    test: str | None = None
    arm: str | None = None
    predicts: str | None = None  # what `scores` are the chances of: `CLICK` or a behaviour. None if they rank
    goals: Mapping[str, Sequence[float]] | None = None  # for each, the chance that each item leads to it
    features: Mapping[str, Sequence[str | None]] | None = None  # for each, every item's value as text
    explored: Mapping[str, float] | None = None  # the items that were drawn, each with its chance


class Activity(NamedTuple):
    """What is known of a user beyond the items of their history. Oldest first; times are milliseconds."""

    behaviors: Sequence[str]  # one for each item of the history
    times: Any  # likewise, as a list or an array, with NaN where unknown
    shown: Sequence[str] | None = None  # the items that they were shown; None if those were not read
    shown_times: Any = ()


class Item(NamedTuple):
    """A change to the catalogue. Attributes that it does not name keep their values."""

    item_id: str
    attributes: Attributes
    available: bool | None = None  # None keeps it as it was; a new item is available

    @classmethod
    def deletion(cls, item_id: str) -> "Item":
        return cls(item_id, {DELETED: True}, available=False)

    @property
    def is_deletion(self) -> bool:
        return self.attributes.get(DELETED) is True


@dataclass(frozen=True)
class HistoryRule:
    length: int
    behaviors: tuple[str, ...] | None = None  # None keeps every behaviour
    version: int = RULE_VERSION
    window: int = 0  # events to read as an `Activity`; with 0, the items of `length` events are enough
    impressions: int = 0  # shown items to read with them

    def __post_init__(self) -> None:
        if self.behaviors:
            object.__setattr__(self, "behaviors", tuple(dict.fromkeys(map(behavior_name, self.behaviors))))

    @property
    def events(self) -> int:
        """How many it reads."""
        return max(self.window, self.length)

    def keeps(self, behavior: str) -> bool:
        return self.behaviors is None or not behavior or behavior in self.behaviors

    def select(
        self, items: Sequence[str], activity: Activity | None
    ) -> tuple[Sequence[str], Activity | None]:
        """Of a user's events, oldest first, those that a model with this rule reads."""
        if activity is None:
            return items, None
        columns: list[Sequence] = [items, activity.behaviors, activity.times]
        if self.behaviors is not None:
            names = tuple(dict.fromkeys(("", *self.behaviors)))
            if among := getattr(activity.behaviors, "among", None):  # a store's columns are like arrays
                kept = among(names)
                columns = [column[kept] for column in columns]
            else:
                kept = list(map(names.__contains__, activity.behaviors))
                columns = [list(compress(column, kept)) for column in columns]
        if not self.window:
            return columns[0], None
        items, behaviors, times = (column[-self.events :] for column in columns)
        return items, Activity(behaviors, times, activity.shown, activity.shown_times)
