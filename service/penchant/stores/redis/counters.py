"""The items' counters in Redis: a hash of records, and a sorted set of the revision of each."""

from collections.abc import Sequence

import numpy as np

from penchant.signals.counters import EMPTY, FIELDS, HALF_LIVES, IDLE_LIMIT, OVERALL
from penchant.stores.base import RECORDS_PER_PAGE, CounterPage, StoredCounters
from penchant.stores.redis.client import RedisClient
from penchant.stores.redis.topology import BinaryCommand

WRITER_MEMORY = 24 * 3600 * 10**6  # microseconds for which a writer's last number is kept

# As `signals.counters.merged`. ARGV: the writer, its number, then ids and changes.
ADD = f"""
if redis.call('ZADD', KEYS[3], 'GT', 'CH', ARGV[2], ARGV[1]) == 0 then return end
local layout, half_lives = '<{"d" * FIELDS}', {{{", ".join(map(str, HALF_LIVES.values()))}}}
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local revision = math.max(tonumber(redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2] or 0), now)
for i = 3, #ARGV, 2 do
    local record, stored = ARGV[i + 1], redis.call('HGET', KEYS[1], ARGV[i])
    if stored then
        local new, old = {{struct.unpack(layout, record)}}, {{struct.unpack(layout, stored)}}
        if old[1] > new[1] then new, old = old, new end
        local age = new[1] - old[1]
        if age <= {IDLE_LIMIT} then
            new[2] = math.min(new[2], old[2])
            for field = 3, {FIELDS} do
                new[field] = new[field] + old[field] * 2 ^ (-age / half_lives[(field - 3) % #half_lives + 1])
            end
        end
        record = struct.pack(layout, unpack(new, 1, {FIELDS}))
    end
    revision = revision + 1
    redis.call('HSET', KEYS[1], ARGV[i], record)
    redis.call('ZADD', KEYS[2], string.format('%.0f', revision), ARGV[i])
end
redis.call('ZREMRANGEBYSCORE', KEYS[3], '-inf', string.format('%.0f', ARGV[2] - {WRITER_MEMORY}))
"""
# The idle ones are those that were written longest ago. Returns how many went.
FORGET = f"""
local overall, count = redis.call('HGET', KEYS[1], '{OVERALL}'), 0
for _, id in ipairs(overall and redis.call('ZRANGE', KEYS[2], 0, 499) or {{}}) do
    local record = redis.call('HGET', KEYS[1], id)
    if not record or struct.unpack('<d', record) < struct.unpack('<d', overall) - {IDLE_LIMIT} then
        redis.call('HDEL', KEYS[1], id)
        count = count + redis.call('ZREM', KEYS[2], id)
    end
end
return count
"""


class RedisCounters(StoredCounters):
    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client = client
        self._keys = [f"{prefix}{{counters}}:{name}" for name in ("records", "revisions", "writers")]

    async def add(self, ids: Sequence[str], records: np.ndarray, writer: str, number: int) -> None:
        pairs = zip(ids, map(np.ndarray.tobytes, records.astype("<f8", copy=False)), strict=True)
        await self._client.call(
            "EVAL", ADD, 3, *self._keys, writer, number, *(w for pair in pairs for w in pair)
        )

    async def changed(self, revision: int) -> CounterPage:
        """A record that changes between the two reads gets a later revision, and so is read again."""
        after = (f"({revision}", "+inf", "WITHSCORES", "LIMIT", 0, RECORDS_PER_PAGE)
        changed = await self._client.call("ZRANGEBYSCORE", self._keys[1], *after)
        if not changed:
            return CounterPage([], np.empty((0, FIELDS)), revision)
        [stored] = await self._client.pipeline([BinaryCommand(("HMGET", self._keys[0], *changed[::2]))])
        empty = EMPTY.astype("<f8").tobytes()
        records = np.frombuffer(b"".join([record or empty for record in stored]), "<f8")
        return CounterPage(changed[::2], records.reshape(-1, FIELDS), int(float(changed[-1])))

    async def forget_idle(self) -> None:
        while await self._client.call("EVAL", FORGET, 2, *self._keys[:2]):
            pass

    async def clear(self) -> None:
        await self._client.call("UNLINK", *self._keys[:2])
