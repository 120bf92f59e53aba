"""Counting a share's marked users. Doing it twice, or in two processes at once, changes nothing."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from penchant.counting.sums import WITHHELD, delta_of
from penchant.counting.tally import Tally, tally
from penchant.counting.users import Users
from penchant.errors import StoreUnavailable
from penchant.records.feedback import CLICK, FeedbackRule
from penchant.records.history import Impression
from penchant.signals.audience import Audiences
from penchant.signals.credits import IS_CLICK, NO_BEHAVIOR, PROMPT_OUTCOME
from penchant.stores.base import Store
from penchant.stores.encoding import StoredRows, page_of
from penchant.stores.ledger import LIVE, SHARES, Commit, CountedUser, marked_users, share_of
from penchant.stores.parsing import PAGE, PLACE, USER

USERS_PER_COMMIT = 200
BYTES_WORTH_A_THREAD = 100_000
BYTES_A_SECOND = 200_000  # of one user's state, which is about 20,000 rows
SEATS = [f"owner-{number}" for number in range(SHARES)]  # notes
SEAT_SECONDS = 6.0  # then the others share out a dead owner's work


class Listener(Protocol):
    """Hears once of each showing and outcome that a live write brought."""

    def shown(self, page: Impression, places: Sequence[int]) -> None: ...

    def followed(self, page: Impression, outcome: str) -> None: ...


class Seat:
    """Owners that hold a seat divide the shares. That only saves work: the commit keeps counts right."""

    def __init__(self, store: Store) -> None:
        self._store, self._name = store, secrets.token_hex(8)
        self._held: str | None = None
        self._renew_at = 0.0

    async def shares(self) -> range:
        holders = dict(zip(SEATS, await self._store.notes(*SEATS), strict=True))
        self._held = next((seat for seat in SEATS if holders[seat] == self._name), None)
        if self._held and time.monotonic() > self._renew_at:
            await self._store.set_note(self._held, self._name, SEAT_SECONDS)
            self._renew_at = time.monotonic() + SEAT_SECONDS / 3
        for seat in SEATS:
            if not self._held and not holders[seat]:
                holders[seat] = await self._store.set_note(seat, self._name, SEAT_SECONDS, replace=False)
                self._held = None if holders[seat] else seat
        taken = [seat for seat in SEATS if holders[seat] or seat == self._held]
        return range(taken.index(self._held), SHARES, len(taken)) if self._held else range(0)

    async def leave(self) -> None:
        if self._held:
            with suppress(StoreUnavailable):
                await self._store.set_note(self._held, "", 0.001)


class Owner:
    def __init__(self, store: Store, users: Users, audiences: Audiences) -> None:
        self.listener: Listener | None = None
        self._store, self._users = store, users
        self._audiences = audiences
        self._resting: dict[str, float] = {}  # users with very many rows, each with the end of their rest
        self._turns = [asyncio.Lock() for _ in range(SHARES)]

    async def count(self, share: int, *, is_awaited: bool = True, with_sums: bool = True) -> bool:
        """Whether it counted all that was marked. If not, another owner came between, or nothing was."""
        ledger, audiences = self._store.ledger, self._audiences if with_sums else None
        async with self._turns[share]:
            pending = await ledger.pending(share)  # first, so that any later write leaves a later mark
            is_live, head = marked_users(pending.marks), pending.head
            marked = list(is_live) if is_awaited else await self._without_resting(is_live)
            for start in range(0, len(marked), USERS_PER_COMMIT):
                users = marked[start : start + USERS_PER_COMMIT]
                rule = await self._store.feedback(with_flags=False)
                rows, earlier = await self._rows_in(share, users), await ledger.states(share, users)
                if sum(len(own.events) + sum(map(len, own.pages)) for own in rows) < BYTES_WORTH_A_THREAD:
                    found, delta = _changes(rows, earlier, rule, audiences)
                else:
                    found, delta = await asyncio.to_thread(_changes, rows, earlier, rule, audiences)
                counted = list(map(CountedUser, users, found.states, map(StoredRows.outline, rows)))
                last_mark = pending.marks[-1].place if start + USERS_PER_COMMIT >= len(marked) else 0
                if not (head := await ledger.commit(Commit(share, head, delta, counted, last_mark)) or 0):
                    return False
                for user_id, state, _ in counted:
                    if len(state) > BYTES_A_SECOND:
                        self._resting[user_id] = time.monotonic() + len(state) / BYTES_A_SECOND
                if self.listener:
                    _tell(self.listener, found, rows, np.array([is_live[user_id] for user_id in users]))
        return bool(marked)

    async def _rows_in(self, share: int, users: list[str]) -> list[StoredRows]:
        """A stream job may have marked a user in the wrong share, where they would count a second time."""
        rows = await self._users.settled(users)
        if strays := {user_id for user_id in users if share_of(user_id) != share}:
            await self._store.ledger.mark(strays)
            return [
                StoredRows(b"", []) if id_ in strays else own for id_, own in zip(users, rows, strict=True)
            ]
        return rows

    async def _without_resting(self, users: Collection[str]) -> list[str]:
        """A crawler changes all the time, and would take the whole core. So it is marked again for later."""
        now = time.monotonic()
        self._resting = {user_id: end for user_id, end in self._resting.items() if end > now}
        others = [user_id for user_id in users if user_id not in self._resting]
        if 0 < len(others) < len(users):
            await self._store.ledger.mark(self._resting.keys() & users, LIVE)
        return others


def _changes(
    rows: list[StoredRows], earlier: list[bytes], rule: FeedbackRule, audiences: Audiences | None
) -> tuple[Tally, bytes]:
    found = tally(rows, earlier, rule)
    if audiences is None:
        return found, WITHHELD
    credits = found.credited.credits
    return found, delta_of(credits.at(found.came), found.gone, audiences.learn(credits, found.new))


def _tell(listener: Listener, found: Tally, rows: list[StoredRows], is_live: np.ndarray) -> None:
    (credits, places, showings), table = found.credited, found.showings.table
    new = found.new[is_live[credits.users[found.new]]]
    shown = defaultdict(list)
    new_showings = table[:, places[new[credits.behaviors[new] == NO_BEHAVIOR]]]
    for user, page, place in new_showings[[USER, PAGE, PLACE]].T.tolist():
        shown[user, page].append(place)
    for (user, page), own in shown.items():
        listener.shown(page_of("", rows[user].pages[page]), own)

    for at in new[credits.flags[new] & PROMPT_OUTCOME != 0].tolist():
        (user, page), is_click = table[[USER, PAGE], showings[at]], credits.flags[at] & IS_CLICK
        outcome = CLICK if is_click else found.events.behaviors()[places[at] - table.shape[1]]
        listener.followed(page_of("", rows[user].pages[page]), outcome)
