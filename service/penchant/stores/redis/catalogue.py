"""The live catalogue in Redis: a hash of items, and a sorted set of the revision of each.

Both keys share a hash slot, so that one script can merge an item and record the change.
"""

from collections.abc import Sequence

import orjson

from penchant.history import Item
from penchant.stores.base import ITEMS_PER_PAGE, Cursor
from penchant.stores.redis.client import RedisClient, pack

ITEMS_PER_SCRIPT = 200  # Redis serves nobody else while a script runs

# Attribute values stay JSON text inside the record: Lua would round numbers and turn [] into {}.
MERGE = """
local now = redis.call('TIME')
local newest = redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2] or 0
local revision = math.max(tonumber(newest), now[1] * 1000000 + now[2])
for i = 1, #ARGV, 2 do
    local stored = redis.call('HGET', KEYS[1], ARGV[i])
    local item = stored and cjson.decode(stored) or {attributes = {}, available = true}
    local change, changed = cjson.decode(ARGV[i + 1]), not stored
    for name, value in pairs(change.attributes) do
        changed = changed or item.attributes[name] ~= value
        item.attributes[name] = value
    end
    if change.available ~= cjson.null and change.available ~= item.available then
        item.available, changed = change.available, true
    end
    if changed then
        revision = revision + 1
        redis.call('HSET', KEYS[1], ARGV[i], cjson.encode(item))
        redis.call('ZADD', KEYS[2], string.format('%.0f', revision), ARGV[i])
    end
end
"""

CHANGES = """
local after = ARGV[1]
if tonumber(redis.call('ZSCORE', KEYS[2], ARGV[2]) or 0) < tonumber(after) then after = '0' end
local ids = redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. after, '+inf', 'LIMIT', 0, ARGV[3])
if #ids == 0 then return {after, ids, {}} end
return {redis.call('ZSCORE', KEYS[2], ids[#ids]), ids, redis.call('HMGET', KEYS[1], unpack(ids))}
"""


class RedisCatalogue:
    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client = client
        self._keys = (prefix + "{catalogue}:items", prefix + "{catalogue}:revisions")

    async def put(self, items: Sequence[Item]) -> None:
        for start in range(0, len(items), ITEMS_PER_SCRIPT):
            arguments: list[str | bytes] = []
            for item in items[start : start + ITEMS_PER_SCRIPT]:
                attributes = {name: orjson.dumps(value).decode() for name, value in item.attributes.items()}
                change = {"attributes": attributes, "available": item.available}
                arguments += (item.item_id, orjson.dumps(change))
            await self._client.call(self._keys[0], pack("EVAL", MERGE, 2, *self._keys, *arguments))

    async def changes(self, cursor: Cursor) -> tuple[list[Item], Cursor]:
        script = pack("EVAL", CHANGES, 2, *self._keys, *cursor, ITEMS_PER_PAGE)
        revision, ids, records = await self._client.call(self._keys[0], script)
        items = [_item(item_id, record) for item_id, record in zip(ids, records, strict=True) if record]
        return items, Cursor(int(float(revision)), ids[-1] if ids else cursor.item_id)


def _item(item_id: str, text: str) -> Item:
    record = orjson.loads(text)
    attributes = {name: orjson.loads(value) for name, value in record["attributes"].items()}
    return Item(item_id, attributes, record["available"])
