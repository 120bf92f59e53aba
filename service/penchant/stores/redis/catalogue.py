"""The live catalogue in Redis: a hash of items, and a sorted set of the revision of each.

Both keys share a hash slot, so that one script can merge an item and record the change.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import orjson

from penchant.records.history import DELETED, MOST_ATTRIBUTES, Attributes, Item
from penchant.stores.base import BYTES_PER_PAGE, ITEMS_PER_PAGE, Cursor, too_many_attributes
from penchant.stores.redis.client import EVEN_IF_FULL, RedisClient

ITEMS_PER_SCRIPT = 200  # Redis serves nobody else while a script runs

# ARGV is "check" or "write", then each item's id and change. Returns the id of an item that would have too
# many attributes, or else a list of those that stay deleted.
# Values stay JSON text inside the record: Lua would round numbers and turn [] into {}.
MERGE = f"""
local function count(attributes)
    local names = 0
    for _ in pairs(attributes) do names = names + 1 end
    return names
end
local items, changed_ids, still_deleted = {{}}, {{}}, {{}}
for i = 2, #ARGV, 2 do
    local id, change = ARGV[i], cjson.decode(ARGV[i + 1])
    local item, changed = items[id], false
    if not item then
        local stored = redis.call('HGET', KEYS[1], id)
        item = stored and cjson.decode(stored) or {{attributes = {{}}, available = cjson.null}}
        items[id], changed = item, not stored
    end
    local deletes, is_deleted = change.attributes.{DELETED} == 'true', item.attributes.{DELETED} == 'true'
    if is_deleted and not deletes and change.available ~= true then
        table.insert(still_deleted, id)
        change = item
    elseif deletes ~= is_deleted then
        for name in pairs(item.attributes) do item.attributes[name] = deletes and 'null' or nil end
        item.attributes.{DELETED}, item.available, changed = 'false', true, true
    end
    local most = math.max({MOST_ATTRIBUTES}, count(item.attributes), count(change.attributes))
    for name, value in pairs(change.attributes) do
        changed = changed or item.attributes[name] ~= value
        item.attributes[name] = value
    end
    if count(item.attributes) > most then return id end
    if change.available ~= cjson.null and change.available ~= item.available then
        item.available, changed = change.available, true
    end
    if changed then table.insert(changed_ids, id) end
end
if ARGV[1] == 'check' then return {{}} end
local now = redis.call('TIME')
local newest = redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2] or 0
local revision = math.max(tonumber(newest), now[1] * 1000000 + now[2])
for offset, id in ipairs(changed_ids) do
    redis.call('HSET', KEYS[1], id, cjson.encode(items[id]))
    redis.call('ZADD', KEYS[2], string.format('%.0f', revision + offset), id)
end
return still_deleted
"""


class RedisCatalogue:
    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client = client
        self._items = prefix + "{catalogue}:items"
        self._revisions = prefix + "{catalogue}:revisions"

    async def put(self, items: Sequence[Item]) -> list[str]:
        scripts, still_deleted = list(_script_arguments(items)), []
        # One script stores all of its items or none. Several must all be checked before any writes.
        only_withdraws = all(
            item.is_deletion or (item.available is False and not item.attributes) for item in items
        )
        script = EVEN_IF_FULL + MERGE if only_withdraws else MERGE
        for mode in ("check", "write") if len(scripts) > 1 else ("write",):
            for arguments in scripts:
                reply = await self._client.call(
                    "EVAL", script, 2, self._items, self._revisions, mode, *arguments
                )
                if isinstance(reply, str):
                    raise too_many_attributes(reply)
                still_deleted += reply
        return still_deleted

    async def get(self, item_id: str) -> Item | None:
        record = await self._client.call("HGET", self._items, item_id)
        return Item(item_id, *_fields(record)) if record else None

    async def changes(self, cursor: Cursor) -> tuple[list[Item], Cursor]:
        """Plain reads, because Redis holds back a script while writes are paused, as in a failover.

        An item that changes between two of the reads gets a later revision, and so is read again.
        """
        after = ("ZRANGEBYSCORE", self._revisions, f"({cursor.revision}", "+inf", "WITHSCORES")
        revision, changed = await self._client.pipeline(
            [("ZSCORE", self._revisions, cursor.item_id), (*after, "LIMIT", 0, ITEMS_PER_PAGE)]
        )
        if (revision or 0) < cursor.revision:
            return await self.changes(Cursor())
        if not changed:
            return [], cursor
        ids = await self._first_page(changed[::2])
        records = zip(ids, await self._client.call("HMGET", self._items, *ids), strict=True)
        items = [Item(item_id, *_fields(record)) for item_id, record in records if record]
        return items, Cursor(int(float(changed[2 * len(ids) - 1])), ids[-1])

    async def _first_page(self, ids: list[str]) -> list[str]:
        total = 0
        for count, size in enumerate(await self._client.pipeline([("HSTRLEN", self._items, i) for i in ids])):
            if total >= BYTES_PER_PAGE:
                return ids[:count]
            total += size
        return ids


def _script_arguments(items: Sequence[Item]) -> Iterator[list[str | bytes]]:
    arguments: list[str | bytes] = []
    size = 0
    for item in items:
        attributes = {name: orjson.dumps(value).decode() for name, value in item.attributes.items()}
        change = orjson.dumps({"attributes": attributes, "available": item.available})
        arguments += (item.item_id, change)
        size += len(change)
        if size >= BYTES_PER_PAGE or len(arguments) == 2 * ITEMS_PER_SCRIPT:
            yield arguments
            arguments, size = [], 0
    if arguments:
        yield arguments


@lru_cache(64)  # deleted items share a few records
def _fields(text: str) -> tuple[Attributes, bool | None]:
    record = orjson.loads(text)
    return {name: orjson.loads(value) for name, value in record["attributes"].items()}, record["available"]
