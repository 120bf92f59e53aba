"""A user's keys in Redis. All but the clock are sorted sets, scored by timestamp."""

import itertools
from functools import cache

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot


class UserKeys:
    def __init__(self, prefix: str) -> None:
        self._prefix, self._tags = prefix, _slot_tags()

    def events(self, user_id: str) -> str:
        """Other programs write this too."""
        return f"{self._prefix}user:{user_id}"

    def pages(self, user_id: str) -> str:
        return self._beside_events("pages", user_id)

    def clock(self, user_id: str) -> str:
        return f"{self._prefix}clock:{user_id}"

    def accounts(self, session: str) -> str:
        """Those that it was merged into."""
        return f"{self._prefix}accounts:{session}"

    def sessions(self, account: str) -> str:
        return f"{self._prefix}sessions:{account}"

    def of_page_format_1(self, user_id: str) -> list[str]:
        """Kept beside pages of that format, and dropped when those are rewritten."""
        return [self._beside_events(kind, user_id) for kind in ("shown", "counted")]

    def all_of(self, user_id: str) -> list[str]:
        """But for those of merges."""
        return [
            self.events(user_id),
            self.pages(user_id),
            self.clock(user_id),
            *self.of_page_format_1(user_id),
        ]

    def user_of(self, key: str) -> str:
        """Of events or of pages."""
        kind, _, rest = key.removeprefix(self._prefix).partition(":")
        return rest if kind == "user" else rest.partition("}:")[2]

    def _beside_events(self, kind: str, user_id: str) -> str:
        """The events' key has no hash tag, so this one gets a tag that puts it in the same Cluster slot."""
        return f"{self._prefix}{kind}:{{{self._tags[key_slot(self.events(user_id).encode())]}}}:{user_id}"


@cache
def _slot_tags() -> dict[int, int]:
    """For each slot, the least number that hashes to it."""
    tags: dict[int, int] = {}
    numbers = itertools.count()
    while len(tags) < REDIS_CLUSTER_HASH_SLOTS:
        tags.setdefault(key_slot(b"%d" % (number := next(numbers))), number)
    return tags
