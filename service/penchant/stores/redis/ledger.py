"""The ledger in Redis. Queues are streams, and a share's keys have one hash tag, for one script to change."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any

from penchant.stores.ledger import (
    ENTRIES_PER_READ,
    MARKS_PER_READ,
    QUIET,
    SHARES,
    SNAPSHOTS,
    USERS_PER_PAGE,
    Commit,
    Ledger,
    Pending,
    QueueEntry,
    marks_for,
    marks_queue,
    share_of,
)
from penchant.stores.redis.client import EVEN_IF_FULL, RedisClient, even_if_full, in_halves
from penchant.stores.redis.topology import BinaryCommand, Command

PER_MILLISECOND = 10**6
COUNTERS_BEFORE_SNAPSHOTS = "{counters}:records", "{counters}:revisions", "{counters}:writers", "mark:counted"

# ARGV: the head, the delta, the first mark that stays, the hold, and then each user's id, state and outline.
COMMIT = f"""{EVEN_IF_FULL}
local head, hold, marks, deltas, states, outlines = unpack(KEYS)
if (redis.call('GET', head) or '0-0') ~= ARGV[1] then return end
for i = 5, #ARGV, 3 do
    if ARGV[i + 2] == '0' then
        redis.call('HDEL', outlines, ARGV[i])
    else
        redis.call('HSET', outlines, ARGV[i], ARGV[i + 2])
    end
    if ARGV[i + 1] == '' then
        redis.call('HDEL', states, ARGV[i])
    else
        redis.call('HSET', states, ARGV[i], ARGV[i + 1])
    end
end
redis.call('XTRIM', marks, 'MINID', ARGV[3])
if ARGV[4] == '0' then redis.call('DEL', hold) else redis.call('SET', hold, '', 'PX', ARGV[4]) end
local place = redis.call('XADD', deltas, '*', 'entry', ARGV[2])
redis.call('SET', head, place)
return place
"""


class RedisLedger(Ledger):
    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client, self._prefix = client, prefix
        self._marks = [self._key(marks_queue(share)) for share in range(SHARES)]

    def _key(self, name: str) -> str:
        """`marks-3` lies at `{share-3}:marks`."""
        kind, _, share = name.partition("-")
        return f"{self._prefix}{{share-{share}}}:{kind}" if share else self._prefix + kind

    def marking(self, users: Iterable[str], kind: str) -> list[Command]:
        marks = marks_for(users, kind).items()
        return [("XADD", self._marks[share], "*", "entry", content) for share, content in marks]

    async def mark(self, users: Iterable[str], kind: str = QUIET) -> None:
        await self._client.pipeline(list(map(even_if_full, self.marking(users, kind))))

    async def oldest_marks(self) -> list[int | None]:
        return await self._first_marks("XRANGE", "-", "+")

    async def newest_marks(self) -> list[int | None]:
        return await self._first_marks("XREVRANGE", "+", "-")

    async def _first_marks(self, command: str, *bounds: str) -> list[int | None]:
        reads = [BinaryCommand((command, key, *bounds, "COUNT", 1)) for key in self._marks]
        return [_place(found[0][0]) if found else None for found in await self._client.pipeline(reads)]

    async def pending(self, share: int) -> Pending:
        head, is_held, marks = await self._client.pipeline(
            [
                BinaryCommand(("GET", self._key(f"head-{share}"))),
                ("EXISTS", self._key(f"hold-{share}")),
                self._reading(marks_queue(share), 0, MARKS_PER_READ),
            ]
        )
        return Pending(_place(head or b"0-0"), [] if is_held else _entries(marks))

    async def states(self, share: int, users: Sequence[str]) -> list[bytes]:
        async def read(users: Sequence[str]) -> list[bytes]:
            command = BinaryCommand(("HMGET", self._key(f"states-{share}"), *users))
            return [state or b"" for state in (await self._client.pipeline([command]))[0]]

        return await in_halves(read, users)

    async def all_states(self, share: int) -> AsyncIterator[Mapping[str, bytes]]:
        async for users in self.counted_users(share):
            yield dict(zip(users, await self.states(share, users), strict=True)) if users else {}

    async def counted_users(self, share: int) -> AsyncIterator[list[str]]:
        position = None
        while position != 0:
            scan = ("HSCAN", self._key(f"outlines-{share}"), position or 0, "COUNT", USERS_PER_PAGE)
            position, outlines = await self._client.call(*scan)
            yield list(outlines)

    def reading_outline(self, user_id: str) -> Command:
        return ("HGET", self._key(f"outlines-{share_of(user_id)}"), user_id)

    async def commit(self, commit: Commit) -> int | None:
        names = ("head", "hold", "marks", "deltas", "states", "outlines")
        keys = [self._key(f"{name}-{commit.share}") for name in names]
        settings = (
            _id(commit.head),
            commit.entry(),
            _id(commit.last_mark + 1),
            round(commit.hold_seconds * 1000),
        )
        users = (field for user in commit.users for field in user)
        head = await self._client.call("EVAL", COMMIT, len(keys), *keys, *settings, *users)
        return head and _place(head.encode())

    async def append(self, queue: str, content: bytes) -> int:
        place = await self._client.call(*even_if_full(("XADD", self._key(queue), "*", "entry", content)))
        return _place(place.encode())

    async def entries(self, after: Mapping[str, int], most: int = ENTRIES_PER_READ) -> list[list[QueueEntry]]:
        async def read(queues: Sequence[str]) -> list[Any]:
            return await self._client.pipeline([self._reading(queue, after[queue], most) for queue in queues])

        return list(map(_entries, await in_halves(read, list(after))))

    def _reading(self, queue: str, after: int, most: int) -> Command:
        return BinaryCommand(("XRANGE", self._key(queue), _id(after + 1), "+", "COUNT", most))

    async def trim(self, through: Mapping[str, int]) -> None:
        trims = [("XTRIM", self._key(queue), "MINID", _id(place + 1)) for queue, place in through.items()]
        replaced = [("UNLINK", self._prefix + key) for key in COUNTERS_BEFORE_SNAPSHOTS]
        await self._client.pipeline(trims + replaced if SNAPSHOTS in through else trims)


def _place(id_: bytes) -> int:
    milliseconds, number = id_.split(b"-")
    return int(milliseconds) * PER_MILLISECOND + int(number)


def _id(place: int) -> str:
    return "{}-{}".format(*divmod(place, PER_MILLISECOND))


def _entries(reply: list[Any]) -> list[QueueEntry]:
    return [QueueEntry(_place(id_), fields[b"entry"]) for id_, fields in reply]
