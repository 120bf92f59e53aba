"""What a write reports, so that the items' counters can follow it. Both stores share this.

A row's credit depends only on that user's rows for that item within `reach`. So a write reads those as it
adds its own, and the counters change by the credits after it, less the credits before it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from typing import NamedTuple

import orjson

from penchant.records.history import Activity, Event, Impression

ROWS_PER_WRITE = 1000  # Redis serves nobody else while it runs a command
MOST_EARLIER_ROWS = 2048  # of each kind. Only a bot has more within the reach of one write

Row = tuple[str, int, bool]  # an item, a time, and whether it is an event, not an impression


class Written(NamedTuple):
    """One user's part of a write."""

    user_id: str
    earlier: Sequence[Row]  # those that were stored before, for the same items
    added: Sequence[Row]  # may hold a row twice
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
        return shown + [(item, time, True) for _, time, item, *_ in self.events]

    def outcome(self, earlier: Sequence[Row], oldest_event: int | None) -> Written:
        """oldest_event: if retention has just trimmed the user. Older ones would count at every retry."""
        added, pages = self.rows(), self.impressions
        if earlier:
            stored = set(earlier)
            added = [row for row in added if row not in stored]
            pages = [page for page in pages if not stored.issuperset((i, page[1], False) for i in page.items)]
        if oldest_event is not None:
            added = [row for row in added if not row[2] or row[1] >= oldest_event]
        distinct = {(page.timestamp, *page.items): page for page in pages}
        return Written(self.user_id, earlier, added, list(distinct.values()))


def by_user(events: Iterable[Event], impressions: Sequence[Impression]) -> Iterator[UserWrite]:
    """In order of user and time, and in parts of a bounded size."""
    for user_id, own in groupby(sorted([*impressions, *events], key=itemgetter(0)), itemgetter(0)):
        rows: list = sorted(own, key=itemgetter(1))
        for part in _parts(rows) if impressions or len(rows) > ROWS_PER_WRITE else [rows]:
            pages = [row for row in part if type(row) is Impression] if impressions else []
            own_events = [row for row in part if type(row) is not Impression] if pages else part
            yield UserWrite(user_id, part[0][1], part[-1][1], own_events, pages)


def _parts(rows: list) -> Iterator[list]:
    start, size = 0, 0
    for stop, row in enumerate(rows, 1):
        size += len(row.items) if type(row) is Impression else 1
        if size >= ROWS_PER_WRITE or stop == len(rows):
            yield rows[start:stop]
            start, size = stop, 0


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
