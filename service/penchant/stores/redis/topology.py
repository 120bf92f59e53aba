"""redis-py's client for one server, a Sentinel group or a Cluster, with the settings that each needs."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Hashable, Sequence
from typing import Any

from hiredis import pack_command
from redis.asyncio import Connection, ConnectionPool, Redis, SSLConnection
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import (
    MasterNotFoundError,
    Sentinel,
    SentinelConnectionPool,
    SentinelManagedConnection,
    SentinelManagedSSLConnection,
)
from redis.backoff import NoBackoff
from redis.client import NEVER_DECODE
from redis.exceptions import ResponseError, SlotNotCoveredError

from penchant.stores.redis.tls import accepting_names
from penchant.stores.redis.url import RedisUrl

Command = tuple[Any, ...]  # its words

SENTINEL_RECHECK_SECONDS = 0.5
# Their replies need no parser, and finding redis-py's for each takes as long as reading the reply.
UNPARSED = frozenset({"ZADD", "ZRANGE", "ZCARD", "XADD", "LLEN", "PERSIST", "PEXPIRE"})
# `RedisClient` retries, holds the deadline and bounds the connections.
SETTINGS: dict[str, Any] = {
    "retry": Retry(NoBackoff(), 0),
    "socket_timeout": None,
    "socket_connect_timeout": None,
    "max_connections": 10_000,
    "socket_keepalive": True,
    "decode_responses": True,
    "encoding_errors": "replace",
    "protocol": 2,
    "driver_info": None,
}


class BinaryCommand(tuple):
    """A command whose reply stays bytes."""


def _decoding(words: Command) -> dict[str, bool]:
    return {NEVER_DECODE: True} if type(words) is BinaryCommand else {}


def open_topology(url: RedisUrl, timeout: float) -> "Topology":
    kinds = {"standalone": StandaloneTopology, "sentinel": SentinelTopology, "cluster": ClusterTopology}
    return kinds[url.topology](url, timeout)


class Topology(ABC):
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def shard(self, key: str) -> Hashable:
        """The same for keys that one server holds."""
        return None

    async def primaries(self) -> list[Any]:
        return [None]

    @abstractmethod
    async def execute(self, commands: Sequence[Command], primary: Any = None) -> list[Any]:
        """Replies in order, with an exception in the place of each refusal."""

    @abstractmethod
    async def drop_idle_connections(self) -> None:
        """After a failover they lead to the old primary. A new one looks the address up again."""

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run `work` in a task that outlives its caller's deadline, and ends at `close`."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log it

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class PooledTopology(Topology):
    """One primary, reached through a redis-py pool.

    Connections stay checked out between exchanges. Going through the pool and `Redis.pipeline` each
    time adds half again to the CPU time of a history read.
    """

    def __init__(self, pool: ConnectionPool) -> None:
        super().__init__()
        self._pool = pool
        self._redis = Redis.from_pool(pool)
        self._idle: list[Any] = []

    async def execute(self, commands: Sequence[Command], primary: Any = None) -> list[Any]:
        connection = self._idle.pop() if self._idle else await self._pool.get_connection()
        replies: list[Any] = []
        parse = self._redis.parse_response
        try:
            await connection.send_packed_command(b"".join(map(pack_command, commands)), check_health=False)
            for words in commands:
                try:
                    if words[0] in UNPARSED:
                        replies.append(await connection.read_response(type(words) is BinaryCommand))
                    else:
                        replies.append(await parse(connection, words[0], **_decoding(words)))
                except ResponseError as error:
                    replies.append(error)
        except BaseException:
            await self._discard(connection)  # or a late reply would answer another user's request
            raise
        self._idle.append(connection)
        return replies

    async def drop_idle_connections(self) -> None:
        while self._idle:
            await self._discard(self._idle.pop())

    async def _discard(self, connection: Any) -> None:
        await connection.disconnect(nowait=True)
        await self._pool.release(connection)

    async def close(self) -> None:
        await super().close()
        await self.drop_idle_connections()
        await self._redis.aclose()


class StandaloneTopology(PooledTopology):
    def __init__(self, url: RedisUrl, timeout: float) -> None:
        [(host, port)] = url.hosts
        kind = Connection if url.tls is None else SSLConnection
        super().__init__(ConnectionPool(connection_class=kind, host=host, port=port, **_settings(url)))


class SentinelTopology(PooledTopology):
    def __init__(self, url: RedisUrl, timeout: float) -> None:
        # A silent Sentinel must leave time to ask the next.
        quick = {"socket_timeout": timeout / 4, "socket_connect_timeout": timeout / 4}
        login = {"password": url.sentinel_password, "ssl": url.tls is not None, **(url.tls or {})}
        self._sentinel = Sentinel(url.hosts, sentinel_kwargs=SETTINGS | quick | login)
        tls = accepting_names(SentinelManagedSSLConnection, url)
        kind = SentinelManagedConnection if url.tls is None else tls
        self._primary = LastKnownPrimaryPool(
            url.service, self._sentinel, connection_class=kind, **_settings(url)
        )
        self._timeout = timeout
        self._recheck_at = 0.0
        super().__init__(self._primary)

    async def execute(self, commands: Sequence[Command], primary: Any = None) -> list[Any]:
        # redis-py asks the Sentinels only when it connects. After a planned failover, the old primary
        # goes on accepting writes for seconds, and then loses them.
        if time.monotonic() > self._recheck_at:
            self._recheck_at = time.monotonic() + SENTINEL_RECHECK_SECONDS
            await asyncio.wait([self.start(self._primary.get_master_address())], timeout=self._timeout / 10)
        while self._idle and not self._primary.owns_connection(self._idle[-1]):
            await self._discard(self._idle.pop())
        return await super().execute(commands)

    async def close(self) -> None:
        await super().close()
        await self._sentinel.aclose()


class LastKnownPrimaryPool(SentinelConnectionPool):
    """redis-py's own pool cannot reconnect to a healthy primary while no Sentinel answers."""

    async def get_master_address(self) -> Any:
        try:
            return await super().get_master_address()
        except MasterNotFoundError:
            if self.master_address is None:
                raise
            return self.master_address


class ClusterTopology(Topology):
    def __init__(self, url: RedisUrl, timeout: float) -> None:
        cluster = RedisCluster(
            startup_nodes=[ClusterNode(*address) for address in url.hosts],
            ssl=url.tls is not None,
            **_settings(url, socket_timeout=timeout, socket_connect_timeout=timeout / 2),
        )
        if url.tls is not None:  # `RedisCluster` has no parameter for this
            cluster.connection_kwargs["connection_class"] = tls = accepting_names(SSLConnection, url)
            for node in cluster.startup_nodes:
                node.connection_class = tls
        del cluster.result_callbacks["SCAN"]  # it would wrap one primary's position in a dictionary
        super().__init__()
        self._redis: Any = cluster
        self._url_hosts = url.hosts

    def shard(self, key: str) -> Hashable:
        try:
            return self._redis.get_node_from_key(key).name
        except SlotNotCoveredError:  # not connected yet
            return None

    async def primaries(self) -> list[Any]:
        await asyncio.shield(self.start(self._refresh()))
        return self._redis.get_primaries()

    async def execute(self, commands: Sequence[Command], primary: Any = None) -> list[Any]:
        # redis-py leaves a frozen primary only after its own timeout, so it must not be cancelled.
        return await asyncio.shield(self.start(self._execute(commands, primary)))

    async def _refresh(self) -> None:
        """Reads the layout only if it is stale. The URL's names help when every node has a new address."""
        await self._redis.initialize(additional_startup_nodes_info=self._url_hosts)

    async def _execute(self, commands: Sequence[Command], primary: Any) -> list[Any]:
        await self._refresh()
        target = {"target_nodes": primary} if primary else {}
        if len(commands) == 1:  # a pipeline starts further tasks
            try:
                return [await self._redis.execute_command(*commands[0], **target, **_decoding(commands[0]))]
            except ResponseError as error:
                return [error]
        pipeline = self._redis.pipeline()
        for words in commands:
            pipeline.execute_command(*words, **target, **_decoding(words))
        return await pipeline.execute(raise_on_error=False)

    async def drop_idle_connections(self) -> None:
        """`RedisCluster` does this itself."""

    async def close(self) -> None:
        await super().close()
        await self._redis.aclose()


def _settings(url: RedisUrl, **changes: float) -> dict[str, Any]:
    login = {"username": url.username, "password": url.password, "db": url.db}
    return {**SETTINGS, **login, **(url.tls or {}), **changes}
