"""The requests of a load test, and what their replies must look like."""

import random
from itertools import accumulate
from typing import Any, NamedTuple

import orjson

from penchant_bench.load.population import Plan, user_ids
from penchant_bench.load.profile import Profile

K = 10
PATHS = {"score": "/v1/score", "rank": "/v1/rank", "catalogue": "/v1/rank", "events": "/v1/events"}


class Call(NamedTuple):
    kind: str
    body: dict[str, Any]

    @property
    def name(self) -> str:
        """Its row in the statistics, such as `score dien`."""
        return f"{self.kind} {self.body.get('model', '')}".strip()


class Traffic:
    def __init__(self, plan: Plan, profile: Profile) -> None:
        self._plan, self._has_history = plan, profile.history > 0
        self._kinds, self._weights = zip(*profile.weights().items(), strict=True)
        self._counts = profile.counts()
        self._users = user_ids(plan.run)
        self._activity = list(accumulate(rank**-profile.skew for rank in range(1, len(self._users) + 1)))
        # A slice of this is a request's candidates: drawing each one would cost more than scoring it.
        self._items = random.sample(plan.items, len(plan.items)) * (2 + max(self._counts) // len(plan.items))

    def next_call(self) -> Call:
        plan = self._plan
        [kind] = random.choices(self._kinds, self._weights)
        [user_id] = random.choices(self._users, cum_weights=self._activity)
        if kind == "events":
            return Call(kind, {"events": [{"user_id": user_id, "item_id": random.choice(plan.items)}]})
        if kind == "catalogue":
            return Call(kind, {"user_id": user_id, "model": random.choice(plan.catalogue_models), "k": K})
        start = random.randrange(len(plan.items))
        candidates = self._items[start : start + random.choice(self._counts)]
        body = {"user_id": user_id, "model": random.choice(plan.models), "candidates": candidates}
        return Call(kind, body | {"k": K} if kind == "rank" else body)

    def fault_in(self, call: Call, status: int, content: bytes) -> str | None:
        """What is wrong with a reply. The text holds no details, so that locust can group failures by it."""
        if status != 200:
            return f"status {status}"
        try:
            return self._fault_in_reply(call, orjson.loads(content))
        except (ValueError, TypeError, KeyError, AttributeError):
            return "the reply has the wrong form"

    def _fault_in_reply(self, call: Call, reply: dict[str, Any]) -> str | None:
        if call.kind == "events":
            return None if reply["accepted"] == 1 else "the event was not accepted"
        scores, candidates = reply["scores"], call.body.get("candidates")
        if reply["model"] != call.body["model"]:
            return "another model answered"
        if reply.get("degraded") or (self._has_history and not reply["history_length"]):
            return "the user's history was not read"
        if scores and not 0 <= min(scores) <= max(scores) <= 1:
            return "a score is not a probability"
        if call.kind == "score":
            return (
                None
                if len(scores) == len(call.body["candidates"])
                else "scores and candidates differ in number"
            )
        items = reply["items"]
        if not len(scores) == len(items) == len(set(items)) <= K or scores != sorted(scores, reverse=True):
            return "the ranking is not of distinct items, best first"
        if candidates and not (items and set(items).issubset(candidates)):
            return "the ranking is not of the candidates"
        return None
