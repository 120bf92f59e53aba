"""The columns of a dump with impressions. A row is an item that was shown, or an event.

An item's first click shares its row, with the label 1. Every other event has a row with a blank label.
"""

from penchant.files.reading.layout import OUR_NAMES, letters

KIND = "penchant_dump"  # this column marks a dump, and says what each row is:
IMPRESSION = "impression"
YOUNG = "young"  # an impression that may yet get its click
FOLLOW_UP = "follow_up"  # a further event that belongs to an impression, such as a purchase after the click
EVENT = "event"  # one that followed no impression

DELAY = "delay_ms"  # from the impression to the row's event
DELETIONS = "penchant_deletions"  # a few rows carry these, so that every row stays a user and an item
DELETION = r"[0-9a-f]{32}:[0-9a-f]{32}:[0-9]{1,15}"  # the key, the hash and the timestamp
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
