"""Users' credits from their stored rows, and how those differ from the states that were counted before.

A state is a run of words. Each is an item's key with its credit's flags, or else it sets the time or the
behaviour of those after it. The items of a page share both, so one takes about ten bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from penchant.records.feedback import FeedbackRule
from penchant.records.timestamps import now_ms
from penchant.signals.credits import NO_BEHAVIOR, PROMPT_OUTCOME, Credited, Credits, LogRows, credits_of
from penchant.stores import parsing
from penchant.stores.encoding import StoredRows
from penchant.stores.parsing import Parsed, parse_events, parse_pages
from penchant.system.compiling import compile_kernel, inline
from penchant.system.hashing import empty_table, mixed, slot_of

WORD = np.dtype([("value", "<i8"), ("tag", "u1")])
SETS_TIME, SETS_BEHAVIOR = 255, 254  # tags that no flags add up to
_COLUMNS = parsing.USER, parsing.KEY, parsing.TIME, parsing.BEHAVIOR, parsing.REQUEST


class Tally(NamedTuple):
    showings: Parsed
    events: Parsed  # their places among the rows follow the showings'
    credited: Credited
    states: list[bytes]
    came: np.ndarray  # the places of the credits that the earlier states lack
    new: np.ndarray  # of those, the ones that are news, and have not merely moved in time
    gone: Credits


def tally(rows: Sequence[StoredRows], earlier: Sequence[bytes], rule: FeedbackRule) -> Tally:
    """rows, earlier: for each user. In the result a user is a place among these."""
    showings, events = parse_pages(rows), parse_events(rows)
    log = LogRows(*(np.concatenate([showings.table[at], events.table[at]]) for at in _COLUMNS))
    credited = credits_of(log, rule)
    after, before = credited.credits, credits_in(earlier)
    # One row from a clock that runs ahead would otherwise fade all the others.
    np.minimum(after.times, now_ms(), out=after.times)
    gone, came = _unmatched(before.users, _print(*before[1:]), after.users, _print(*after[1:]))
    lost, gained = before.at(gone), after.at(came)
    _, new = _unmatched(lost.users, _what_happened(lost), gained.users, _what_happened(gained))
    return Tally(showings, events, credited, _states(after, len(rows)), came, came[new], lost)


def _what_happened(credits: Credits) -> np.ndarray:
    """An event that came before its page is news a second time, when it turns out to be an outcome."""
    return credits.keys + credits.behaviors + (credits.flags & PROMPT_OUTCOME)


def credits_in(states: Sequence[bytes]) -> Credits:
    words = np.frombuffer(b"".join(states), WORD)
    sizes = np.array([len(state) // WORD.itemsize for state in states], np.int64)
    return Credits(*_unpack(words["value"].copy(), words["tag"].copy(), sizes))


def _states(credits: Credits, users: int) -> list[bytes]:
    values, tags, sizes = _pack(*credits, users)
    words = np.empty(len(values), WORD)
    words["value"], words["tag"] = values, tags
    packed, stops = words.tobytes(), (sizes.cumsum() * WORD.itemsize).tolist()
    return [packed[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def _pack_credits(
    users: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    behaviors: np.ndarray,
    flags: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    values, tags = np.empty(3 * len(users), np.int64), np.empty(3 * len(users), np.uint8)
    sizes, at = np.zeros(count, np.int64), 0
    for row, user in enumerate(users):
        start, is_first = at, sizes[user] == 0
        if is_first or times[row] != times[row - 1]:
            values[at], tags[at], at = times[row], SETS_TIME, at + 1
        if behaviors[row] != (NO_BEHAVIOR if is_first else behaviors[row - 1]):
            values[at], tags[at], at = behaviors[row], SETS_BEHAVIOR, at + 1
        values[at], tags[at], at = keys[row], flags[row], at + 1
        sizes[user] += at - start
    return values[:at], tags[:at], sizes


def _unpack_words(values: np.ndarray, tags: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    room = len(values)
    users, keys, behaviors = np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room, np.int64)
    times, flags, start, row = np.empty(room), np.empty(room, np.uint8), 0, 0
    for user, size in enumerate(sizes):
        moment, behavior = 0, NO_BEHAVIOR
        for at in range(start, start + size):
            if tags[at] == SETS_TIME:
                moment = values[at]
            elif tags[at] == SETS_BEHAVIOR:
                behavior = values[at]
            else:
                users[row], keys[row], times[row], behaviors[row] = user, values[at], moment, behavior
                flags[row], row = tags[at], row + 1
        start += size
    return users[:row], keys[:row], times[:row], behaviors[:row], flags[:row]


def _fingerprints(
    keys: np.ndarray, times: np.ndarray, behaviors: np.ndarray, flags: np.ndarray
) -> np.ndarray:
    prints = np.empty(len(keys), np.int64)
    for row, key in enumerate(keys):
        prints[row] = mixed(mixed(key, 256 * np.int64(times[row]) + flags[row]), behaviors[row])
    return prints


@inline
def _take_one(counts: np.ndarray, key: int) -> bool:
    slot = slot_of(counts, key)
    is_left = counts[slot, 1] > 0
    counts[slot, 1] -= is_left
    return is_left


def _find_unmatched(
    old_users: np.ndarray, old: np.ndarray, new_users: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Two lists of fingerprints, by user -> the places in each that have no partner in the other."""
    gone, came = np.zeros(len(old), np.bool_), np.zeros(len(new), np.bool_)
    first, second, user = 0, 0, 0
    while first < len(old) or second < len(new):
        old_stop, new_stop = first, second
        while old_stop < len(old) and old_users[old_stop] == user:
            old_stop += 1
        while new_stop < len(new) and new_users[new_stop] == user:
            new_stop += 1
        while first < old_stop and second < new_stop and old[first] == new[second]:  # nearly all, as a rule
            first, second = first + 1, second + 1
        spare = empty_table(old_stop - first)
        for row in range(first, old_stop):
            slot = slot_of(spare, old[row])
            spare[slot, 0], spare[slot, 1] = old[row], max(spare[slot, 1], 0) + 1
        for row in range(second, new_stop):
            came[row] = not _take_one(spare, new[row])
        for row in range(first, old_stop):
            gone[row] = _take_one(spare, old[row])
        first, second, user = old_stop, new_stop, user + 1
    return gone.nonzero()[0], came.nonzero()[0]


_NUMBERS, _TIMES, _FLAGS = types.int64[::1], types.float64[::1], types.uint8[::1]
_pack = compile_kernel(_pack_credits, _NUMBERS, _NUMBERS, _TIMES, _NUMBERS, _FLAGS, types.int64)
_unpack = compile_kernel(_unpack_words, _NUMBERS, _FLAGS, _NUMBERS)
_print = compile_kernel(_fingerprints, _NUMBERS, _TIMES, _NUMBERS, _FLAGS)
_unmatched = compile_kernel(_find_unmatched, _NUMBERS, _NUMBERS, _NUMBERS, _NUMBERS)
