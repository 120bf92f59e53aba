"""Histories in Redis: one sorted set for each user. docs/stores.md gives the format for other writers.

A member is `item NUL behaviour NUL timestamp`, and its score is the timestamp. Redis orders equal scores
by their members' bytes, and NUL sorts before any byte of an id, so the set is in history order.
"""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Sequence

from penchant.errors import StoreUnavailable
from penchant.history import Event, HistoryRule, Item
from penchant.stores.base import Cursor, Store, StoreOptions
from penchant.stores.redis.catalogue import RedisCatalogue
from penchant.stores.redis.client import RedisClient, pack
from penchant.stores.redis.reads import SharedReads
from penchant.stores.redis.url import parse_url

FORMAT_VERSION = 1
USERS_PER_EXCHANGE = 500
LONGEST_SHARED_READ = 256  # events. A longer one would hold up those that go with it
KEYS_PER_SCAN = 1000
SCANS_PER_CALL = 50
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
        self._users = prefix + "user:"
        self._idle_ms = math.ceil((options.expire_idle_seconds or 0) * 1000)
        self._sweep: AsyncIterator[list[str]] | None = None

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
            window = 2 * window * rule.length // max(len(items), 1)  # twice what this share suggests

    async def events(self, user_id: str, limit: int | None = None) -> list[Event]:
        fields = await self._newest(user_id, self.options.look_back if limit is None else limit)
        return _events(user_id, fields)

    async def _newest(self, user_id: str, count: int) -> list[str]:
        if count <= 0:
            return []
        key = self._users + user_id
        reader = self._reads if count <= LONGEST_SHARED_READ else self._client
        return _fields(await reader.call(key, pack("ZRANGE", key, -count, -1)))

    async def add(self, events: Sequence[Event]) -> None:
        arguments: dict[str, list[str | int]] = defaultdict(list)
        for user_id, timestamp, item_id, behavior in events:
            arguments[self._users + user_id] += (timestamp, f"{item_id}\0{behavior}\0{timestamp}")
        users = list(arguments)
        for start in range(0, len(users), USERS_PER_EXCHANGE):
            keys = users[start : start + USERS_PER_EXCHANGE]
            commands = [pack("ZADD", key, *arguments[key]) for key in keys]
            if not self._idle_ms:
                # An expiry left from earlier settings would otherwise take an active user's history.
                commands += [pack("PERSIST", key) for key in keys]
            await self._write(keys, commands)

    async def _write(self, keys: Sequence[str], commands: list[bytes]) -> None:
        """Send `commands`, which go through `keys` once or more in order, and apply retention."""
        if keep := self.options.keep_events:
            commands += [pack("ZREMRANGEBYRANK", key, 0, -keep - 1) for key in keys]
        if self._idle_ms:
            commands += [pack("PEXPIRE", key, self._idle_ms) for key in keys]
        await self._client.pipeline([*keys] * (len(commands) // len(keys)), commands)

    async def delete_user(self, user_id: str) -> None:
        key = self._users + user_id
        await self._client.call(key, pack("UNLINK", key))

    async def put_items(self, items: Sequence[Item]) -> None:
        await self._catalogue.put(items)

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
            while position != "0":
                scan = pack("SCAN", position or 0, "MATCH", self._users + "*", "COUNT", KEYS_PER_SCAN)
                position, keys = await self._client.ask(primary, scan)
                yield keys

    async def ping(self) -> None:
        # A read, because a server that is cut off from its cluster still answers PING.
        await self._newest("", 1)

    async def expire(self) -> None:
        """Redis drops idle users itself. This starts the clock for those written with no expiry."""
        if not self._idle_ms:
            return
        sweep, self._sweep = self._sweep or self._user_keys(), None
        for _ in range(SCANS_PER_CALL):
            if (keys := await anext(sweep, None)) is None:
                return
            if keys:
                await self._client.pipeline(keys, [pack("PEXPIRE", key, self._idle_ms, "NX") for key in keys])
        self._sweep = sweep

    async def all_events(self) -> AsyncIterator[list[Event]]:
        async for page in self._user_keys():
            for start in range(0, len(page), 100):
                positions = dict.fromkeys(page[start : start + 100], "0")
                while keys := list(positions):
                    scans = [pack("ZSCAN", key, positions[key], "COUNT", 1000) for key in keys]
                    replies = await self._client.pipeline(keys, scans)
                    batch, positions = [], {}
                    for key, (position, members_and_scores) in zip(keys, replies, strict=True):
                        batch += _events(key.removeprefix(self._users), _fields(members_and_scores[::2]))
                        if position != "0":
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
