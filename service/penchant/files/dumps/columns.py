"""The columns of a dump. A row is an item that was shown, or an event.

An item's first click shares its row, with the label 1. Every other event has a row with a blank label.
A dump of plain events needs only user_id, item_id, timestamp and behavior.
"""

from penchant.files.reading.layout import OUR_NAMES, letters

VERSION = 2  # the first had no `FORM`

KIND = "penchant_dump"  # this column marks a dump, and says what each row is:
IMPRESSION = "impression"
YOUNG = "young"  # an impression that may yet get its click
FOLLOW_UP = "follow_up"  # a further event that belongs to an impression, such as a purchase after the click
EVENT = "event"  # one that followed no impression

# JSON: the version, the feedback rule where it is not the default, and the columns that are features.
# It is in every row, so that any part of a dump is still a dump.
FORM = "penchant_form"
DELAY = "delay_ms"  # from the impression to the row's event
DELETIONS = "penchant_deletions"  # a few rows carry these, so that every row stays a user and an item
DELETION = r"[0-9a-f]{32}:[0-9a-f]{32}:[0-9]{1,15}"  # the key, the hash and the timestamp
MORE_CONTEXT, MORE_FEATURES = "penchant_context", "penchant_features"  # JSON, of names that have no column

PAGE_COLUMNS = {"model": "VARCHAR", "version": "BIGINT", "traffic_share": "DOUBLE"}
PAGE_COLUMNS |= dict.fromkeys(("test", "arm", "predicts"), "VARCHAR")
# In a dump of the first version, a column with one of these names is context.
NEWER_COLUMNS = ("test", "arm", "predicts", "goals", "explored", "value", "click_request_id")
OWN_COLUMNS = (
    *("position", "score", "request_id", *PAGE_COLUMNS, *NEWER_COLUMNS),
    *(DELAY, KIND, FORM, DELETIONS, MORE_CONTEXT, MORE_FEATURES),
)

CONTEXT, FEATURE = "context_", "feature_"  # these go before a name that the dump or its readers use already
_TAKEN = frozenset(map(letters, (*OUR_NAMES, *OWN_COLUMNS, "rowid")))


def context_column(name: str) -> str:
    return CONTEXT + name if is_taken(name) else name


def context_name(column: str) -> str:
    return column.removeprefix(CONTEXT) if is_taken(column) else column


def is_taken(name: str) -> bool:
    return letters(name) in _TAKEN or (name.startswith(CONTEXT) and is_taken(name.removeprefix(CONTEXT)))
