"""Limits how many histories are read at once: `async with reads.queue(shard)`.

A flood of tiny requests must not be mistaken for an outage. So it waits here, outside the store's timeout,
and a read that fails while the event loop is behind counts as overload.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Hashable
from time import perf_counter

from penchant.errors import StoreUnavailable
from penchant.serving.refusals import overloaded, too_late

READS_AT_ONCE = 64


class ReadLimiter:
    """A queue for each shard of the store, so that a frozen shard delays only its own users."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._queues: dict[Hashable, ReadQueue] = defaultdict(lambda: ReadQueue(self, deadline))
        self._behind_until = 0.0

    def queue(self, shard: Hashable) -> "ReadQueue":
        return self._queues[shard]

    @property
    def loop_is_behind(self) -> bool:
        return perf_counter() < self._behind_until

    def note_lag(self, seconds: float) -> None:
        if seconds > self._deadline / 8:
            self._behind_until = perf_counter() + self._deadline
            for queue in self._queues.values():
                queue.outage = None


class ReadQueue:
    def __init__(self, reads: ReadLimiter, deadline: float) -> None:
        self.outage: str | None = None  # why the last read failed
        self._reads = reads
        self._deadline = deadline
        self._slots = asyncio.Semaphore(READS_AT_ONCE)
        self._waiting_since: deque[float] = deque()

    async def __aenter__(self) -> None:
        if not self._slots.locked():
            await self._slots.acquire()
            return
        if self.outage:
            raise StoreUnavailable(self.outage)
        if self._waiting_since and perf_counter() - self._waiting_since[0] > self._deadline / 2:
            raise overloaded()
        self._waiting_since.append(perf_counter())
        try:
            async with asyncio.timeout(self._deadline):
                await self._slots.acquire()
        except TimeoutError:
            raise too_late() from None
        finally:
            self._waiting_since.popleft()
        if self.outage:
            self._slots.release()
            raise StoreUnavailable(self.outage)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._slots.release()
        failed = isinstance(error, StoreUnavailable)
        if failed and self._reads.loop_is_behind:
            raise overloaded() from None
        self.outage = str(error) if failed else None
