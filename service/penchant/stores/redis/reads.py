"""Reads that are asked for in one turn of the event loop share an exchange, and none waits for company.

Under load that saves both sides most of their system calls.
"""

import asyncio
from collections.abc import Hashable
from typing import Any

from penchant.stores.redis.client import RedisClient

Read = tuple[str, bytes, asyncio.Future[Any]]  # the key, the command, and where its reply goes


class SharedReads:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._gathering: dict[Hashable, list[Read]] = {}  # by shard, so that a silent one delays no other
        self._exchanges: set[asyncio.Task[None]] = set()

    def call(self, key: str, command: bytes) -> asyncio.Future[Any]:
        shard, loop = self._client.shard(key), asyncio.get_running_loop()
        if shard not in self._gathering:
            self._gathering[shard] = []
            exchange = loop.create_task(self._exchange(shard))
            self._exchanges.add(exchange)
            exchange.add_done_callback(self._exchanges.discard)
        reply = loop.create_future()
        self._gathering[shard].append((key, command, reply))
        return reply

    async def finish(self) -> None:
        await asyncio.gather(*self._exchanges)

    async def _exchange(self, shard: Hashable) -> None:
        keys, commands, futures = zip(*self._gathering.pop(shard), strict=True)
        try:
            replies = await self._client.replies(keys, commands)
        except Exception as error:
            replies = [error] * len(futures)
        for future, reply in zip(futures, replies, strict=True):
            if not future.cancelled():
                (future.set_exception if isinstance(reply, Exception) else future.set_result)(reply)
