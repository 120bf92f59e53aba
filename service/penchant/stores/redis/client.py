"""Run commands through redis-py within one deadline, and turn its errors into `StoreUnavailable`."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

from redis import exceptions

from penchant.errors import StoreUnavailable
from penchant.stores.redis.topology import Command, open_topology
from penchant.stores.redis.url import RedisUrl

ATTEMPTS = 3
EXCHANGES_PER_SHARD = 16
ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
RETRIED = (exceptions.ConnectionError, exceptions.ReadOnlyError)
REMEDIES: dict[type, str] = {
    exceptions.AuthenticationError: "Give the password in the URL or in PENCHANT_STORE_PASSWORD",
    exceptions.NoPermissionError: "Give the user the ACL rules that docs/stores.md lists",
    exceptions.OutOfMemoryError: "Redis is full: raise its maxmemory, or set a retention limit",
    exceptions.MovedError: "For a Redis Cluster, start the URL with redis+cluster://",
    exceptions.ReadOnlyError: "Point the URL at the primary, not at a replica",
    exceptions.ConnectionError: "Check that Redis is running at that address",
}
# Redis quotes the arguments of a command that it does not know. If AUTH is renamed, that is the password.
QUOTED_ARGUMENTS = re.compile(r",? with args beginning with.*", re.DOTALL)
EVEN_IF_FULL = "#!lua flags=allow-oom"  # a script's first line
ONE_COMMAND = f"{EVEN_IF_FULL}\nreturn redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))"


def even_if_full(command: Command) -> Command:
    """For a small write on the way to freeing memory, which a full Redis would refuse."""
    return ("EVAL", ONE_COMMAND, 1, command[1], command[0], *command[2:])


async def in_halves(read: Callable[[Sequence[str]], Awaitable[list[Any]]], names: Sequence[str]) -> list[Any]:
    """A reply's size is not known beforehand, and one that is too large for the timeout would always fail."""
    try:
        return await read(names)
    except StoreUnavailable:
        if not (half := len(names) // 2):
            raise
    return await in_halves(read, names[:half]) + await in_halves(read, names[half:])


class RedisClient:
    """Commands must be safe to repeat: one whose connection breaks is sent again.

    A command's key is its second word, or the fourth of an EVAL. Replies are as redis-py parses them.
    """

    def __init__(self, url: RedisUrl, timeout: float) -> None:
        self._description = url.description
        self._timeout = timeout
        self._topology = open_topology(url, timeout)
        # By shard, so that callers who wait for a silent one hold up nobody else.
        self._places: dict[Hashable, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(EXCHANGES_PER_SHARD)
        )
        self.shard = self._topology.shard

    async def call(self, *words: Any, primary: Any = None) -> Any:
        """`primary` is for a command without a key, such as SCAN."""
        return (await self.pipeline([words], primary))[0]

    async def pipeline(self, commands: Sequence[Command], primary: Any = None) -> list[Any]:
        """Replies in order, after one round trip to each server that holds one of the keys."""
        replies = await self.replies(commands, primary)
        _raise_first(replies, StoreUnavailable)
        return replies

    async def replies(self, commands: Sequence[Command], primary: Any = None) -> list[Any]:
        """As `pipeline`, but with a `StoreUnavailable` in the place of each command that Redis refused."""
        if not commands:
            return []
        shard = primary or self._only_shard(commands)
        try:
            async with asyncio.timeout(self._timeout), self._places[shard]:
                for left in reversed(range(ATTEMPTS)):
                    try:
                        replies = await self._topology.execute(commands, primary)
                        _raise_first(replies, RETRIED)
                        break
                    except RETRIED:
                        if not left:
                            raise
                        await self._topology.drop_idle_connections()
        except ERRORS as error:
            if isinstance(error, TimeoutError):
                await self._topology.drop_idle_connections()
            raise self._unavailable(error) from None
        return [self._unavailable(reply) if isinstance(reply, Exception) else reply for reply in replies]

    async def primaries(self) -> list[Any]:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._topology.primaries()
        except ERRORS as error:
            raise self._unavailable(error) from None

    async def close(self) -> None:
        await self._topology.close()

    def _only_shard(self, commands: Sequence[Command]) -> Hashable:
        """None if the keys lie on several."""
        shards = (self.shard(words[3 if words[0] == "EVAL" else 1]) for words in commands)
        first = next(shards)
        return None if first is None or any(shard != first for shard in shards) else first

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        cause = QUOTED_ARGUMENTS.sub("", str(error)).rstrip(". ") or f"no answer within {self._timeout:g} s"
        errors = (error, error.__cause__)  # `RedisCluster` wraps the error of its first connection
        remedy = next(
            (f". {text}" for e in errors for kind, text in REMEDIES.items() if isinstance(e, kind)), ""
        )
        return StoreUnavailable(f"the store at {self._description} is unavailable: {cause}{remedy}")


def _raise_first(replies: list[Any], errors: Any) -> None:
    for reply in replies:
        if isinstance(reply, errors):
            raise reply
