"""Write a user's rows to Redis, and read in the same exchange the earlier ones that bear on their credit.

The commands go in one packet to one server, which runs them back to back. A script or a transaction would
make that certain, but Cluster refuses both for as long as the user's slot is moving.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from penchant.errors import StoreUnavailable
from penchant.stores.base import StoreOptions
from penchant.stores.redis.client import RedisClient
from penchant.stores.redis.members import MARK, STARTED, UserKeys, user_keys
from penchant.stores.redis.topology import Command
from penchant.stores.writes import MOST_EARLIER_ROWS, ROWS_PER_WRITE, Row, UserWrite, Written, page_text

COMMANDS_PER_EXCHANGE = 1000
UNCOUNTED_ROWS_KEPT = 50_000

Plan = dict[str, Command]  # in order, each under the name by which its reply is read


class RedisWriter:
    def __init__(self, client: RedisClient, prefix: str, options: StoreOptions) -> None:
        self._client, self._prefix, self._options = client, prefix, options
        self.idle_ms = math.ceil((options.expire_idle_seconds or 0) * 1000)
        self._uncounted: dict[tuple[str, Row], None] = {}  # of failed writes, oldest first

    async def write(self, writes: Iterable[UserWrite]) -> list[Written]:
        written: list[Written] = []
        batch, size = [], 0
        try:
            for write in writes:
                batch.append((write, plan := self._plan(write)))
                size += len(plan) + len(write.events) // 20 + len(write.impressions)
                if size >= COMMANDS_PER_EXCHANGE:
                    written += await self._exchange(batch)
                    batch, size = [], 0
            return written + await self._exchange(batch)
        except StoreUnavailable:
            # They may be stored all the same. A retry would then find nothing new, and count nothing.
            rows = [(each.user_id, row) for each in written for row in each.added]
            rows += [(write.user_id, row) for write, _ in batch for row in write.rows()]
            self._uncounted |= dict.fromkeys(rows)
            if len(self._uncounted) > 2 * UNCOUNTED_ROWS_KEPT:
                self._uncounted = dict.fromkeys(list(self._uncounted)[-UNCOUNTED_ROWS_KEPT:])
            raise

    def _take_uncounted(self, write: UserWrite) -> list[Row]:
        found = [row for row in set(write.rows()) if (write.user_id, row) in self._uncounted]
        for row in found:
            del self._uncounted[write.user_id, row]
        return found

    def _plan(self, write: UserWrite) -> Plan:
        keys, reach = user_keys(self._prefix, write.user_id), self._options.reach
        near = (write.last + reach, write.first - reach, "LIMIT", 0, MOST_EARLIER_ROWS)
        plan: Plan = {
            "near events": ("ZREVRANGEBYSCORE", keys.events, *near),
            "near shown": ("ZREVRANGEBYSCORE", keys.shown, *near),
            "counted": ("ZRANGE", keys.counted, 0, -1, "WITHSCORES"),
        }
        # Newest first, because Redis looks for a member's place from the oldest end of a small set.
        if pages := write.impressions[::-1]:
            shown = [(page.timestamp, f"{item}\0{page.timestamp}") for page in pages for item in page.items]
            plan["newest event"] = ("ZRANGE", keys.events, -1, -1)
            plan["start counting"] = ("ZADD", keys.counted, "NX", write.first - 1, MARK)
            for number, page in enumerate(write.impressions):
                plan[f"page {number}"] = ("ZADD", keys.pages, page.timestamp, page_text(page))
            plan["shown"] = _zadd(keys.shown, shown)
        if events := write.events[::-1]:
            members = [
                (at := str(time), f"{item}\0{behavior}\0{at}") for _, time, item, behavior, *_ in events
            ]
            plan["events"] = _zadd(keys.events, members)
            plan["count"] = ("ZADD", keys.counted, "XX", "GT", events[0][1], MARK)
            plan |= self._retention(keys.events)
        return plan

    def _retention(self, key: str) -> Plan:
        """What follows each write of events. PERSIST lifts an expiry that earlier settings left."""
        plan: Plan = {"expiry": ("PEXPIRE", key, self.idle_ms) if self.idle_ms else ("PERSIST", key)}
        if keep := self._options.keep_events:
            plan |= {"trimmed": ("ZREMRANGEBYRANK", key, 0, -keep - 1), "oldest": ("ZRANGE", key, 0, 0)}
        return plan

    async def _exchange(self, batch: Sequence[tuple[UserWrite, Plan]]) -> list[Written]:
        flat = iter(await self._client.pipeline([words for _, plan in batch for words in plan.values()]))
        replies = [(write, dict(zip(plan, flat, strict=False))) for write, plan in batch]
        claims = {at: claim for at, each in enumerate(replies) if (claim := self._claim(*each))}
        undoing = [
            ("ZREM", plan[name][1], plan[name][3])
            for (write, plan), (_, reply) in zip(batch, replies, strict=True)
            if write.impressions
            for name in _needless_pages(write, reply)
        ]
        won = dict(zip(claims, await self._client.pipeline([*claims.values(), *undoing]), strict=False))
        written = []
        for at, (write, reply) in enumerate(replies):
            streamed = _streamed(write, reply, won.get(at)) if reply["counted"] else []
            retried = self._take_uncounted(write) if self._uncounted else []
            if streamed or retried or reply.get("events") or reply.get("shown"):
                written.append(_outcome(write, reply, streamed, retried))
        return [each for each in written if each.added]

    def _claim(self, write: UserWrite, reply: dict[str, Any]) -> Command | None:
        """What moves the mark past events that it did not cover. Of several workers, one changes it."""
        if (counted := _counted(reply)) is not None:
            newest = _rows(reply["near events"][:1], True)
            if not newest or newest[0][1] <= counted:
                return None
            marks: tuple = (newest[0][1], MARK)
        elif write.impressions:  # the user's first, so the events that they had are taken as counted
            newest = _rows(reply["newest event"], True)
            marks = (newest[0][1] if newest else write.first - 1, MARK, write.last, STARTED)
        else:
            return None
        return ("ZADD", user_keys(self._prefix, write.user_id).counted, "GT", "CH", *marks)

    async def move(self, source: UserKeys, target: UserKeys) -> None:
        """A member leaves only once it has arrived, and one that is written meanwhile is moved too."""
        for name in ("pages", "shown", "events"):
            old, new = getattr(source, name), getattr(target, name)
            while scored := await self._client.call("ZRANGE", old, 0, ROWS_PER_WRITE - 1, "WITHSCORES"):
                commands = [_zadd(new, zip(scored[1::2], scored[::2], strict=True))]
                if name == "events":
                    commands += [("ZADD", target.counted, "XX", "GT", scored[-1], MARK)]
                    commands += self._retention(new).values()
                await self._client.pipeline(commands)
                await self._client.call("ZREM", old, *scored[::2])
        await self._client.call("UNLINK", source.counted)


def _needless_pages(write: UserWrite, reply: dict[str, Any]) -> Iterator[str]:
    """The names in the plan of those that only say a stored page in other words. The first one stands."""
    stored = set(reply["near shown"])
    for at, page in enumerate(write.impressions):
        if reply[f"page {at}"] and all(f"{item}\0{page.timestamp}" in stored for item in page.items):
            yield f"page {at}"


def _counted(reply: dict[str, Any]) -> float | None:
    """The mark before this write, if it can be trusted."""
    members = reply["counted"]
    return float(members[members.index(MARK) + 1]) if STARTED in members and MARK in members else None


def _streamed(write: UserWrite, reply: dict[str, Any], won_claim: int | None) -> list[Row]:
    """Events past the mark came from another program. Left out, they would lower the rates."""
    if won_claim is None or (counted := _counted(reply)) is None:
        return []
    last = math.inf if won_claim else write.events[-1][1] if write.events else counted
    return [row for row in _rows(reply["near events"], True) if counted < row[1] <= last]


def _outcome(write: UserWrite, reply: dict[str, Any], streamed: list[Row], retried: list[Row]) -> Written:
    oldest = _rows(reply["oldest"], True) if reply.get("trimmed") else []
    items = write.items().union([row[0] for row in streamed]) if streamed else write.items()
    did = [member for member in reply["near events"] if member.partition("\0")[0] in items]
    saw = [member for member in reply["near shown"] if member.partition("\0")[0] in items]
    if not (did or saw or oldest):
        return write.outcome((), None)
    earlier = list({*_rows(did, True), *_rows(saw, False)}.difference(streamed, retried))
    written = write.outcome(earlier, oldest[0][1] if oldest else None)
    return written._replace(added=[*{*written.added, *streamed}], streamed=True) if streamed else written


def _rows(members: list[str], is_event: bool) -> list[Row]:
    """Without those that another program has misspelt, which must not fail a write."""
    rows = []
    for member in members:
        with suppress(ValueError):
            rows.append((member.partition("\0")[0], int(member.rpartition("\0")[2]), is_event))
    return rows


def _zadd(key: str, scored: Iterable[tuple[Any, str]]) -> Command:
    return ("ZADD", key, *chain.from_iterable(scored))
