"""A history that a caller passes: item ids, or entries with a behaviour and a timestamp."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from penchant.errors import UserError
from penchant.records.history import MAX_ID_BYTES, Activity
from penchant.records.ids import check_id
from penchant.records.names import behavior_name
from penchant.records.timestamps import moment

FIELDS = frozenset(("item_id", "behavior", "timestamp"))


def check_behavior(value: object) -> str:
    if value is None or value == "":
        return ""
    try:
        return behavior_name(check_id(value))
    except ValueError:
        raise UserError(f"a behavior is a string of up to {MAX_ID_BYTES} bytes, with no NUL") from None


def read_entries(
    entries: Iterable[Any], plain_ids: Callable[[Any], list[str]]
) -> tuple[list[str], Activity | None]:
    """Oldest first. If every entry has a timestamp, they follow the history rule, as stored events do."""
    if isinstance(entries, Iterator):
        entries = list(entries)
    kinds = set(map(type, entries)) - {str, int} if isinstance(entries, list | tuple) else set()
    if not any(issubclass(kind, Mapping) for kind in kinds):
        return plain_ids(entries), None
    events: list[tuple[float, str, str]] = []
    try:
        for entry in entries:
            events.append(_event(entry if isinstance(entry, Mapping) else {"item_id": entry}))
    except UserError as error:
        raise UserError(f"at position {len(events)}, {error}") from None
    if not any(math.isnan(event[0]) for event in events):
        events = sorted(set(events))
    times, items, behaviors = map(list, zip(*events, strict=True))
    return items, Activity(behaviors, times)


def _event(entry: Mapping[str, Any]) -> tuple[float, str, str]:
    if "item_id" not in entry or not FIELDS.issuperset(entry):
        raise UserError("an entry has an item_id, and may have a behavior and a timestamp")
    time = moment(entry.get("timestamp"))
    return (
        math.nan if time is None else time,
        check_id(entry["item_id"]),
        check_behavior(entry.get("behavior")),
    )
