"""Histories in Redis: one sorted set for each user. docs/stores.md gives the format for other writers.

A member is `item NUL behaviour NUL timestamp`, and its score is the timestamp. Redis orders equal scores
by their members' bytes, and NUL sorts before any byte of an id, so the set is in history order.
"""

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Hashable, Sequence
from typing import Any

from penchant.errors import StoreUnavailable
from penchant.history import Event, HistoryRule, Item
from penchant.names import behavior_name
from penchant.stores.base import APPEND_HORIZON_MS, Cursor, Store, StoreOptions, stamped
from penchant.stores.redis.catalogue import RedisCatalogue
from penchant.stores.redis.client import RedisClient
from penchant.stores.redis.markers import LossMarkers
from penchant.stores.redis.reads import SharedReads
from penchant.stores.redis.topology import Command
from penchant.stores.redis.url import parse_url

FORMAT_VERSION = 1
COMMANDS_PER_EXCHANGE = 1000
EVENTS_PER_COMMAND = 1000  # Redis serves nobody else while it runs one
LONGEST_SHARED_READ = 256  # events. A longer one would hold up those that share its round trip
KEYS_PER_SCAN = 1000
SCANS_PER_CALL = 50
USERS_PER_DUMP_BATCH = 100
MALFORMED = (
    "a history in Redis holds a member that is not ITEM NUL BEHAVIOR NUL MILLISECONDS: "
    "mend the program that wrote it, and remove the member or delete the user"
)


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
        self._idle_ms = math.ceil((options.expire_idle_seconds or 0) * 1000)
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
        return _events(user_id, fields)

    async def _newest(self, user_id: str, count: int, spare: int = 0) -> list[str]:
        if count <= 0:
            return []
        key = self._users + user_id
        reader = self._reads if count <= LONGEST_SHARED_READ else self._client
        [members] = await reader.pipeline([("ZRANGE", key, -count - spare, -1)])
        fields = _fields(members)
        behaviors = "".join(fields[1::3])
        if behaviors == behaviors.lower():
            return fields[-3 * count :] if spare else fields
        # A member may say `Buy`, and then the same event may be there again as `buy`.
        events = dict.fromkeys(zip(fields[::3], map(behavior_name, fields[1::3]), fields[2::3], strict=True))
        if len(events) < count and len(members) == count + spare:
            return await self._newest(user_id, count, 2 * spare + count)
        return [field for event in list(events)[-count:] for field in event]

    async def add(self, events: Sequence[Event]) -> None:
        by_user: dict[str, list[str]] = defaultdict(list)
        for user_id, timestamp, item_id, behavior in events:
            score = str(timestamp)
            by_user[user_id] += (score, f"{item_id}\0{behavior}\0{score}")
        commands: list[Command] = []
        for user_id, words in by_user.items():
            key, step = self._users + user_id, 2 * EVENTS_PER_COMMAND
            commands += [("ZADD", key, *words[at : at + step]) for at in range(0, len(words), step)]
            commands += self._retention(key)
            if len(commands) >= COMMANDS_PER_EXCHANGE:
                await self._client.pipeline(commands)
                commands = []
        await self._client.pipeline(commands)

    async def append(self, events: Sequence[Event]) -> None:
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
        await self.add(stamped(events, firsts))

    def _retention(self, key: str) -> list[Command]:
        """What follows each write. PERSIST lifts an expiry that earlier settings left."""
        expiry = ("PEXPIRE", key, self._idle_ms) if self._idle_ms else ("PERSIST", key)
        keep = self.options.keep_events
        return [("ZREMRANGEBYRANK", key, 0, -keep - 1), expiry] if keep else [expiry]

    async def delete_user(self, user_id: str) -> None:
        await self._client.call("UNLINK", self._users + user_id)

    async def put_items(self, items: Sequence[Item]) -> None:
        await self._catalogue.put(items)

    async def item(self, item_id: str) -> Item | None:
        return await self._catalogue.get(item_id)

    async def changed_items(self, cursor: Cursor | None) -> tuple[list[Item], Cursor]:
        return await self._catalogue.changes(cursor or Cursor())

    async def sample_users(self, limit: int) -> list[str]:
        found: set[str] = set()
        pages = self._user_keys()
        for _ in range(SCANS_PER_CALL):
            if len(found) >= limit or (keys := await anext(pages, None)) is None:
                break
            found.update(keys)
        return [key.removeprefix(self._users) for key in sorted(found)[:limit]]

    async def _user_keys(self) -> AsyncIterator[list[str]]:
        for primary in await self._client.primaries():
            position = None
            while position != 0:
                scan = ("SCAN", position or 0, "MATCH", self._users + "*", "COUNT", KEYS_PER_SCAN)
                position, keys = await self._client.call(*scan, primary=primary)
                yield keys

    async def ping(self) -> None:
        # A read, because a server that is cut off from its cluster still answers PING.
        await self._newest("", 1)

    async def expire(self) -> None:
        """Redis drops idle users itself. This adds or lifts the expiry of keys from other settings."""
        if not self._idle_ms and not await self._has_expiring_keys():
            return
        # Users vanish until their expiry is lifted, so the first such sweep does not pause.
        scans = range(SCANS_PER_CALL) if self._idle_ms or self._swept_once else itertools.count()
        change = ("PEXPIRE", self._idle_ms, "NX") if self._idle_ms else ("PERSIST",)
        sweep, self._sweep = self._sweep or self._user_keys(), None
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

    async def was_emptied(self) -> bool:
        return await self._markers.lost()

    async def mark_loaded(self) -> None:
        await self._markers.mark_loaded()

    async def all_events(self) -> AsyncIterator[list[Event]]:
        async for page in self._user_keys():
            for start in range(0, len(page), USERS_PER_DUMP_BATCH):
                positions = dict.fromkeys(page[start : start + USERS_PER_DUMP_BATCH], 0)
                while keys := list(positions):
                    scans = [("ZSCAN", key, positions[key], "COUNT", EVENTS_PER_COMMAND) for key in keys]
                    replies = await self._client.pipeline(scans)
                    batch, positions = [], {}
                    for key, (position, scored) in zip(keys, replies, strict=True):
                        members = [member for member, _ in scored]
                        batch += _events(key.removeprefix(self._users), _fields(members))
                        if position:
                            positions[key] = position
                    yield batch

    async def close(self) -> None:
        await self._reads.finish()
        await self._client.close()


def _fields(members: list[str]) -> list[str]:
    """Item, behaviour and timestamp of each member in turn. One split costs far less than one each."""
    fields = "\0".join(members).split("\0") if members else []
    if len(fields) != 3 * len(members):
        raise StoreUnavailable(MALFORMED)
    return fields


def _events(user_id: str, fields: list[str]) -> list[Event]:
    columns = zip(fields[::3], fields[1::3], fields[2::3], strict=True)
    try:
        return [Event(user_id, int(timestamp), item_id, behavior) for item_id, behavior, timestamp in columns]
    except ValueError:
        raise StoreUnavailable(MALFORMED) from None
