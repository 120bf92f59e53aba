"""The columns of a dump with impressions. A row is an item that was shown, or an event.

An item's first click shares its row, with the label 1. Every other event has a row with a blank label.
"""

from collections.abc import Sequence

from penchant.files.database import Database, has_row
from penchant.files.reading.layout import OUR_NAMES, letters

KIND = "penchant_dump"  # this column marks a dump, and says what each row is:
IMPRESSION = "impression"
YOUNG = "young"  # an impression that may yet get its click
FOLLOW_UP = "follow_up"  # a further event that belongs to an impression, such as a purchase after the click
EVENT = "event"  # one that followed no impression

DELAY = "delay_ms"  # from the impression to the row's event
DELETIONS = "penchant_deletions"  # a few rows carry these, so that every row stays a user and an item
PAGE_COLUMNS = ("request_id", "model", "version", "traffic_share")
OWN_COLUMNS = ("position", "score", *PAGE_COLUMNS, DELAY, KIND, DELETIONS)
ESCAPE = "context_"  # goes before a context name that the dump or its readers use already
_TAKEN = frozenset(map(letters, (*OUR_NAMES, *OWN_COLUMNS, "rowid")))


def context_column(name: str) -> str:
    return ESCAPE + name if _is_taken(name) else name


def context_name(column: str) -> str:
    return column.removeprefix(ESCAPE) if _is_taken(column) else column


def _is_taken(name: str) -> bool:
    return letters(name) in _TAKEN or (name.startswith(ESCAPE) and _is_taken(name.removeprefix(ESCAPE)))


def was_shown(db: Database, table: str, extras: Sequence[str]) -> str:
    """SQL that is true for an impression. Outside a dump, a log with no label of 0 holds plain events."""
    kind = KIND if KIND in extras else "NULL"
    others = has_row(db, table, f"label = 0 AND {kind} IS NULL")
    return f"(label IS NOT NULL AND ({others} OR {kind} IS NOT NULL))"


def event_time(extras: Sequence[str]) -> str:
    """SQL for the time of a row's event, which is NULL if it has none."""
    return f"CASE WHEN label IS NULL THEN timestamp WHEN label = 1 THEN timestamp + {delay(extras)} END"


def delay(extras: Sequence[str]) -> str:
    return f"coalesce(try_cast({DELAY} AS UINTEGER), 0)" if {KIND, DELAY} <= set(extras) else "0"
