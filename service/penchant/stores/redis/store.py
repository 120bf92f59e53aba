"""The store on Redis. `members` gives a user's keys, and docs/stores.md the format for other writers."""

import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import suppress
from typing import Any

from penchant.errors import StoreUnavailable
from penchant.records.history import Activity, Event, HistoryRule, Impression, Item
from penchant.records.names import behavior_name
from penchant.stores.base import (
    APPEND_HORIZON_MS,
    DELETIONS_PER_PAGE,
    MOST_ROWS_RECOUNTED,
    Cursor,
    MalformedHistory,
    Store,
    StoreOptions,
    stamped,
)
from penchant.stores.redis.catalogue import RedisCatalogue
from penchant.stores.redis.client import RedisClient
from penchant.stores.redis.counters import RedisCounters
from penchant.stores.redis.markers import LossMarkers
from penchant.stores.redis.members import (
    MARK,
    events_of,
    fields_of,
    slot_tags,
    times_of,
    user_keys,
    user_of_pages,
)
from penchant.stores.redis.reads import SharedReads
from penchant.stores.redis.topology import Command
from penchant.stores.redis.url import parse_url
from penchant.stores.redis.writer import COMMANDS_PER_EXCHANGE, RedisWriter
from penchant.stores.writes import ROWS_PER_WRITE, UserWrite, Written, all_added, by_user, page_of

FORMAT_VERSION = 1
LONGEST_SHARED_READ = 512  # events. A longer one would hold up those that share its round trip
KEYS_PER_SCAN = 1000
SCANS_PER_CALL = 50
USERS_PER_DUMP_BATCH = 100


class RedisStore(Store):
    def __init__(self, url: str, options: StoreOptions) -> None:
        parsed = parse_url(url)
        prefix = f"penchant:v{FORMAT_VERSION}:{options.namespace}:"
        self.description = parsed.description
        self.options = options
        self._client = RedisClient(parsed, options.timeout)
        self._reads = SharedReads(self._client)
        self._catalogue = RedisCatalogue(self._client, prefix)
        self._markers = LossMarkers(self._client, prefix, clustered=parsed.topology == "cluster")
        self._users = prefix + "user:"
        self._clocks = prefix + "clock:"
        self._prefix = prefix
        self._writer = RedisWriter(self._client, prefix, options)
        self._idle_ms = self._writer.idle_ms
        self.counters = RedisCounters(self._client, prefix)
        slot_tags()  # now, rather than in the first request
        self._pages_sweep: AsyncIterator[list[str]] | None = None
        self._sweep: AsyncIterator[list[str]] | None = None
        self._swept_once = False

    def shard(self, user_id: str) -> Hashable:
        return self._client.shard(self._users + user_id)

    async def history(self, user_id: str, rule: HistoryRule) -> list[str]:
        look_back = self.options.look_back
        if rule.behaviors is None:
            return (await self._newest(user_id, min(rule.length, look_back)))[::3]
        kept, window = {"", *rule.behaviors}, 2 * rule.length
        while True:
            # A wider window is read whole, since a write in between would shift the ranks.
            fields = await self._newest(user_id, min(window, look_back))
            items = [item for item, kind in zip(fields[::3], fields[1::3], strict=True) if kind in kept]
            if len(items) >= rule.length or len(fields) < 3 * window or window >= look_back:
                return items[-rule.length :]
            window = 2 * window * rule.length // max(len(items), 1)  # twice the estimated need

    async def events(self, user_id: str, limit: int | None = None) -> list[Event]:
        fields = await self._newest(user_id, self.options.look_back if limit is None else limit)
        return events_of(user_id, fields)

    async def _newest(self, user_id: str, count: int, spare: int = 0) -> list[str]:
        if count <= 0:
            return []
        key = self._users + user_id
        reader = self._reads if count <= LONGEST_SHARED_READ else self._client
        [members] = await reader.pipeline([("ZRANGE", key, -count - spare, -1)])
        fields = _in_lower_case(fields_of(members))
        if len(fields) < 3 * count and len(members) == count + spare:
            return await self._newest(user_id, count, 2 * spare + count)
        return fields[-3 * count :] if spare else fields

    async def activity(self, user_id: str, events: int, shown: int) -> tuple[list[str], Activity]:
        keys = user_keys(self._prefix, user_id)
        reads = [("ZRANGE", keys.events, -events, -1), ("ZRANGE", keys.shown, -shown, -1)]
        reader = self._reads if events <= LONGEST_SHARED_READ else self._client
        replies = await reader.pipeline(reads if shown else reads[:1])
        return _activity(replies[0], replies[1] if shown else [])

    async def impressions_at(self, moments: Sequence[tuple[str, int]]) -> list[list[Impression]]:
        reads = [("ZRANGEBYSCORE", user_keys(self._prefix, user).pages, at, at) for user, at in moments]
        replies = zip(moments, await self._client.pipeline(reads), strict=True)
        return [[page_of(user_id, text) for text in texts] for (user_id, _), texts in replies]

    async def add(self, events: Sequence[Event], impressions: Sequence[Impression] = ()) -> list[Written]:
        return await self._writer.write(by_user(events, self.options.unexpired(impressions)))

    async def find_streamed(self, moments: Sequence[tuple[str, int]]) -> list[Written]:
        return await self._writer.write(UserWrite(user, at, at, (), ()) for user, at in moments)

    async def append(self, events: Sequence[Event]) -> list[Written]:
        """A short-lived counter for each user hands out milliseconds. A retried command only skips some."""
        now, firsts = time.time_ns() // 1_000_000, {}
        counts = list(Counter(event.user_id for event in events).items())
        for start in range(0, len(counts), step := COMMANDS_PER_EXCHANGE // 3):
            commands: list[Command] = []
            for user_id, count in counts[start : start + step]:
                key = self._clocks + user_id
                commands += [("ZADD", key, "GT", now, "next"), ("ZINCRBY", key, count, "next")]
                commands += [("PEXPIRE", key, APPEND_HORIZON_MS)]
            ends = (await self._client.pipeline(commands))[1::3]
            for (user_id, count), end in zip(counts[start : start + step], ends, strict=True):
                firsts[user_id] = int(float(end)) - count
        return await self.add(stamped(events, firsts))

    async def merge_users(self, source: str, target: str) -> None:
        await self._writer.move(user_keys(self._prefix, source), user_keys(self._prefix, target))

    async def delete_user(self, user_id: str, before: int | None = None) -> None:
        keys = user_keys(self._prefix, user_id)
        await self._client.pipeline(
            [("UNLINK", key) if before is None else _drop_before(key, before) for key in keys]
        )

    async def add_deletions(self, deletions: Sequence[str]) -> None:
        await self._client.call("RPUSH", self._prefix + "deletions", *deletions)

    async def deletions(self, start: int) -> list[str]:
        return await self._client.call(
            "LRANGE", self._prefix + "deletions", start, start + DELETIONS_PER_PAGE - 1
        )

    async def mark(self, name: str) -> str | None:
        return await self._client.call("GET", f"{self._prefix}mark:{name}")

    async def set_mark(
        self, name: str, value: str, seconds: float | None = None, *, replace: bool = True
    ) -> str | None:
        key, lapse = f"{self._prefix}mark:{name}", ("PX", round(seconds * 1000)) if seconds else ()
        change = ("SET", key, value, *lapse, *([] if replace else ["NX"]))
        before, done = await self._client.pipeline([("GET", key), change])
        return before if done or before else await self.mark(name)

    async def put_items(self, items: Sequence[Item]) -> None:
        await self._catalogue.put(items)

    async def item(self, item_id: str) -> Item | None:
        return await self._catalogue.get(item_id)

    async def changed_items(self, cursor: Cursor | None) -> tuple[list[Item], Cursor]:
        return await self._catalogue.changes(cursor or Cursor())

    async def sample_users(self, limit: int) -> list[str]:
        found: set[str] = set()
        pages = self._keys("user")
        for _ in range(SCANS_PER_CALL):
            if len(found) >= limit or (keys := await anext(pages, None)) is None:
                break
            found.update(keys)
        return [key.removeprefix(self._users) for key in sorted(found)[:limit]]

    async def all_users(self) -> AsyncIterator[list[str]]:
        async for keys in self._keys("user"):
            yield [key.removeprefix(self._users) for key in keys]

    async def _keys(self, kind: str) -> AsyncIterator[list[str]]:
        for primary in await self._client.primaries():
            position = None
            while position != 0:
                scan = ("SCAN", position or 0, "MATCH", f"{self._prefix}{kind}:*", "COUNT", KEYS_PER_SCAN)
                position, keys = await self._client.call(*scan, primary=primary)
                yield keys

    async def ping(self) -> None:
        # A read, because a server that is cut off from its cluster still answers PING.
        await self._newest("", 1)

    async def expire(self) -> None:
        await self._expire_users()
        if (oldest := self.options.oldest_impression()) is not None:
            await self._expire_impressions(oldest)

    async def _expire_impressions(self, oldest: int) -> None:
        sweep, self._pages_sweep = self._pages_sweep or self._keys("pages"), None
        for _ in range(SCANS_PER_CALL):
            if (page := await anext(sweep, None)) is None:
                return
            users = [user_keys(self._prefix, user_of_pages(key)) for key in page]
            keys = [key for own in users for key in (own.shown, own.pages, own.counted)]
            await self._client.pipeline([_drop_before(key, oldest) for key in keys])
        self._pages_sweep = sweep

    async def _expire_users(self) -> None:
        """Redis drops idle users itself. This adds or lifts the expiry of keys from other settings."""
        if not self._idle_ms and not await self._has_expiring_keys():
            return
        # Users vanish until their expiry is lifted, so the first such sweep does not pause.
        scans = range(SCANS_PER_CALL) if self._idle_ms or self._swept_once else itertools.count()
        change = ("PEXPIRE", self._idle_ms, "NX") if self._idle_ms else ("PERSIST",)
        sweep, self._sweep = self._sweep or self._keys("user"), None
        for _ in scans:
            if (keys := await anext(sweep, None)) is None:
                self._swept_once = True
                return
            await self._client.pipeline([(change[0], key, *change[1:]) for key in keys])
        self._sweep = sweep

    async def _has_expiring_keys(self) -> bool:
        keyspaces = await self._info("keyspace")
        return not keyspaces or any(db["expires"] for keyspace in keyspaces for db in keyspace.values())

    async def eviction_risk(self) -> str | None:
        for memory in await self._info("memory"):
            policy = memory.get("maxmemory_policy", "noeviction")
            # A volatile policy evicts only keys that have an expiry.
            evicts = policy.startswith("allkeys") or (policy.startswith("volatile") and self._idle_ms)
            if evicts and memory.get("maxmemory"):
                return f"maxmemory-policy {policy}"
        return None

    async def _info(self, section: str) -> list[dict[str, Any]]:
        """From each primary that allows the command. Many ACLs do not."""
        primaries = await self._client.primaries()
        replies = [(await self._client.replies([("INFO", section)], primary))[0] for primary in primaries]
        return [reply for reply in replies if not isinstance(reply, StoreUnavailable)]

    async def was_emptied(self, earlier: bool = False) -> bool:
        return await self._markers.lost(earlier)

    async def mark_loaded(self) -> None:
        await self._markers.mark_loaded()

    async def all_events(self) -> AsyncIterator[list[Event]]:
        async for batch in self._members("user"):
            yield [
                event
                for key, scored in batch
                for event in events_of(key.removeprefix(self._users), fields_of([pair[0] for pair in scored]))
            ]

    async def all_impressions(self, since: int) -> AsyncIterator[list[tuple[str, str]]]:
        async for batch in self._members("pages"):
            yield [(user_of_pages(key), text) for key, scored in batch for text, at in scored if at >= since]

    async def _members(self, kind: str) -> AsyncIterator[list[tuple[str, list[tuple[str, float]]]]]:
        """Keys, each with some of its members and their scores."""
        async for page in self._keys(kind):
            for start in range(0, len(page), USERS_PER_DUMP_BATCH):
                positions = dict.fromkeys(page[start : start + USERS_PER_DUMP_BATCH], 0)
                while keys := list(positions):
                    scans = [("ZSCAN", key, positions[key], "COUNT", ROWS_PER_WRITE) for key in keys]
                    replies = dict(zip(keys, await self._client.pipeline(scans), strict=True))
                    positions = {key: position for key, (position, _) in replies.items() if position}
                    yield [(key, scored) for key, (_, scored) in replies.items()]

    async def all_rows(self) -> AsyncIterator[list[Written]]:
        for kind in ("user", "pages"):
            async for page in self._keys(kind):
                users = [
                    key.removeprefix(self._users) if kind == "user" else user_of_pages(key) for key in page
                ]
                for start in range(0, len(users), USERS_PER_DUMP_BATCH):
                    yield await self._whole(users[start : start + USERS_PER_DUMP_BATCH], kind == "user")

    async def _whole(self, users: list[str], with_events: bool) -> list[Written]:
        """Of these users, those who have events or those who have none, so that each is read once."""
        keys = [user_keys(self._prefix, user_id) for user_id in users]
        reads = [("ZRANGE", key, -MOST_ROWS_RECOUNTED, -1) for own in keys for key in (own.events, own.shown)]
        replies = await self._client.pipeline(reads)
        written, counted = [], []
        for user_id, own, events, shown in zip(users, keys, replies[::2], replies[1::2], strict=True):
            if bool(events) != with_events:
                continue
            with suppress(MalformedHistory):  # one such user must not stop a recount
                items, activity = _activity(events, shown)
                written.append(all_added(user_id, items, activity))
                if events and shown:
                    counted.append(("ZADD", own.counted, "GT", activity.times[-1], MARK))
        await self._client.pipeline(counted)
        return written

    async def close(self) -> None:
        await self._reads.finish()
        await self._client.close()


def _drop_before(key: str, timestamp: int) -> Command:
    return ("ZREMRANGEBYSCORE", key, "-inf", f"({timestamp}")


def _in_lower_case(fields: list[str]) -> list[str]:
    """A member may say `Buy`, and then the same event may be there again as `buy`."""
    behaviors = "".join(fields[1::3])
    if behaviors == behaviors.lower():
        return fields
    events = dict.fromkeys(zip(fields[::3], map(behavior_name, fields[1::3]), fields[2::3], strict=True))
    return [field for event in events for field in event]


def _activity(events: list[str], shown: list[str]) -> tuple[list[str], Activity]:
    did, saw = _in_lower_case(fields_of(events)), fields_of(shown, 2)
    return did[::3], Activity(did[1::3], times_of(did[2::3]), saw[::2], times_of(saw[1::2]))
