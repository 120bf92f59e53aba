"""The interface of a store."""

import itertools
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from penchant.errors import StoreUnavailable, UserError
from penchant.records.history import MOST_ATTRIBUTES, Activity, Event, HistoryRule, Impression, Item
from penchant.signals import ATTRIBUTION_MINUTES, DAY, MINUTE, REPEAT_SPAN
from penchant.stores.writes import Written

if TYPE_CHECKING:
    import numpy as np

# A local time mistaken for UTC is at most 14 hours ahead.
FUTURE_ALLOWANCE_MS = 24 * 3600 * 1000
# How far ahead of the clock `append` looks for a user's last event. A list takes a millisecond for each.
APPEND_HORIZON_MS = 600_000
MOST_ATTRIBUTION_MINUTES = 30 * 24 * 60
ITEMS_PER_PAGE = 1000
RECORDS_PER_PAGE = 5000
DELETIONS_PER_PAGE = 10_000
MOST_ROWS_RECOUNTED = 100_000  # of one user's events, and of their impressions
BYTES_PER_PAGE = 2**20  # a page ends with the item that reaches this


class MalformedHistory(StoreUnavailable):
    """Another program has written something that is no event."""


def check_timestamp(ms: int) -> None:
    """Refuse a time so far ahead that its event would stay at the head of a history."""
    if ms > time.time() * 1000 + FUTURE_ALLOWANCE_MS:
        raise UserError(
            f"the timestamp {ms} (milliseconds since 1970) is more than a day in the future: "
            "check its unit and the clock that made it"
        )


def stamped(events: Sequence[Event], first_timestamps: Mapping[str, int]) -> list[Event]:
    """Each user's events, a millisecond apart from that user's first timestamp on."""
    clocks = {user_id: itertools.count(first) for user_id, first in first_timestamps.items()}
    return [Event(user_id, next(clocks[user_id]), item_id, kind) for user_id, _, item_id, kind, *_ in events]


def too_many_attributes(item_id: str) -> UserError:
    return UserError(
        f"with those that are stored, the item {item_id!r} would have more than {MOST_ATTRIBUTES} "
        "attributes. Cleared ones count too. Use names that it already has"
    )


@dataclass(frozen=True)
class StoreOptions:
    namespace: str = "default"
    timeout: float = 0.5  # seconds for one exchange with Redis, retries included
    look_back: int = 10_000
    keep_events: int | None = None
    expire_idle_seconds: float | None = None
    keep_impressions_days: float | None = None
    attribution_minutes: float = ATTRIBUTION_MINUTES

    def __post_init__(self) -> None:
        # With no separator or wildcard in a name, the keys of two namespaces can never meet.
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", self.namespace):
            raise UserError("a namespace must be 1 to 64 letters, digits, dots, hyphens or underscores")
        for name in ("timeout", "look_back", "keep_events", "expire_idle_seconds", "keep_impressions_days"):
            value = getattr(self, name)
            if value is not None and not 0 < value < 1e12:
                raise UserError(f"{name} must be above 0 and below 1e12, not {value}")
        if not 0 <= self.attribution_minutes <= MOST_ATTRIBUTION_MINUTES:
            raise UserError(f"--attribution-minutes must be from 0 to {MOST_ATTRIBUTION_MINUTES:,}")

    @property
    def attribution(self) -> int:
        """In milliseconds, as are the next two."""
        return round(self.attribution_minutes * MINUTE)

    @property
    def reach(self) -> int:
        """How far apart two rows of a user and an item can be, and still affect each other's credit."""
        return REPEAT_SPAN + self.attribution

    def oldest_impression(self) -> int | None:
        """The earliest timestamp that is kept now."""
        days = self.keep_impressions_days
        return None if days is None else int(max(time.time() * 1000 - days * DAY, -(2**62)))

    def unexpired(self, impressions: Iterable[Impression]) -> list[Impression]:
        oldest = self.oldest_impression()
        return [page for page in impressions if page.items and (oldest is None or page.timestamp >= oldest)]


class Cursor(NamedTuple):
    """The last catalogue change that a reader has seen.

    Revisions are microseconds on the store's clock, and always rise. If this item is gone, or is at an
    earlier revision, the store was emptied or restored, and the reader starts again from the beginning.
    """

    revision: int = 0
    item_id: str = ""


class CounterPage(NamedTuple):
    ids: list[str]
    records: "np.ndarray"  # [N, FIELDS]
    revision: int  # of the last of them


class StoredCounters(ABC):
    """Each item's record of `signals.counters`, with a rising revision, so that workers can follow."""

    @abstractmethod
    async def add(self, ids: Sequence[str], records: "np.ndarray", writer: str, number: int) -> None:
        """Merge changes into these ids' records. `number` rises with the clock, and makes a repeat safe."""

    @abstractmethod
    async def changed(self, revision: int) -> CounterPage:
        """Records written after `revision`. None are left if the page is not full."""

    @abstractmethod
    async def forget_idle(self) -> None:
        """Drop records that have passed the idle limit, by the newest row's time."""

    @abstractmethod
    async def clear(self) -> None: ...


class Store(ABC):
    """Any call may raise `StoreUnavailable`. Every write but `append` is safe to repeat."""

    description: str  # never shows a password
    options: StoreOptions
    counters: StoredCounters

    def shard(self, user_id: str) -> Hashable:
        """The same for users whom one server holds, and who therefore fail together."""
        return None

    @abstractmethod
    async def history(self, user_id: str, rule: HistoryRule) -> list[str]:
        """Item ids, oldest first, chosen by `rule` from the newest `look_back` events."""

    @abstractmethod
    async def events(self, user_id: str, limit: int | None = None) -> list[Event]:
        """The newest `limit` events (by default `look_back`), oldest first."""

    @abstractmethod
    async def activity(self, user_id: str, events: int, shown: int) -> tuple[list[str], Activity]:
        """In one round trip: the items of the newest `events` events, and the newest `shown` items shown."""

    @abstractmethod
    async def impressions_at(self, moments: Sequence[tuple[str, int]]) -> list[list[Impression]]:
        """For each user and timestamp."""

    @abstractmethod
    async def add(self, events: Sequence[Event], impressions: Sequence[Impression] = ()) -> list[Written]:
        """Once this returns, every later read sees them. The counters are the caller's to change."""

    @abstractmethod
    async def append(self, events: Sequence[Event]) -> list[Written]:
        """Add events that came without timestamps, in this order. Unlike `add`, a repeat stores them again.

        Each gets a millisecond of its own: from now, or after that user's last appended event, whichever
        process wrote it. Their own `timestamp` is ignored.
        """

    async def find_streamed(self, moments: Sequence[tuple[str, int]]) -> list[Written]:
        """The uncounted events that other programs have written since these users' impressions."""
        return []

    @abstractmethod
    async def merge_users(self, source: str, target: str) -> None:
        """Move all that `source` did and was shown. If this is interrupted, a repeat finishes it."""

    @abstractmethod
    async def delete_user(self, user_id: str, before: int | None = None) -> None:
        """All of their rows, or those with an earlier timestamp than `before`."""

    @abstractmethod
    async def add_deletions(self, deletions: Sequence[str]) -> None:
        """To the end of a list, which `Deletions` reads."""

    @abstractmethod
    async def deletions(self, start: int) -> list[str]:
        """A page of that list, from the place `start` on."""

    @abstractmethod
    async def mark(self, name: str) -> str | None:
        """A small value that all processes share."""

    @abstractmethod
    async def set_mark(
        self, name: str, value: str, seconds: float | None = None, *, replace: bool = True
    ) -> str | None:
        """Returns the value before. With `seconds`, the mark then lapses."""

    @abstractmethod
    async def put_items(self, items: Sequence[Item]) -> None:
        """Merge changes into what is stored. A cleared attribute is kept, as None.

        An `Item.deletion` replaces all that is stored. The next change starts afresh, with `DELETED` false.
        If a merge would take an item past `MOST_ATTRIBUTES`, nothing is stored.
        """

    @abstractmethod
    async def item(self, item_id: str) -> Item | None:
        """All that is stored of one item."""

    @abstractmethod
    async def changed_items(self, cursor: Cursor | None) -> tuple[list[Item], Cursor]:
        """A page of whole items changed since `cursor`, empty when up to date, and the next cursor.

        `available` is None if no change has set it, so that a bundle's own value holds.
        """

    @abstractmethod
    async def sample_users(self, limit: int) -> list[str]: ...

    @abstractmethod
    def all_users(self) -> AsyncIterator[list[str]]:
        """In batches, those who have events. Some may repeat."""

    @abstractmethod
    async def ping(self) -> None: ...

    @abstractmethod
    async def expire(self) -> None:
        """Apply the limits on age, or their absence. Call it at the start, and then every minute or so."""

    @abstractmethod
    def all_events(self) -> AsyncIterator[list[Event]]:
        """In batches, every event that is stored from start to end of the reading. Some may repeat."""

    @abstractmethod
    def all_impressions(self, since: int) -> AsyncIterator[list[tuple[str, str]]]:
        """Likewise: the user and the `page_text` of each impression from this timestamp on."""

    @abstractmethod
    def all_rows(self) -> AsyncIterator[list[Written]]:
        """In batches, each user's rows as if all had just been added, for a recount."""

    async def eviction_risk(self) -> str | None:
        """The setting, if any, that lets the store drop our data to make room."""
        return None

    async def was_emptied(self, earlier: bool = False) -> bool:
        """True if it lost its data since the first call, or `earlier`, and no log has been loaded since."""
        return False

    async def mark_loaded(self) -> None:  # noqa: B027
        """Tell servers that a whole log has been loaded."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
