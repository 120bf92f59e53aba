"""A bounded pool of redis-py connections to one server, which sends commands that are already packed."""

import asyncio
from typing import Any

from redis.asyncio import Connection, SSLConnection
from redis.exceptions import ResponseError

POOL_SIZE = 16


class Pool:
    """It sets no timeout and never retries: the caller owns the deadline, and cancels."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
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
                    except ResponseError as error:
                        replies.append(error)
            except BaseException as error:
                # A late reply must never be taken for the answer to another user's request.
                await connection.disconnect(nowait=True)
                if not isinstance(error, asyncio.CancelledError):
                    await self.close()  # what broke one connection has broken the idle ones too
                raise
            self._idle.append(connection)
            return replies

    def _new_connection(self) -> Connection:
        settings = dict(self._settings)
        tls = settings.pop("tls")
        settings |= {
            "socket_timeout": None,
            "socket_connect_timeout": None,
            "socket_keepalive": True,
            "decode_responses": True,
            "encoding_errors": "replace",
            "protocol": 2,
            "driver_info": None,
        }
        return Connection(**settings) if tls is None else SSLConnection(**settings, **tls)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)
