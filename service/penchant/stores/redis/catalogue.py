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

# ARGV is "check" or "write", then each item's id and change. Returns the id of an item that would have
# too many attributes. Values stay JSON text inside the record: Lua would round numbers and turn [] into {}.
MERGE = f"""
local function count(attributes)
    local names = 0
    for _ in pairs(attributes) do names = names + 1 end
    return names
end
local items, changed_ids = {{}}, {{}}
for i = 2, #ARGV, 2 do
    local id, change = ARGV[i], cjson.decode(ARGV[i + 1])
    local item, changed = items[id], false
    if not item then
        local stored = redis.call('HGET', KEYS[1], id)
        item = stored and cjson.decode(stored) or {{attributes = {{}}, available = cjson.null}}
        items[id], changed = item, not stored
    end
    if (change.attributes.{DELETED} == 'true') ~= (item.attributes.{DELETED} == 'true') then
        item.attributes, item.available, changed = {{{DELETED} = 'false'}}, true, true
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
if ARGV[1] == 'check' then return end
local now = redis.call('TIME')
local newest = redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2] or 0
local revision = math.max(tonumber(newest), now[1] * 1000000 + now[2])
for offset, id in ipairs(changed_ids) do
    redis.call('HSET', KEYS[1], id, cjson.encode(items[id]))
    redis.call('ZADD', KEYS[2], string.format('%.0f', revision + offset), id)
end
"""

# ARGV is a cursor. Returns the page's last revision, then each item's id and record.
# Without its first line, Redis would hold the script back while writes are paused, as in a failover.
CHANGES = f"""#!lua flags=no-writes
local revision, size, page = ARGV[1], 0, {{0}}
if tonumber(redis.call('ZSCORE', KEYS[2], ARGV[2]) or 0) < tonumber(revision) then revision = '0' end
local ids = redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. revision, '+inf', 'LIMIT', 0, {ITEMS_PER_PAGE})
for _, id in ipairs(ids) do
    local record = redis.call('HGET', KEYS[1], id)
    if record then
        page[#page + 1], page[#page + 2], size = id, record, size + #record
    end
    if size >= {BYTES_PER_PAGE} then break end
end
page[1] = #page > 1 and redis.call('ZSCORE', KEYS[2], page[#page - 1]) or revision
return page
"""


class RedisCatalogue:
    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client = client
        self._items = prefix + "{catalogue}:items"
        self._keys = self._items, prefix + "{catalogue}:revisions"

    async def put(self, items: Sequence[Item]) -> None:
        scripts = list(_script_arguments(items))
        # One script stores all of its items or none. Several must all be checked before any writes.
        only_withdraws = all(
            item.is_deletion or (item.available is False and not item.attributes) for item in items
        )
        script = EVEN_IF_FULL + MERGE if only_withdraws else MERGE
        for mode in ("check", "write") if len(scripts) > 1 else ("write",):
            for arguments in scripts:
                if item_id := await self._client.call("EVAL", script, 2, *self._keys, mode, *arguments):
                    raise too_many_attributes(item_id)

    async def get(self, item_id: str) -> Item | None:
        record = await self._client.call("HGET", self._items, item_id)
        return Item(item_id, *_fields(record)) if record else None

    async def changes(self, cursor: Cursor) -> tuple[list[Item], Cursor]:
        revision, *page = await self._client.call("EVAL", CHANGES, 2, *self._keys, *cursor)
        revision, ids, records = int(float(revision)), page[::2], page[1::2]
        if not ids:
            return [], cursor if revision else Cursor()
        items = [Item(item_id, *_fields(record)) for item_id, record in zip(ids, records, strict=True)]
        return items, Cursor(revision, ids[-1])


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


@lru_cache(4)  # deleted items all have one record
def _fields(text: str) -> tuple[Attributes, bool | None]:
    record = orjson.loads(text)
    return {name: orjson.loads(value) for name, value in record["attributes"].items()}, record["available"]
