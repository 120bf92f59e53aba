"""Timestamps that `Client` gives to events without one."""

import time

MOST_USERS = 10_000


class Timestamps:
    """Ties sort by item id, so to keep their order a user's events each get a millisecond of their own.
    A long list then runs ahead of the clock, and that user's next events must follow it."""

    def __init__(self) -> None:
        self._latest: dict[str, int] = {}
        self._prune_at = MOST_USERS

    def next(self, user_id: str) -> int:
        now = time.time_ns() // 1_000_000
        if len(self._latest) > self._prune_at:
            self._latest = {user: stamp for user, stamp in self._latest.items() if stamp >= now}
            self._prune_at = len(self._latest) + MOST_USERS
        stamp = self._latest[user_id] = max(now, self._latest.get(user_id, 0) + 1)
        return stamp
