"""The store on Redis. `keys` gives a user's keys, and docs/stores.md the format for other writers."""

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson

from penchant.errors import StoreUnavailable
from penchant.records.history import Event, Impression, Item
from penchant.records.timestamps import now_ms
from penchant.stores.base import (
    APPEND_HORIZON_MS,
    DELETIONS_PER_PAGE,
    MOST_ROWS_COUNTED,
    Cursor,
    Merge,
    Store,
    StoreOptions,
    stamped,
)
from penchant.stores.encoding import (
    BETWEEN_EVENTS,
    StoredRows,
    distinct_events,
    event_text,
    outline_of,
    page_bytes,
    page_of,
    page_text,
)
from penchant.stores.ledger import LIVE, SHARES
from penchant.stores.redis.catalogue import RedisCatalogue
from penchant.stores.redis.client import RedisClient, even_if_full, in_halves
from penchant.stores.redis.keys import UserKeys
from penchant.stores.redis.ledger import RedisLedger
from penchant.stores.redis.markers import LossMarkers
from penchant.stores.redis.sharing import SharedExchanges
from penchant.stores.redis.topology import BinaryCommand, Command
from penchant.stores.redis.url import parse_url

FORMAT_VERSION = 1
LONGEST_SHARED_READ = 512  # events. A longer one would hold up those that share its round trip
ROWS_PER_COMMAND = 1000  # Redis serves nobody else while it runs a command
COMMANDS_PER_EXCHANGE = 1000
USUAL_ROWS = 2000  # of one user. More are read in several exchanges
KEYS_PER_SCAN = 1000
SCANS_PER_CALL = 50
SECONDS_BETWEEN_SWEEPS = 5.0
USERS_PER_DUMP_BATCH = 100


class RedisStore(Store):
    ledger: RedisLedger

    def __init__(self, url: str, options: StoreOptions) -> None:
        parsed = parse_url(url)
        prefix = self._prefix = f"penchant:v{FORMAT_VERSION}:{options.namespace}:"
        self.description = parsed.description
        self.options = options
        self._client = RedisClient(parsed, options.timeout)
        self._shared = SharedExchanges(self._client)
        self._catalogue = RedisCatalogue(self._client, prefix)
        self._is_cluster = parsed.topology == "cluster"
        self._markers = LossMarkers(self._client, prefix, clustered=self._is_cluster)
        self._keys = UserKeys(prefix)
        self._idle_ms = math.ceil((options.expire_idle_seconds or 0) * 1000)
        self.ledger = RedisLedger(self._client, prefix)
        self._sweeps: dict[str, AsyncIterator[list[str]]] = {}  # those that are under way, by purpose
        self._next_sweep = 0.0
        self._expiries_checked = False

    def shard(self, user_id: str) -> Hashable:
        return self._client.shard(self._keys.events(user_id))

    async def newest(self, user_id: str, events: int, pages: int) -> StoredRows:
        reader = self._shared if events <= LONGEST_SHARED_READ else self._client
        members, *rest = await reader.pipeline(self._reading(user_id, events, pages))
        return StoredRows(BETWEEN_EVENTS.join(members), rest[0] if rest else [])

    def _reading(self, user_id: str, events: int, pages: int) -> list[Command]:
        reads: list[Command] = [BinaryCommand(("ZRANGE", self._keys.events(user_id), -events, -1))]
        return [*reads, BinaryCommand(("ZRANGE", self._keys.pages(user_id), -pages, -1))] if pages else reads

    async def whole(self, users: Sequence[str]) -> list[StoredRows]:
        return await in_halves(self._whole, users)

    async def _whole(self, users: Sequence[str]) -> list[StoredRows]:
        reads = [read for user_id in users for read in self._reading(user_id, USUAL_ROWS, USUAL_ROWS)]
        replies = [_or_empty(reply) for reply in await self._client.replies(reads)]
        for at, (_, key, *_) in enumerate(reads):
            if len(replies[at]) == USUAL_ROWS:
                replies[at] = await self._in_parts(key)
        return list(map(StoredRows, map(BETWEEN_EVENTS.join, replies[::2]), replies[1::2]))

    async def _in_parts(self, key: str) -> list[bytes]:
        """A change meanwhile may shift the ranks, but it also marks the user to be read again."""
        members, count = [], await self._client.call("ZCARD", key)
        for start in range(max(count - MOST_ROWS_COUNTED, 0), count, USUAL_ROWS):
            [part] = await self._client.pipeline(
                [BinaryCommand(("ZRANGE", key, start, start + USUAL_ROWS - 1))]
            )
            members += part
        return members

    async def pages_at(self, user_id: str, timestamp: int) -> list[bytes]:
        read = BinaryCommand(("ZRANGE", self._keys.pages(user_id), timestamp, timestamp, "BYSCORE"))
        return (await self._shared.pipeline([read]))[0]

    async def add(
        self, events: Sequence[Event], impressions: Sequence[Impression] = (), kind: str = LIVE
    ) -> int | None:
        members: dict[str, list[Any]] = defaultdict(list)  # scores and members in turn, as are the pages
        pages: dict[str, list[Any]] = defaultdict(list)
        # Newest first, because Redis looks for a member's place from the oldest end of a small set.
        for event in reversed(events):
            members[event[0]] += event[1], event_text(event)
        for page in self.options.unexpired(reversed(impressions)):
            pages[page.user_id] += page.timestamp, page_bytes(page)
        commands: list[Command] = []
        for user_id, scored in pages.items():
            commands += _adding(self._keys.pages(user_id), scored)
        for user_id, scored in members.items():
            commands += _adding(key := self._keys.events(user_id), scored)
            commands += self._retention(key)
        ending = [*self.ledger.marking(members | pages, kind), ("LLEN", self._prefix + "deletions")]
        if not self._is_cluster and len(events) + len(impressions) <= ROWS_PER_COMMAND:
            return (await self._shared.pipeline(commands + ending))[-1]
        await self._send(commands)
        with suppress(StoreUnavailable):  # one shard's failure must not stop all writes. A sweep finds these
            return (await self._client.pipeline(ending))[-1]
        return None

    def _retention(self, key: str) -> list[Command]:
        """What follows each write of events. PERSIST lifts an expiry that earlier settings left."""
        keep = self.options.keep_events
        commands: list[Command] = [("ZREMRANGEBYRANK", key, 0, -keep - 1)] if keep else []
        if self._idle_ms:
            return [*commands, ("PEXPIRE", key, self._idle_ms)]
        return commands if self._expiries_checked else [*commands, ("PERSIST", key)]

    async def _send(self, commands: Sequence[Command]) -> list[Any]:
        replies = []
        for part in _parts(commands, COMMANDS_PER_EXCHANGE):
            replies += await self._client.pipeline(part)
        return replies

    async def append(self, events: Sequence[Event]) -> None:
        """A short-lived counter for each user hands out milliseconds. A retried command only skips some."""
        now, counts = now_ms(), Counter(event.user_id for event in events)
        commands: list[Command] = []
        for user_id, count in counts.items():
            key = self._keys.clock(user_id)
            commands += [("ZADD", key, "GT", now, "next"), ("ZINCRBY", key, count, "next")]
            commands += [("PEXPIRE", key, APPEND_HORIZON_MS)]
        ends = (await (self._shared.pipeline if len(counts) == 1 else self._send)(commands))[1::3]
        firsts = {user: int(float(end)) - n for (user, n), end in zip(counts.items(), ends, strict=True)}
        await self.add(stamped(events, firsts))

    async def remove(self, user_id: str, events: Sequence[bytes], pages: Sequence[bytes]) -> None:
        keys = self._keys
        commands: list[Command] = [("UNLINK", key) for key in keys.of_page_format_1(user_id)]
        for key, members in ((keys.events(user_id), events), (keys.pages(user_id), pages)):
            commands += [("ZREM", key, *part) for part in _parts(members, ROWS_PER_COMMAND)]
        await self._send(commands)
        await self.ledger.mark([user_id])

    async def delete_user(self, user_id: str) -> None:
        await self._client.pipeline([("UNLINK", key) for key in self._keys.all_of(user_id)])
        await self.ledger.mark([user_id])

    async def add_merges(self, merges: Sequence[Merge]) -> None:
        await self._send([("SADD", *member) for member in self._both_ways(merges)])

    async def drop_merges(self, merges: Sequence[Merge]) -> None:
        await self._send([("SREM", *member) for member in self._both_ways(merges)])

    def _both_ways(self, merges: Iterable[Merge]) -> Iterator[tuple[str, bytes]]:
        for merge in merges:
            for key in self._keys.sessions(merge.account), self._keys.accounts(merge.session):
                yield key, orjson.dumps(tuple(merge))

    async def merges_of(self, sessions: Sequence[str]) -> list[Merge]:
        return await self._merges_at(map(self._keys.accounts, sessions))

    async def merges_into(self, account: str) -> list[Merge]:
        return await self._merges_at([self._keys.sessions(account)])

    async def _merges_at(self, keys: Iterable[str]) -> list[Merge]:
        found = await self._send([("SMEMBERS", key) for key in keys])
        return [Merge(*orjson.loads(member)) for members in found for member in members]

    async def add_deletions(self, deletions: Sequence[str]) -> None:
        key = self._prefix + "deletions"
        await self._send(
            [even_if_full(("RPUSH", key, *part)) for part in _parts(deletions, ROWS_PER_COMMAND)]
        )

    async def deletions(self, start: int) -> list[str]:
        return await self._client.call(
            "LRANGE", self._prefix + "deletions", start, start + DELETIONS_PER_PAGE - 1
        )

    async def notes(self, *names: str) -> list[str | None]:
        return await self._client.pipeline([("GET", f"{self._prefix}note:{name}") for name in names])

    async def set_note(
        self, name: str, value: str, seconds: float | None = None, *, replace: bool = True
    ) -> str | None:
        key, lapse = f"{self._prefix}note:{name}", ("PX", math.ceil(seconds * 1000)) if seconds else ()
        change = ("SET", key, value, "GET", *lapse, *([] if replace else ["NX"]))
        return await self._client.call(*even_if_full(change))

    async def put_items(self, items: Sequence[Item]) -> list[str]:
        return await self._catalogue.put(items)

    async def item(self, item_id: str) -> Item | None:
        return await self._catalogue.get(item_id)

    async def changed_items(self, cursor: Cursor | None) -> tuple[list[Item], Cursor]:
        return await self._catalogue.changes(cursor or Cursor())

    async def sample_users(self, limit: int) -> list[str]:
        found: set[str] = set()
        pages = self._users("user")
        for _ in range(SCANS_PER_CALL):
            if len(found) >= limit or (users := await anext(pages, None)) is None:
                break
            found.update(users)
        return sorted(found)[:limit]

    async def all_users(self, *, with_pages_alone: bool = False) -> AsyncIterator[list[str]]:
        for kind in ("user", "pages") if with_pages_alone else ("user",):
            async for users in self._users(kind):
                yield users

    async def _users(self, kind: str) -> AsyncIterator[list[str]]:
        """Those who have a key of this kind."""
        for primary in await self._client.primaries():
            position = None
            while position != 0:
                scan = ("SCAN", position or 0, "MATCH", f"{self._prefix}{kind}:*", "COUNT", KEYS_PER_SCAN)
                position, keys = await self._client.call(*scan, primary=primary)
                yield list(map(self._keys.user_of, keys))

    async def _next_of(self, purpose: str, afresh: AsyncIterator[list[str]]) -> list[str] | None:
        """The next users of a sweep that goes on from call to call. None ends it, as does a failure."""
        sweep = self._sweeps.pop(purpose, afresh)
        if (users := await anext(sweep, None)) is not None:
            self._sweeps[purpose] = sweep
        return users

    async def ping(self) -> None:
        # A read, because a server that is cut off from its cluster still answers PING.
        await self.newest("", 1, 0)

    async def sweep(self) -> None:
        """A stream job leaves no mark, and nor does Redis when it drops an idle user."""
        if time.monotonic() < self._next_sweep:
            return
        for _ in range(SCANS_PER_CALL):
            if (users := await self._next_of("changes", self._stored_or_counted())) is None:
                self._next_sweep = time.monotonic() + SECONDS_BETWEEN_SWEEPS
                return
            await self._mark_if_changed(users)
            if len(users) > KEYS_PER_SCAN / 10:
                return

    async def _stored_or_counted(self) -> AsyncIterator[list[str]]:
        sources = [self.all_users(with_pages_alone=True), *map(self.ledger.counted_users, range(SHARES))]
        for source in sources:
            async for users in source:
                yield users

    async def _mark_if_changed(self, users: list[str]) -> None:
        reads: list[Command] = []
        for user_id in users:
            reads += [("ZCARD", self._keys.events(user_id)), ("ZCARD", self._keys.pages(user_id))]
            reads += [*self._reading(user_id, 1, 0), self.ledger.reading_outline(user_id)]
        replies = iter(await self._client.replies(reads))
        changed = []
        for user_id, events, pages, newest, counted in zip(users, *[replies] * 4, strict=False):
            if type(events) is type(pages) is int:  # or else another program has a key of that name
                sizes = min(events, MOST_ROWS_COUNTED), min(pages, MOST_ROWS_COUNTED)
                if outline_of(*sizes, b"".join(newest)) != int(counted or 0):
                    changed.append(user_id)
        await self.ledger.mark(changed, LIVE)

    async def expire(self) -> None:
        await self._expire_users()
        oldest = self.options.oldest_impression()
        for _ in range(0 if oldest is None else SCANS_PER_CALL):
            if (users := await self._next_of("old pages", self._users("pages"))) is None:
                return
            await self._send(
                [("ZREMRANGEBYSCORE", self._keys.pages(id_), "-inf", f"({oldest}") for id_ in users]
            )

    async def _expire_users(self) -> None:
        """Redis drops idle users itself. This adds or lifts the expiry of keys from other settings."""
        if self._idle_ms or await self._has_expiring_keys():
            # Users vanish until their expiry is lifted, so the first such sweep does not pause.
            scans = range(SCANS_PER_CALL) if self._idle_ms or self._expiries_checked else itertools.count()
            change = ("PEXPIRE", self._idle_ms, "NX") if self._idle_ms else ("PERSIST",)
            for _ in scans:
                if (users := await self._next_of("idle users", self._users("user"))) is None:
                    break
                await self._send([(change[0], self._keys.events(id_), *change[1:]) for id_ in users])
        self._expiries_checked = True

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

    async def memory_used(self) -> float | None:
        limited = [memory for memory in await self._info("memory") if memory.get("maxmemory")]
        return max((memory["used_memory"] / memory["maxmemory"] for memory in limited), default=None)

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
        async for users in self._batches("user"):
            found = await self._members(list(map(self._keys.events, users)))
            pairs = zip(users, found, strict=True)
            yield [event for id_, scored in pairs for event in distinct_events(id_, sorted(scored))]

    async def all_impressions(self, since: int) -> AsyncIterator[list[tuple[str, str]]]:
        async for users in self._batches("pages"):
            found = await self._members(list(map(self._keys.pages, users)))
            yield [
                (user_id, page_text(page_of(user_id, page)))
                for user_id, scored in zip(users, found, strict=True)
                for page, timestamp in scored.items()
                if timestamp >= since
            ]

    async def _batches(self, kind: str) -> AsyncIterator[Sequence[str]]:
        async for users in self._users(kind):
            for batch in _parts(users, USERS_PER_DUMP_BATCH):
                yield batch

    async def _members(self, keys: list[str]) -> list[dict[bytes, float]]:
        """All of each key's, with their scores."""
        found: dict[str, dict[bytes, float]] = {key: {} for key in keys}
        positions = dict.fromkeys(keys, 0)
        while positions:
            scans = [
                BinaryCommand(("ZSCAN", *start, "COUNT", ROWS_PER_COMMAND)) for start in positions.items()
            ]
            replies = dict(zip(positions, await self._client.pipeline(scans), strict=True))
            positions = {key: position for key, (position, _) in replies.items() if position}
            for key, (_, scored) in replies.items():
                found[key].update(scored)
        return [found[key] for key in keys]

    async def close(self) -> None:
        await self._shared.finish()
        await self._client.close()


def _parts(values: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _adding(key: str, scored: list[Any]) -> list[Command]:
    if len(scored) <= 2 * ROWS_PER_COMMAND:
        return [("ZADD", key, *scored)]
    return [("ZADD", key, *part) for part in _parts(scored, 2 * ROWS_PER_COMMAND)]


def _or_empty(reply: Any) -> list[bytes]:
    """A key that another program gave the wrong type must not stop the counting of everyone else."""
    if isinstance(reply, StoreUnavailable) and "WRONGTYPE" not in str(reply):
        raise reply
    return reply if type(reply) is list else []
