"""Requests as a site sends them: from a log's own users, for its own items."""

import itertools
import random
from collections.abc import Sequence

import numpy as np

from penchant.reports.report import Row
from penchant_bench.processes import Server
from penchant_bench.speed.generator import Target, post
from penchant_train.data.dataset import Dataset

MOST_USERS, MESSAGES = 20_000, 2000


class LogRequests:
    """They carry the log's last time. `users` begins with those who were shown most."""

    def __init__(self, log: Dataset, server: Server) -> None:
        self.port, self._items, self.now = server.port, log.items.vocabulary.ids, int(log.timestamp.max())
        shown = np.bincount(log.user[log.shown])
        most_shown = np.argsort(-shown, kind="stable")[: min(np.count_nonzero(shown), MOST_USERS)]
        self.users = [log.users.vocabulary.id_at(row) for row in most_shown.tolist()]
        self.cpu_seconds = server.process.cpu_seconds
        self._random, self._later = random.Random(0), itertools.count(self.now + 1)
        event = {"user_id": "benchmark", "item_id": self._items[0], "timestamp": self.now}
        self.last = post("/v1/events?wait=true", {"events": [event]})

    def body(self, user_id: str, count: int) -> Row:
        candidates = self._random.sample(self._items, min(count, len(self._items)))
        return {"user_id": user_id, "candidates": candidates, "timestamp": self.now}

    def asking(self, path: str, users: Sequence[str], count: int, **fields: object) -> Target:
        messages = [post(path, self.body(user_id, count) | fields) for user_id in _in_turn(users)]
        if "record" not in fields:
            return Target(self.port, messages, None, self.cpu_seconds)
        # Each has a time of its own, or the second round would be retries, which store nothing.
        old, new = b'"timestamp":%d' % self.now, (b'"timestamp":%d' % time for time in self._later)
        return Target(
            self.port,
            map(bytes.replace, itertools.cycle(messages), itertools.repeat(old), new),
            self.last,
            self.cpu_seconds,
        )

    def clicking(self, users: Sequence[str]) -> Target:
        events = (
            {"user_id": user_id, "item_id": self._random.choice(self._items)} for user_id in _in_turn(users)
        )
        return Target(
            self.port,
            [post("/v1/events", {"events": [event]}) for event in events],
            self.last,
            self.cpu_seconds,
        )


def _in_turn(users: Sequence[str]) -> Sequence[str]:
    return [*users] * -(-MESSAGES // len(users))
