"""Whose rows are whose. A merge or a deletion is a stored fact, so it also holds for rows that come later."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import compress

import numpy as np

from penchant.errors import StoreUnavailable
from penchant.records.feedback import FeedbackRule
from penchant.records.history import Event, Impression
from penchant.records.timestamps import now_ms
from penchant.signals.attribution import CLICKED, NO_SHOWING, OTHER, SHOWING, attribute
from penchant.stores.base import Merge, Store
from penchant.stores.deletions import Deletions
from penchant.stores.encoding import MalformedHistory, StoredRows, event_of, is_format_1, page_of
from penchant.stores.ledger import QUIET
from penchant.system.hashing import keys_of

Row = Event | Impression


class Users:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.deletions = Deletions(store)

    async def delete(self, user_id: str) -> None:
        """Their sessions go too, or an older dump would bring those back."""
        store, now = self._store, now_ms()
        [rows], sessions = await store.whole([user_id]), await store.merges_into(user_id)
        ahead = [row for row in _decoded(user_id, rows).values() if row.timestamp >= now]
        times = [(user_id, now), *((merge.session, merge.timestamp) for merge in sessions)]
        await self.deletions.remember(times, ahead)
        await store.ledger.mark(user_id for user_id, _ in times)  # so that an owner finishes it if this stops
        await store.delete_user(user_id)
        await store.drop_merges([*sessions, *await store.merges_of([user_id])])

    async def merge(self, session: str, account: str) -> None:
        store = self._store
        [rows], earlier = await store.whole([session]), await store.merges_into(session)
        newest = max((row.timestamp for row in _decoded(session, rows).values()), default=0)
        new = Merge(session, account, max(now_ms(), newest + 1))
        last = max(await store.merges_of([session]), key=lambda merge: merge.timestamp, default=new)
        # Sessions that had joined this one now point at the account, so that deleting it finds them.
        joined = [merge._replace(account=account) for merge in earlier if merge.session != account]
        await store.add_merges([*joined, new])
        is_covered = last.account == account and last.timestamp < new.timestamp
        await store.drop_merges([*earlier, last] if is_covered else earlier)
        await self._break_circle(account)
        await store.ledger.mark([session])
        await self.settled([session], or_later=False)

    async def _break_circle(self, account: str) -> None:
        """Rows would go round it for ever. The newest merge's account keeps them."""
        own = merges = await self._store.merges_of([account])
        reached: set[str] = set()
        while further := {merge.account for merge in merges} - reached:
            reached |= further
            merges = await self._store.merges_of(list(further))
        if account in reached:
            await self._store.drop_merges(own)

    async def settled(self, users: Sequence[str], *, or_later: bool = True) -> list[StoredRows]:
        """Each user's rows, once those that are deleted have gone, and those of another user have moved.

        or_later: rows that cannot move, as on a full Redis, stay for now, and hold up nobody else
        """
        await self.deletions.follow()
        found = await self._store.whole(users)
        sessions = {merge.session for merge in await self._store.merges_of(users)}
        for at, user_id in enumerate(users):
            has_old_pages = any(map(is_format_1, found[at].pages))
            if user_id in sessions or self.deletions.time_of(user_id) or has_old_pages:
                try:
                    while await self._settle(user_id, found[at]):
                        [found[at]] = await self._store.whole([user_id])
                except StoreUnavailable:
                    if not or_later:
                        raise
                    await self._store.ledger.mark([user_id])
        return found

    async def _settle(self, user_id: str, stored: StoredRows) -> bool:
        """Whether any row went."""
        rows, merges = _decoded(user_id, stored), set(await self._store.merges_of([user_id]))
        surviving = set(map(id, self.deletions.surviving(list(rows.values()))))  # type: ignore[type-var]
        gone = {member for member, row in rows.items() if id(row) not in surviving}
        moves: dict[bytes, str] = {}
        for merge in sorted(merges, key=lambda merge: -merge.timestamp):  # the earliest has the last word
            moves |= dict.fromkeys(await self._claimed(merge, rows), merge.account)
        moving = {
            member: rows[member]._replace(user_id=to) for member, to in moves.items() if member not in gone
        }
        await self._add(moving.values())
        old = [page for page in stored.pages if is_format_1(page) and page not in gone and page not in moving]
        with suppress(StoreUnavailable):  # on a full Redis, they stay in the old format for now
            await self._add([rows[page] for page in old])
            gone.update(old)
        if gone := gone.union(moving):
            events = [member for member in gone if isinstance(rows[member], Event)]
            await self._store.remove(user_id, events, list(gone.difference(events)))
        if moving and merges.difference(await self._store.merges_of([user_id])):
            # An opposite merge may have brought these back just before they were removed.
            await self._add([rows[member] for member in moving])
        return bool(gone)

    async def _add(self, rows: Collection[Row]) -> None:
        if rows:
            events = [row for row in rows if isinstance(row, Event)]
            await self._store.add(events, [row for row in rows if isinstance(row, Impression)], QUIET)

    async def _claimed(self, merge: Merge, rows: dict[bytes, Row]) -> list[bytes]:
        """The session's rows from before the merge, and its later events that belong to pages from before."""
        later = [member for member, row in rows.items() if row.timestamp >= merge.timestamp]
        claimed = list(rows.keys() - later)
        if events := {member: row for member in later if isinstance(row := rows[member], Event)}:
            [of_account] = await self._store.whole([merge.account])
            pages = [
                page for own in of_account.pages if (page := page_of("", own)).timestamp < merge.timestamp
            ]
            pages += [row for member in later if isinstance(row := rows[member], Impression)]
            times = _times_shown(list(events.values()), pages, await self._store.feedback(with_flags=False))
            claimed += compress(events, times < merge.timestamp)
        return claimed


def _times_shown(events: list[Event], pages: list[Impression], rule: FeedbackRule) -> np.ndarray:
    """For each event, the time of its showing, or infinity."""
    rows = [
        (e.item_id, e.timestamp, CLICKED if e.behavior in rule.clicks else OTHER, e.request_id)
        for e in events
    ]
    rows += [(item, page.timestamp, SHOWING, page.request_id) for page in pages for item in page.items]
    items, times, kinds, requests = zip(*rows, strict=True)
    named = keys_of([request or "" for request in requests]) * np.array(list(map(bool, requests)))
    owners = attribute(keys_of(items), np.array(times), np.array(kinds), named, rule)[: len(events)]
    return np.where(owners == NO_SHOWING, np.inf, np.take(times, owners))


def _decoded(user_id: str, stored: StoredRows) -> dict[bytes, Row]:
    """By their bytes. A member that another program has misspelt is left out, and so stays where it is."""
    rows: dict[bytes, Row] = {page: page_of(user_id, page) for page in stored.pages}
    for member in stored.members():
        with suppress(MalformedHistory):
            rows[member] = event_of(user_id, member)
    return rows
