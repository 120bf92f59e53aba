"""A bounded pool of redis-py connections to one server, which sends commands that are already packed."""

import asyncio
from typing import Any

from redis.asyncio import Connection, SSLConnection
from redis.asyncio.connection import RedisSSLContext
from redis.exceptions import ReadOnlyError, ResponseError

from penchant.stores.redis.url import Address

POOL_SIZE = 16
SETTINGS = {
    "socket_timeout": None,
    "socket_connect_timeout": None,
    "socket_keepalive": True,
    "decode_responses": True,
    "encoding_errors": "replace",
    "protocol": 2,
    "driver_info": None,
}


class Pool:
    """It sets no timeout and never retries: the caller owns the deadline, and cancels."""

    def __init__(self, address: Address, tls: dict[str, str] | None, **login: Any) -> None:
        self._settings = {"host": address[0], "port": address[1], **SETTINGS, **login, **(tls or {})}
        self._encrypted = tls is not None
        self._tls_context: RedisSSLContext | None = None
        self._idle: list[Connection] = []
        self._places = asyncio.Semaphore(POOL_SIZE)

    async def send(self, commands: bytes, count: int = 1) -> list[Any]:
        """The replies to `count` commands, with a `ResponseError` in the place of each refusal."""
        async with self._places:
            connection = self._idle.pop() if self._idle else self._new_connection()
            replies: list[Any] = []
            try:
                await connection.send_packed_command(commands, check_health=False)
                for _ in range(count):
                    try:
                        replies.append(await connection.read_response())
                    except ReadOnlyError:
                        raise  # after a failover, a new connection finds the host name's new address
                    except ResponseError as error:
                        replies.append(error)
            except BaseException:
                # A late reply must never be taken for the answer to another user's request,
                # and what broke or silenced this connection has done the same to the idle ones.
                self._idle.append(connection)
                await self.close()
                raise
            self._idle.append(connection)
            return replies

    def _new_connection(self) -> Connection:
        if not self._encrypted:
            return Connection(**self._settings)
        connection = SSLConnection(**self._settings)
        # Loading certificates blocks the event loop, so it is done once for the pool.
        self._tls_context = connection.ssl_context = self._tls_context or connection.ssl_context
        return connection

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            await connection.disconnect(nowait=True)
