"""Commands that start in one turn of the event loop share one round trip. None waits for others to join.

Under load that saves both sides most of their system calls.
"""

import asyncio
from collections.abc import Hashable, Sequence
from typing import Any

from penchant.stores.redis.client import RedisClient
from penchant.stores.redis.topology import Command

Waiting = tuple[Sequence[Command], asyncio.Future[list[Any]]]


class SharedExchanges:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._pending: dict[Hashable, list[Waiting]] = {}  # by shard, so a silent one delays no other
        self._exchanges: set[asyncio.Task[None]] = set()

    def pipeline(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        """As `RedisClient.pipeline`, for a few short commands whose keys lie on one shard."""
        shard, loop = self._client.shard(commands[0][1]), asyncio.get_running_loop()
        if shard not in self._pending:
            self._pending[shard] = []
            exchange = loop.create_task(self._exchange(shard))
            self._exchanges.add(exchange)
            exchange.add_done_callback(self._exchanges.discard)
        future = loop.create_future()
        self._pending[shard].append((commands, future))
        return future

    async def finish(self) -> None:
        await asyncio.gather(*self._exchanges)

    async def _exchange(self, shard: Hashable) -> None:
        callers = self._pending.pop(shard)
        everything = [command for commands, _ in callers for command in commands]
        try:
            replies = iter(await self._client.replies(everything))
        except Exception as error:
            replies = iter([error] * len(everything))
        for commands, future in callers:
            own = [next(replies) for _ in commands]
            if future.cancelled():
                continue
            if errors := [reply for reply in own if isinstance(reply, Exception)]:
                future.set_exception(errors[0])
            else:
                future.set_result(own)
