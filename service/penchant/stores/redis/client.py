"""Get packed commands to the right Redis server within a deadline: standalone, Sentinel or Cluster.

redis-py's connections do the talking. Its clients are not used, because they cost more than the round
trip itself, take no packed commands, and cannot hold one deadline over discovery, retries and reply.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hiredis import pack_command
from redis import exceptions
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from penchant.errors import StoreUnavailable
from penchant.stores.redis.pool import Pool
from penchant.stores.redis.url import Address, RedisUrl

ATTEMPTS = 3
# After a planned failover the old primary takes writes for seconds, so an error cannot be waited for.
SENTINEL_RECHECK_SECONDS = 0.5
REMEDIES: dict[type, str] = {
    exceptions.AuthenticationError: "Give the password in the URL or in PENCHANT_STORE_PASSWORD",
    exceptions.OutOfMemoryError: "Redis is full: raise its maxmemory, or set a retention limit",
    exceptions.MovedError: "For a Redis Cluster, start the URL with redis+cluster://",
    exceptions.ReadOnlyError: "Point the URL at the primary, not at a replica",
    exceptions.ConnectionError: "Check that Redis is running at that address",
}


def pack(*words: str | bytes | int) -> bytes:
    return pack_command(words)  # type: ignore[arg-type]  # its stub allows only one word


class RedisClient:
    """Commands must be safe to repeat: one whose connection breaks is sent again."""

    def __init__(self, url: RedisUrl, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        self._clustered = url.topology == "cluster"
        self._pools: dict[Address, Pool] = {}
        self._owners: list[Address] = []  # the primary of each hash slot, or the only primary
        self._guides = list(url.hosts)  # the servers to ask who the primaries are
        self._discovery: asyncio.Task[None] | None = None
        self._recheck_at = 0 if url.topology == "sentinel" else math.inf
        if url.topology == "standalone":
            self._owners = url.hosts

    def shard(self, key: str) -> Address | None:
        return self._owners[key_slot(key.encode())] if self._clustered and self._owners else None

    async def call(self, key: str, command: bytes) -> Any:
        return (await self.pipeline((key,), (command,)))[0]

    async def pipeline(self, keys: Sequence[str], commands: Sequence[bytes]) -> list[Any]:
        """Replies in order. Each command goes to the server that holds its key."""
        return _checked(await self.replies(keys, commands))

    async def replies(self, keys: Sequence[str], commands: Sequence[bytes]) -> list[Any]:
        """As `pipeline`, but with a `StoreUnavailable` in the place of each command that Redis refused."""
        try:
            async with asyncio.timeout(self._timeout):
                for left in reversed(range(ATTEMPTS)):
                    try:
                        replies = _checked(await self._attempt(keys, commands), exceptions.MovedError)
                        break
                    except (exceptions.ConnectionError, exceptions.ReadOnlyError, exceptions.MovedError):
                        if not left:
                            raise
                        await asyncio.shield(self._start_discovery())
        except (exceptions.RedisError, OSError) as error:
            raise self._give_up(error) from None
        return [self._give_up(reply) if isinstance(reply, Exception) else reply for reply in replies]

    async def ask(self, primary: Address, command: bytes) -> Any:
        """For a command such as SCAN, whose meaning is tied to one server."""
        try:
            async with asyncio.timeout(self._timeout):
                try:
                    return _checked(await self._pool(primary).send(command))[0]
                except exceptions.ConnectionError:
                    return _checked(await self._pool(primary).send(command))[0]
        except (exceptions.RedisError, OSError) as error:
            raise self._give_up(error) from None

    async def primaries(self) -> list[Address]:
        try:
            async with asyncio.timeout(self._timeout):
                await asyncio.shield(self._start_discovery())
        except (exceptions.RedisError, OSError) as error:
            raise self._give_up(error) from None
        return sorted(set(self._owners))

    async def close(self) -> None:
        if self._discovery:
            self._discovery.cancel()
            await asyncio.wait([self._discovery])
        for pool in list(self._pools.values()):
            await pool.close()

    async def _attempt(self, keys: Sequence[str], commands: Sequence[bytes]) -> list[Any]:
        if not self._owners:
            await asyncio.shield(self._start_discovery())
        elif time.monotonic() > self._recheck_at:
            self._recheck_at = time.monotonic() + SENTINEL_RECHECK_SECONDS
            # If no Sentinel answers soon, the last known primary is still the best guess.
            await asyncio.wait([self._start_discovery()], timeout=self._timeout / 10)
        if not self._clustered:
            return await self._pool(self._owners[0]).send(b"".join(commands), len(commands))

        shares = defaultdict(list)
        for index, key in enumerate(keys):
            shares[self._owners[key_slot(key.encode())]].append(index)
        replies: list[Any] = [None] * len(commands)
        for primary, share in shares.items():
            answers = await self._pool(primary).send(b"".join(commands[i] for i in share), len(share))
            for index, answer in zip(share, answers, strict=True):
                if type(answer) is exceptions.AskError:  # the slot is moving, and this key has left
                    target = self._pool((answer.host or primary[0], answer.port))
                    _, answer = await target.send(pack("ASKING") + commands[index], 2)
                replies[index] = answer
        return replies

    def _pool(self, address: Address, *, sentinel: bool = False) -> Pool:
        if address not in self._pools:
            url = self._url
            login: dict[str, Any] = {"username": url.username, "password": url.password, "db": url.db}
            if sentinel:
                login = {"password": url.sentinel_password}
            self._pools[address] = Pool(address, url.tls, **login)
        return self._pools[address]

    def _start_discovery(self) -> asyncio.Task[None]:
        """One discovery at a time, in a task of its own, so that it outlives a caller's deadline."""
        if self._discovery is None or self._discovery.done():
            self._discovery = asyncio.create_task(self._discover())
            self._discovery.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._discovery

    async def _discover(self) -> None:
        if self._url.topology == "standalone":
            return
        ask = self._ask_cluster if self._clustered else self._ask_sentinel
        for remaining in reversed(range(len(self._guides))):
            try:
                async with asyncio.timeout(self._timeout / 2):
                    self._owners = await ask(self._guides[0])
                return
            except (exceptions.RedisError, OSError):
                self._guides.append(self._guides.pop(0))
                if not remaining:
                    raise

    async def _ask_sentinel(self, guide: Address) -> list[Address]:
        question = pack("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._url.service)
        [primary] = _checked(await self._pool(guide, sentinel=True).send(question))
        if primary is None:
            raise exceptions.RedisError(f"no Sentinel knows a primary named {self._url.service!r}")
        return [(primary[0], int(primary[1]))]

    async def _ask_cluster(self, guide: Address) -> list[Address]:
        [ranges] = _checked(await self._pool(guide).send(pack("CLUSTER", "SLOTS")))
        owners: list[Address] = []
        guides = [guide, *self._url.hosts]
        for first, last, *nodes in sorted(ranges):
            addresses = [(host or guide[0], port) for host, port, *_ in nodes]
            owners += addresses[:1] * (last - first + 1)
            guides += addresses
        if len(owners) != REDIS_CLUSTER_HASH_SLOTS:
            raise exceptions.RedisError("some of the cluster's hash slots have no server")
        self._guides = list(dict.fromkeys(guides))
        return owners

    def _give_up(self, error: Exception) -> StoreUnavailable:
        self._start_discovery()  # a silent primary may have been replaced
        cause = str(error).rstrip(". ") or f"no answer within {self._timeout:g} s"
        remedy = next((f". {text}" for kind, text in REMEDIES.items() if isinstance(error, kind)), "")
        return StoreUnavailable(f"the store at {self._url.description} is unavailable: {cause}{remedy}")


def _checked(replies: list[Any], errors: type[Exception] = Exception) -> list[Any]:
    for reply in replies:
        if isinstance(reply, errors):
            raise reply
    return replies
