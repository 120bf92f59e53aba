"""All the counting that one process does: in the background for a server, or to the end for a command."""

import asyncio
import logging
import time
from collections.abc import Iterable

from penchant.counting.follower import Follower
from penchant.counting.owner import Owner, Seat
from penchant.counting.snapshots import replay, snapshot_lock
from penchant.counting.users import Users
from penchant.stores.base import Store
from penchant.stores.ledger import SHARES

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.01  # while another process does the work that this one waits for
SMALL_LOAD = 0.1  # of the store's rows. Such a load is not worth a replay of them all


class Counting:
    def __init__(self, store: Store) -> None:
        self.users = Users(store)
        self.follower = Follower(store)
        self.owner = Owner(store, self.users, self.follower.counters.audiences)
        self._store = store
        self._seat = Seat(store)
        self._oldest_mark: int | None = None
        self._shares: Iterable[int] = ()
        self._mending: asyncio.Task[None] | None = None

    @property
    def backlog(self) -> float:
        """In seconds. It goes on growing while a round of counting is stuck."""
        return max(time.time_ns() - self._oldest_mark, 0) / 1e9 if self._oldest_mark else 0.0

    async def count_own_shares(self) -> None:
        self._shares, oldest = await self._seat.shares(), await self._store.ledger.oldest_marks()
        self._oldest_mark = min(filter(None, oldest), default=None)
        for share in self._shares:
            if oldest[share]:
                await self.owner.count(share, is_awaited=False)
        if self._oldest_mark:
            self._oldest_mark = min(filter(None, await self._store.ledger.oldest_marks()), default=None)

    async def keep_up(self) -> None:
        """What one owner does for all."""
        if 0 in self._shares:
            await self.follower.follow()
            if not self.follower.is_sound:
                await self._mend()
            await self.follower.compact()
            await self._store.sweep()

    async def catch_up(self) -> None:
        """Until this process's counters hold every write that was acknowledged before."""
        await self.count_all()
        await self.follower.follow()
        while not self.follower.is_sound:
            await self._mend()
            await self.follower.follow()

    async def count_all(self, *, with_sums: bool = True) -> None:
        """Whoever owns the shares. Twice, because moving a session's rows marks its account."""
        ledger = self._store.ledger
        for _ in range(2):
            goals = {share: place for share, place in enumerate(await ledger.newest_marks()) if place}
            if not goals:
                return
            while goals:
                own_first = sorted(goals, key=lambda share: share not in self._shares)  # as other owners do
                counted = [await self.owner.count(share, with_sums=with_sums) for share in own_first]
                oldest = await ledger.oldest_marks()
                goals = {share: goal for share, goal in goals.items() if (oldest[share] or goal + 1) <= goal}
                if goals and not any(counted):
                    await asyncio.sleep(PAUSE_SECONDS)

    async def recount(self) -> int:
        """Count every user again, and return how many items have counters. The old ones serve until then."""
        return await self._rebuild(every_user=True)

    async def finish_load(self, rows: int, *, every_user: bool) -> None:
        """A load comes by user, and so needs a replay in order of time."""
        await self.follower.follow()
        snapshot = self.follower.snapshot
        every_user |= not self.follower.is_sound
        is_large = not snapshot or rows > SMALL_LOAD * snapshot.rows
        if every_user or is_large:
            await self._rebuild(every_user, is_large=is_large)
        else:
            await self.count_all()

    async def _mend(self) -> None:
        """In a task of its own, which outlives a caller who stops waiting."""

        async def mend() -> None:
            if items := await self._rebuild(every_user=True, if_unsound=True):
                log.info("counted the stored events and impressions of %d items", items)

        if not self._mending or self._mending.done():
            self._mending = asyncio.create_task(mend())
        await asyncio.shield(self._mending)

    async def _rebuild(self, every_user: bool, *, if_unsound: bool = False, is_large: bool = False) -> int:
        """After any other process that is at it, which may leave nothing to do."""
        while True:
            async with snapshot_lock(self._store) as is_held:
                await self.follower.follow()
                if if_unsound and self.follower.is_sound:
                    return 0
                if is_held:
                    rule, with_sums = self.follower.rule, self.follower.is_sound and not is_large
                    await self.count_all(with_sums=with_sums)
                    if every_user:
                        await self._count_everyone(with_sums)
                    return await replay(self._store, rule)
            await asyncio.sleep(10 * PAUSE_SECONDS)

    async def _count_everyone(self, with_sums: bool) -> None:
        """Also those who were counted once, and whose rows have gone."""
        store = self._store
        for source in (store.all_users(with_pages_alone=True), *map(store.ledger.all_states, range(SHARES))):
            async for users in source:
                await store.ledger.mark(users)
                await self.count_all(with_sums=with_sums)

    async def close(self) -> None:
        if self._mending:
            self._mending.cancel()
            await asyncio.gather(self._mending, return_exceptions=True)
        await self._seat.leave()
