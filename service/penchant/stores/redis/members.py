"""A user's keys, and the members of their sorted sets. Every score is a timestamp.

    user      ITEM NUL BEHAVIOR NUL TIMESTAMP, for each event. Other programs write this too
    pages     the JSON of each impression
    shown     ITEM NUL TIMESTAMP, for each item of those
    counted   MARK, scored as the newest event that the counters hold, and STARTED, once that covers the
              events from before the user's first impression. Only beside impressions

Redis orders equal scores by their members' bytes, and NUL sorts before any byte of an id, so the events
are in history order.
"""

import itertools
from functools import cache
from typing import NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from penchant.records.history import Event
from penchant.stores.base import MalformedHistory

MARK, STARTED = "", "started"
MALFORMED = (
    "a history in Redis holds a member that is not ITEM NUL BEHAVIOR NUL MILLISECONDS: "
    "mend the program that wrote it, and remove the member or delete the user"
)


class UserKeys(NamedTuple):
    events: str
    pages: str
    shown: str
    counted: str


def user_keys(prefix: str, user_id: str) -> UserKeys:
    """The first has no hash tag, so the others get one that puts them in its Cluster slot."""
    events = f"{prefix}user:{user_id}"
    own = f"{{{slot_tags()[key_slot(events.encode())]}}}:{user_id}"
    return UserKeys(events, f"{prefix}pages:{own}", f"{prefix}shown:{own}", f"{prefix}counted:{own}")


def user_of_pages(key: str) -> str:
    return key.partition("}:")[2]


@cache
def slot_tags() -> dict[int, int]:
    """For each slot, the least number that hashes to it."""
    tags: dict[int, int] = {}
    numbers = itertools.count()
    while len(tags) < REDIS_CLUSTER_HASH_SLOTS:
        tags.setdefault(key_slot(b"%d" % (number := next(numbers))), number)
    return tags


def fields_of(members: list[str], width: int = 3) -> list[str]:
    """The fields of each member in turn. One split costs far less than one each."""
    fields = "\0".join(members).split("\0") if members else []
    if len(fields) != width * len(members):
        raise MalformedHistory(MALFORMED)
    return fields


def times_of(texts: list[str]) -> list[int]:
    try:
        return list(map(int, texts))
    except ValueError:
        raise MalformedHistory(MALFORMED) from None


def events_of(user_id: str, fields: list[str]) -> list[Event]:
    columns = zip(times_of(fields[2::3]), fields[::3], fields[1::3], strict=True)
    return [Event(user_id, *values) for values in columns]
