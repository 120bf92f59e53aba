"""What a write reports, so that the items' counters can follow it. Both stores share this.

A row's credit depends only on that user's rows for that item within `reach`. So a write reads those as it
adds its own, and the counters change by the credits after it, less the credits before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

import orjson

from penchant.history import Activity, Event, Impression

ROWS_PER_WRITE = 1000  # Redis serves nobody else while it runs a command
MOST_EARLIER_ROWS = 2048  # of each kind. Only a bot has more within the reach of one write

Row = tuple[str, int, bool]  # an item, a time, and whether it is an event, not an impression


class Written(NamedTuple):
    """One user's part of a write."""

    user_id: str
    earlier: Sequence[Row]  # those that were stored before, for the same items
    added: Sequence[Row]
    impressions: Sequence[Impression] = ()  # those that added a row
    streamed: bool = False  # `added` holds events that another program put in the store


class UserWrite(NamedTuple):
    user_id: str
    first: int  # timestamps
    last: int
    events: Sequence[Event]
    impressions: Sequence[Impression]

    def items(self) -> set[str]:
        return {event[2] for event in self.events}.union(*(page.items for page in self.impressions))

    def rows(self) -> list[Row]:
        shown = [(item, page.timestamp, False) for page in self.impressions for item in page.items]
        return shown + [(item, time, True) for _, time, item, _ in self.events]

    def outcome(self, earlier: Sequence[Row], oldest_event: int | None) -> Written:
        """oldest_event: if retention has just trimmed the user. Older ones would count at every retry."""
        added = set(self.rows()).difference(earlier)
        if oldest_event is not None:
            added = {row for row in added if not row[2] or row[1] >= oldest_event}
        pages = {
            (page.timestamp, *page.items): page
            for page in self.impressions
            if any((item, page.timestamp, False) in added for item in page.items)
        }
        return Written(self.user_id, earlier, list(added), list(pages.values()))


def by_user(events: Iterable[Event], impressions: Iterable[Impression]) -> Iterator[UserWrite]:
    """In order of user and time, and in parts of a bounded size."""
    users: dict[str, list[Event | Impression]] = defaultdict(list)
    for row in (*impressions, *events):
        users[row[0]].append(row)
    for user_id in sorted(users):
        rows = sorted(users[user_id], key=itemgetter(1))
        own_events: list = []
        pages: list[Impression] = []
        size, first = 0, 0
        for left, row in zip(reversed(range(len(rows))), rows, strict=True):
            first = first if size else row[1]
            if isinstance(row, Impression):
                pages.append(row)
                size += len(row.items)
            else:
                own_events.append(row)
                size += 1
            if size >= ROWS_PER_WRITE or not left:
                yield UserWrite(user_id, first, row[1], own_events, pages)
                own_events, pages, size = [], [], 0


def all_added(user_id: str, items: Sequence[str], activity: Activity) -> Written:
    events = zip(items, activity.times, repeat(True))
    shown = zip(activity.shown or (), activity.shown_times, repeat(False))
    return Written(user_id, (), [*events, *shown])  # type: ignore[list-item]


def page_text(page: Impression) -> str:
    """As both stores keep it: JSON without the user, so that a merge can move it as it is."""
    fields = {
        name: value for name, value in zip(page._fields[1:], page[1:], strict=True) if value is not None
    }
    return orjson.dumps(fields, option=orjson.OPT_SORT_KEYS).decode()


def page_of(user_id: str, text: str) -> Impression:
    return Impression(user_id, **orjson.loads(text))
