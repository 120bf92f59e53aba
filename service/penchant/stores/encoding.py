"""Events and pages as the bytes that stores keep.

An event is text, which other programs write too: ITEM NUL BEHAVIOR NUL MILLISECONDS, and if it has either
of them, SPACE VALUE SPACE REQUEST_ID. NUL sorts before any byte of an id, so ties fall in history order.

A page has no user, so that a merge can move it as it is. It is HEADER; the request id, the context and
each item, all ended by NUL; any positions as int32; any scores, as float32 if that is exact; and the rest
as a JSON array. Format 1 of a page was a JSON object.
"""

import struct
import zlib
from typing import NamedTuple

import numpy as np
import orjson

from penchant.errors import StoreUnavailable
from penchant.records.history import Event, Impression
from penchant.records.names import behavior_name

BETWEEN_EVENTS = b"\xff"  # no UTF-8 text holds this byte
PAGE_FORMAT = 2
HEADER = struct.Struct("<BBIIq")  # the format, the flags, the page's bytes, its items, its timestamp
HAS_POSITIONS, SHORT_SCORES, LONG_SCORES = 1, 2, 4
NO_POSITION = -1
_REST = Impression._fields.index("model")


class MalformedHistory(StoreUnavailable):
    def __init__(self) -> None:
        super().__init__(
            "a history in Redis holds a member that is not ITEM NUL BEHAVIOR NUL MILLISECONDS: "
            "mend the program that wrote it, and remove the member or delete the user"
        )


class StoredRows(NamedTuple):
    """Some of one user's rows, oldest first."""

    events: bytes  # joined by BETWEEN_EVENTS
    pages: list[bytes]

    def members(self) -> list[bytes]:
        return self.events.split(BETWEEN_EVENTS) if self.events else []

    def event_count(self) -> int:
        return self.events.count(BETWEEN_EVENTS) + bool(self.events)

    def outline(self) -> int:
        return outline_of(self.event_count(), len(self.pages), self.events.rpartition(BETWEEN_EVENTS)[2])


def outline_of(events: int, pages: int, newest_event: bytes) -> int:
    """It changes with a user's rows, and is cheap to ask a store for. It is 0 if there are none."""
    return (zlib.crc32(newest_event) << 20) + events + (pages << 40)


def event_facts(event: Event) -> str:
    """What follows the time."""
    if event[4] is None and event[5] is None:
        return ""
    return f" {'' if event[5] is None else float(event[5])} {event[4] or ''}"


def event_text(event: Event) -> str:
    return f"{event[2]}\0{event[3]}\0{event[1]}{event_facts(event)}"


def event_with(user_id: str, timestamp: int, item_id: str, behavior: str, facts: str) -> Event:
    if not facts:
        return Event(user_id, timestamp, item_id, behavior)
    _, value, request_id = facts.split(" ", 2)
    return Event(user_id, timestamp, item_id, behavior, request_id or None, float(value) if value else None)


def event_of(user_id: str, member: bytes) -> Event:
    try:
        item_id, behavior, rest = member.decode(errors="replace").split("\0")
        time, space, facts = rest.partition(" ")
        return event_with(user_id, int(time), item_id, behavior_name(behavior), space + facts)
    except ValueError:
        raise MalformedHistory from None


def distinct_events(user_id: str, members: list[bytes]) -> list[Event]:
    """Another program may write `Buy` beside `buy`, and a retry may add a value. The last one stands."""
    events = (event_of(user_id, member) for member in members)
    return list({event[:4]: event for event in events}.values())


def page_bytes(page: Impression) -> bytes:
    context = orjson.dumps(page.context, option=orjson.OPT_SORT_KEYS).decode() if page.context else ""
    parts, flags = ["\0".join([page.request_id or "", context, *page.items, ""]).encode()], 0
    if page.positions is not None:
        positions = [NO_POSITION if position is None else position for position in page.positions]
        parts, flags = [*parts, np.array(positions, "<i4").tobytes()], HAS_POSITIONS
    if page.scores is not None:
        short = np.ascontiguousarray(page.scores, "<f4")
        is_exact = short is page.scores or _digits_of(short) == list(page.scores)
        parts.append((short if is_exact else np.array(page.scores, "<f8")).tobytes())
        flags |= SHORT_SCORES if is_exact else LONG_SCORES
    rest = list(page[_REST:])
    while rest and rest[-1] is None:
        rest.pop()
    body = b"".join([*parts, orjson.dumps(rest, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_SORT_KEYS)])
    return HEADER.pack(PAGE_FORMAT, flags, HEADER.size + len(body), len(page.items), page.timestamp) + body


def _digits_of(scores: np.ndarray) -> list[float]:
    """By way of text, as a reply gives them."""
    return orjson.loads(orjson.dumps(scores, option=orjson.OPT_SERIALIZE_NUMPY))


def is_format_1(page: bytes) -> bool:
    return page[0] != PAGE_FORMAT


def page_of(user_id: str, stored: bytes) -> Impression:
    if is_format_1(stored):
        return Impression(user_id, **orjson.loads(stored))
    _, flags, _, count, timestamp = HEADER.unpack_from(stored)
    *texts, tail = stored[HEADER.size :].split(b"\0", count + 2)
    request_id, context, *items = map(bytes.decode, texts)
    positions = scores = None
    if flags & HAS_POSITIONS:
        places, tail = struct.unpack_from(f"<{count}i", tail), tail[4 * count :]
        positions = [None if place == NO_POSITION else place for place in places]
    if flags & SHORT_SCORES:
        scores, tail = _digits_of(np.frombuffer(tail, "<f4", count)), tail[4 * count :]
    elif flags & LONG_SCORES:
        scores, tail = list(struct.unpack_from(f"<{count}d", tail)), tail[8 * count :]
    shown = items, positions, scores, orjson.loads(context) if context else None
    return Impression(user_id, timestamp, *shown, request_id or None, *orjson.loads(tail))


def page_text(page: Impression) -> str:
    """JSON, without the user and the fields that it lacks."""
    fields = zip(page._fields[1:], page[1:], strict=True)
    return orjson.dumps({name: value for name, value in fields if value is not None}).decode()
