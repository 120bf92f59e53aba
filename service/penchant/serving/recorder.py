"""The one path for what users did and were shown. A write only stores; `penchant.counting` does the rest."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from penchant.counting.pipeline import Counting
from penchant.errors import StoreUnavailable
from penchant.records.history import Event, Impression
from penchant.serving import metrics
from penchant.serving.refusals import Refusal
from penchant.stores import Store
from penchant.stores.encoding import page_of
from penchant.stores.ledger import share_of

WAIT_SECONDS = 10.0  # for `?wait=true`

Reply = TypeVar("Reply")


class Recorder:
    def __init__(self, store: Store, counting: Counting) -> None:
        self._store, self._counting, self._users = store, counting, counting.users
        self.deletions = counting.users.deletions

    async def add_events(self, timed: Sequence[Event], untimed: Sequence[Event]) -> None:
        await self._add(timed, ())
        if untimed:  # last, because only these would be stored twice by a retry
            await _noting_failure(self._store.append(untimed))

    async def add_impressions(self, impressions: Sequence[Impression]) -> None:
        await self._add((), impressions)

    async def add_ranking(self, page: Impression) -> Impression:
        """Returns it, or if its request is a retry, the page that the first attempt stored."""
        if page.request_hash:
            for stored in await self._store.pages_at(page.user_id, page.timestamp):
                if page.request_hash.encode() in stored:
                    return page_of(page.user_id, stored)
        await self._add((), [page])
        return page

    async def _add(self, events: Sequence[Event], pages: Sequence[Impression]) -> None:
        known = self.deletions.read
        events, pages = self.deletions.surviving(events), self.deletions.surviving(pages)
        if (events or pages) and await _noting_failure(self._store.add(events, pages)) not in (known, None):
            await self.deletions.follow()  # another server has just deleted someone
            users = {event.user_id for event in events} | {page.user_id for page in pages}
            if deleted := list(filter(self.deletions.time_of, users)):
                await self._users.settled(deleted)

    async def delete_user(self, user_id: str) -> None:
        await self._users.delete(user_id)

    async def merge_users(self, source: str, target: str) -> None:
        # Moved rows stay out of the metrics, so the session's newest must be counted first.
        await _noting_failure(self._counting.owner.count(share_of(source)))
        await _noting_failure(self._users.merge(source, target))

    async def wait_until_counted(self) -> None:
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await self._counting.catch_up()
        except TimeoutError:
            cause = f"the write is stored, but was not counted within {WAIT_SECONDS:g} s"
            raise Refusal("deadline", f"{cause}. Send an empty list with ?wait=true to wait longer") from None


async def _noting_failure(write: Awaitable[Reply]) -> Reply:
    try:
        return await write
    except StoreUnavailable:
        metrics.WRITE_FAILURES.inc()
        raise
