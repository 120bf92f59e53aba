"""From a store's bytes to columns of keys and times, with no Python object for a row."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numba import types

from penchant.records.names import behavior_name
from penchant.stores import encoding
from penchant.stores.encoding import BETWEEN_EVENTS, HAS_POSITIONS, MalformedHistory, StoredRows
from penchant.system.compiling import compile_kernel, inline
from penchant.system.hashing import ABSENT, TEXT, empty_table, key_at, mixed, slot_of
from penchant.system.keyed_ids import KeyedIds

# The columns of a table. A start is a place in the text, and a user a place among those that were given.
USER, KEY, TIME, BEHAVIOR, REQUEST, ITEM_START, BEHAVIOR_START = range(7)
PAGE, PLACE = BEHAVIOR_START, 7  # of a showing: its page among its user's, and its place in that
COLUMNS = 8

_END, _SPACE, _MINUS, _ZERO, _HEADER_BYTES = 0xFF, ord(" "), ord("-"), ord("0"), encoding.HEADER.size


class Parsed(NamedTuple):
    text: bytes
    table: np.ndarray  # [COLUMNS, N] int64, each user's rows oldest first, and each row once
    malformed: int = 0  # members that were passed over

    def items(self) -> KeyedIds:
        return KeyedIds(self.text, self.table[ITEM_START], self.table[KEY])

    def behaviors(self) -> KeyedIds:
        return KeyedIds(self.text, self.table[BEHAVIOR_START], self.table[BEHAVIOR])


def parse_events(users: Sequence[StoredRows]) -> Parsed:
    parsed, may_have_capitals = _parsed_events([rows.events for rows in users])
    if may_have_capitals:
        some = parsed.behaviors()[np.unique(parsed.table[BEHAVIOR], return_index=True)[1]]
        if any(behavior != behavior_name(behavior) for behavior in some):
            return _parsed_events(list(map(_in_lower_case, users)))[0]._replace(malformed=parsed.malformed)
    return parsed


def parse_pages(users: Sequence[StoredRows]) -> Parsed:
    texts = [b"".join(map(_in_format_2, rows.pages)) for rows in users]
    text = b"".join(texts)
    return Parsed(text, _showings(text, np.array([*accumulate(map(len, texts))])))


def _parsed_events(texts: list[bytes]) -> tuple[Parsed, bool]:
    text = BETWEEN_EVENTS.join([*texts, b""])
    table, malformed, may_have_capitals = _events(text, np.array([*map(len, texts)]))
    return Parsed(text, table, malformed), may_have_capitals


def _in_lower_case(rows: StoredRows) -> bytes:
    events = {}
    for member in rows.members():
        with suppress(MalformedHistory):
            event = encoding.event_of("", member)
            events[event[:4]] = encoding.event_text(event).encode()
    return BETWEEN_EVENTS.join([events[event] for event in sorted(events)])


def _in_format_2(page: bytes) -> bytes:
    return page if page[0] == encoding.PAGE_FORMAT else encoding.page_bytes(encoding.page_of("", page))


@inline
def _decimal_at(text: bytes, at: int) -> tuple[int, int]:
    """The number, and the place after it, which is `at` if there is none."""
    first = stop = at + (text[at] == _MINUS)
    number = 0
    while _ZERO <= text[stop] <= _ZERO + 9:
        number, stop = 10 * number + (text[stop] - _ZERO), stop + 1
    return -number if first > at else number, stop if stop > first else at


@inline
def _integer_at(text: bytes, at: int, size: int) -> int:
    """Little-endian, and signed if it has 8 bytes."""
    number: Any = np.int64(0)
    for offset in range(size):
        number |= np.int64(text[at + offset]) << (8 * offset)
    return number


def _parse_events(text: bytes, sizes: np.ndarray) -> tuple[np.ndarray, int, bool]:
    members = 0
    for at in range(len(text)):
        members += text[at] == _END
    table, count, malformed, may_have_capitals = np.empty((COLUMNS, members), np.int64), 0, 0, False
    at = 0
    for user, size in enumerate(sizes):
        stop, first = at + size, count
        while at < stop:
            item_start = at
            key, at = key_at(text, at)
            behavior_start = at + (text[at] != _END)
            behavior, at = key_at(text, behavior_start)
            for place in range(behavior_start, at):
                may_have_capitals |= ord("A") <= text[place] <= ord("Z") or text[place] > 0x7F
            time_start, request = at + (text[at] != _END), 0
            time, at = _decimal_at(text, time_start)
            has_time = at > time_start
            if text[at] == _SPACE:
                at += 1
                while text[at] != _SPACE and text[at] != _END:  # the value
                    at += 1
                if text[at] == _SPACE:
                    request, end = key_at(text, at + 1)
                    request, at = request if end > at + 1 else 0, end
            if has_time and text[at] == _END:
                last = count - 1
                if count > first and table[TIME, last] == time and table[KEY, last] == key:
                    count -= table[BEHAVIOR, last] == behavior  # a retry that added a value or a request id
                for column, cell in enumerate(
                    (user, key, time, behavior, request, item_start, behavior_start)
                ):
                    table[column, count] = cell
                count += 1
            else:
                malformed += 1
                while text[at] != _END:
                    at += 1
            at += 1
        at = stop + 1
    return table[:, :count], malformed, may_have_capitals


def _parse_showings(text: bytes, stops: np.ndarray) -> np.ndarray:
    listed, at = 0, 0
    while at < len(text):
        listed, at = listed + _integer_at(text, at + 6, 4), at + _integer_at(text, at + 2, 4)
    table, seen, count, at = np.empty((COLUMNS, listed), np.int64), empty_table(listed), 0, 0
    keys, starts = np.empty(listed, np.int64), np.empty(listed, np.int64)
    for user, stop in enumerate(stops):
        page = 0
        while at < stop:
            has_positions, items = text[at + 1] & HAS_POSITIONS, _integer_at(text, at + 6, 4)
            time, following = _integer_at(text, at + 10, 8), at + _integer_at(text, at + 2, 4)
            request, end = key_at(text, at + _HEADER_BYTES)
            request = request if end > at + _HEADER_BYTES else 0
            context, end = key_at(text, end + 1)
            for place in range(items):
                starts[place] = end + 1
                keys[place], end = key_at(text, end + 1)
            of_page = mixed(mixed(context, user), request if request else time)
            for place in range(items):
                position = _integer_at(text, end + 1 + 4 * place, 4) if has_positions else place
                showing = mixed(mixed(of_page, position), keys[place])
                slot = slot_of(seen, showing)
                if seen[slot, 1] == ABSENT:
                    seen[slot, 0], seen[slot, 1] = showing, count
                    cells = user, keys[place], time, 0, request, starts[place], page, place
                    for column, cell in enumerate(cells):
                        table[column, count] = cell
                    count += 1
            at, page = following, page + 1
    return table[:, :count]


_events = compile_kernel(_parse_events, TEXT, types.int64[::1])
_showings = compile_kernel(_parse_showings, TEXT, types.int64[::1])
