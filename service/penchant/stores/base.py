"""The interface of a store."""

import itertools
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from penchant.errors import UserError
from penchant.history import MOST_ATTRIBUTES, Event, HistoryRule, Item

# A local time mistaken for UTC is at most 14 hours ahead.
FUTURE_ALLOWANCE_MS = 24 * 3600 * 1000
# How far ahead of the clock `append` looks for a user's last event. A list takes a millisecond for each.
APPEND_HORIZON_MS = 600_000
ITEMS_PER_PAGE = 1000
BYTES_PER_PAGE = 2**20  # a page ends with the item that reaches this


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
    return [Event(user_id, next(clocks[user_id]), item_id, kind) for user_id, _, item_id, kind in events]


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

    def __post_init__(self) -> None:
        # With no separator or wildcard in a name, the keys of two namespaces can never meet.
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", self.namespace):
            raise UserError("a namespace must be 1 to 64 letters, digits, dots, hyphens or underscores")
        for name in ("timeout", "look_back", "keep_events", "expire_idle_seconds"):
            value = getattr(self, name)
            if value is not None and not 0 < value < 1e12:
                raise UserError(f"{name} must be above 0 and below 1e12, not {value}")


class Cursor(NamedTuple):
    """The last catalogue change that a reader has seen.

    Revisions are microseconds on the store's clock, and always rise. If this item is gone, or is at an
    earlier revision, the store was emptied or restored, and the reader starts again from the beginning.
    """

    revision: int = 0
    item_id: str = ""


class Store(ABC):
    """Any call may raise `StoreUnavailable`. Every write but `append` is safe to repeat."""

    description: str  # never shows a password
    options: StoreOptions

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
    async def add(self, events: Sequence[Event]) -> None:
        """Once this returns, every later read sees the events."""

    @abstractmethod
    async def append(self, events: Sequence[Event]) -> None:
        """Add events that came without timestamps, in this order. Unlike `add`, a repeat stores them again.

        Each gets a millisecond of its own: from now, or after that user's last appended event, whichever
        process wrote it. Their own `timestamp` is ignored.
        """

    @abstractmethod
    async def delete_user(self, user_id: str) -> None: ...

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
    async def ping(self) -> None: ...

    @abstractmethod
    async def expire(self) -> None:
        """Apply the idle limit, or its absence. Call it at the start, and then every minute or so."""

    @abstractmethod
    def all_events(self) -> AsyncIterator[list[Event]]:
        """In batches, every event that is stored from start to end of the reading. Some may repeat."""

    async def eviction_risk(self) -> str | None:
        """The setting, if any, that lets the store drop our data to make room."""
        return None

    async def was_emptied(self) -> bool:
        """True if the store has lost its data since the first call, and no log has been loaded since."""
        return False

    async def mark_loaded(self) -> None:  # noqa: B027
        """Tell servers that a whole log has been loaded."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
