"""The interface of a store."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import orjson

from penchant.errors import UserError
from penchant.records.feedback import DAY, FeedbackRule
from penchant.records.history import MOST_ATTRIBUTES, Event, Impression, Item
from penchant.records.timestamps import now_ms
from penchant.stores.ledger import LIVE, Ledger

if TYPE_CHECKING:  # `penchant --help` imports this module, and must load no NumPy
    from penchant.stores.encoding import StoredRows

# A local time mistaken for UTC is at most 14 hours ahead.
FUTURE_ALLOWANCE_MS = 24 * 3600 * 1000
# How far ahead of the clock `append` looks for a user's last event. A list takes a millisecond for each.
APPEND_HORIZON_MS = 600_000
ITEMS_PER_PAGE = 1000
DELETIONS_PER_PAGE = 10_000
MOST_ROWS_COUNTED = 100_000  # of one user's events, and of their pages. Older ones leave the counters
BYTES_PER_PAGE = 2**20  # a page ends with the item that reaches this
FEEDBACK = "feedback"  # the note that holds the store's rule


def check_timestamp(ms: int) -> None:
    """Refuse a time so far ahead that its event would stay at the head of a history."""
    if ms > now_ms() + FUTURE_ALLOWANCE_MS:
        raise UserError(
            f"the timestamp {ms} (milliseconds since 1970) is more than a day in the future: "
            "check its unit and the clock that made it"
        )


def stamped(events: Sequence[Event], first_timestamps: Mapping[str, int]) -> list[Event]:
    """Each user's events, a millisecond apart from that user's first timestamp on."""
    clocks = {user_id: itertools.count(first) for user_id, first in first_timestamps.items()}
    return [Event(user_id, next(clocks[user_id]), *rest) for user_id, _, *rest in events]  # type: ignore[arg-type]


def rule_in(note: str | None) -> FeedbackRule:
    return FeedbackRule(**orjson.loads(note or "{}"))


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
    feedback: Mapping[str, Any] = field(default_factory=dict)  # the fields of `FeedbackRule` that flags gave

    def __post_init__(self) -> None:
        # With no separator or wildcard in a name, the keys of two namespaces can never meet.
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", self.namespace):
            raise UserError("a namespace must be 1 to 64 letters, digits, dots, hyphens or underscores")
        for name in ("timeout", "look_back", "keep_events", "expire_idle_seconds", "keep_impressions_days"):
            value = getattr(self, name)
            if value is not None and not 0 < value < 1e12:
                raise UserError(f"{name} must be above 0 and below 1e12, not {value}")
        FeedbackRule(**self.feedback)

    def oldest_impression(self) -> int | None:
        """The earliest timestamp that is kept now."""
        days = self.keep_impressions_days
        return None if days is None else int(max(now_ms() - days * DAY, -(2**62)))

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


class Merge(NamedTuple):
    """The session's rows from before this time belong to the account."""

    session: str
    account: str
    timestamp: int


class Store(ABC):
    """Any call may raise `StoreUnavailable`. Every write but `append` is safe to repeat.

    A call that changes a user's rows also marks that user in the ledger, to be counted again.
    """

    description: str  # never shows a password
    options: StoreOptions
    ledger: Ledger

    def shard(self, user_id: str) -> Hashable:
        """The same for users whom one server holds, and who therefore fail together."""
        return None

    @abstractmethod
    async def newest(self, user_id: str, events: int, pages: int) -> "StoredRows":
        """In one round trip."""

    @abstractmethod
    async def whole(self, users: Sequence[str]) -> list["StoredRows"]:
        """Each user's rows, up to MOST_ROWS_COUNTED."""

    @abstractmethod
    async def pages_at(self, user_id: str, timestamp: int) -> list[bytes]: ...

    @abstractmethod
    async def add(
        self, events: Sequence[Event], impressions: Sequence[Impression] = (), kind: str = LIVE
    ) -> int | None:
        """Once this returns, every later read sees them. It tells how many deletions there were by then."""

    @abstractmethod
    async def append(self, events: Sequence[Event]) -> None:
        """Add events that came without timestamps, in this order. Unlike `add`, a repeat stores them again.

        Each gets a millisecond of its own: from now, or after that user's last appended event, whichever
        process wrote it. Their own `timestamp` is ignored.
        """

    @abstractmethod
    async def remove(self, user_id: str, events: Sequence[bytes], pages: Sequence[bytes]) -> None:
        """These rows, as they were read."""

    @abstractmethod
    async def delete_user(self, user_id: str) -> None: ...

    @abstractmethod
    async def add_merges(self, merges: Sequence[Merge]) -> None: ...

    @abstractmethod
    async def merges_of(self, sessions: Sequence[str]) -> list[Merge]: ...

    @abstractmethod
    async def merges_into(self, account: str) -> list[Merge]: ...

    @abstractmethod
    async def drop_merges(self, merges: Sequence[Merge]) -> None: ...

    @abstractmethod
    async def add_deletions(self, deletions: Sequence[str]) -> None:
        """To the end of a list, which `Deletions` reads."""

    @abstractmethod
    async def deletions(self, start: int) -> list[str]:
        """A page of that list, from the place `start` on."""

    @abstractmethod
    async def notes(self, *names: str) -> list[str | None]:
        """Small values that all processes share."""

    @abstractmethod
    async def set_note(
        self, name: str, value: str, seconds: float | None = None, *, replace: bool = True
    ) -> str | None:
        """Returns the value before. With `seconds`, the note then lapses."""

    async def feedback(self, *, with_flags: bool = True) -> FeedbackRule:
        """The store's rule, with what this command's flags change for its own run."""
        rule = rule_in(*await self.notes(FEEDBACK))
        return replace(rule, **self.options.feedback) if with_flags else rule

    async def set_feedback(self, rule: FeedbackRule) -> None:
        """Servers follow it, and count everything again if it is new."""
        if rule != await self.feedback(with_flags=False):
            await self.set_note(FEEDBACK, orjson.dumps(asdict(rule)).decode())

    @abstractmethod
    async def put_items(self, items: Sequence[Item]) -> list[str]:
        """Merge changes into what is stored. A cleared attribute is kept, as None.

        An `Item.deletion` clears every attribute. A change that makes the item available then starts afresh,
        with `DELETED` false. Any other is dropped, and the ids of those are returned.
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
    def all_users(self, *, with_pages_alone: bool = False) -> AsyncIterator[list[str]]:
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

    async def sweep(self) -> None:  # noqa: B027
        """Mark some more of the users whose rows changed by no call of ours. Call it every second or so."""

    async def memory_used(self) -> float | None:
        """The share of its limit, on the fullest server that has one."""
        return None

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
