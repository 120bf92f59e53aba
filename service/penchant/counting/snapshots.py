"""A snapshot is the counters as of one delta of each share. A worker loads it, and follows from there."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import orjson

from penchant.counting.sums import parts_of
from penchant.counting.tally import credits_in
from penchant.errors import StoreUnavailable
from penchant.records.feedback import FeedbackRule
from penchant.signals.audience import Walk
from penchant.signals.counters import ItemCounters, sums_of
from penchant.signals.credits import Credits
from penchant.stores.base import Store
from penchant.stores.ledger import SHARES, SNAPSHOTS, Commit, deltas_queue

SNAPSHOT, LOCK = "snapshot", "saving-snapshot"  # notes
LOCK_SECONDS = HOLD_SECONDS = 6.0  # then those of a process that has died lapse
MOST_REPLAYED = 10_000_000  # credits, about 1 GB while they are sorted. Older ones miss the audiences


@dataclass(frozen=True)
class Snapshot:
    build: str  # names the replay that it goes back to. Followers load the counters again when this changes
    rule: FeedbackRule
    rows: int  # in that replay
    cursors: list[int]  # for each share, the place of the last delta that it holds
    parts: Sequence[int] = ()  # their places in the queue

    @classmethod
    def of(cls, note: str | None) -> Self | None:
        if note is None:
            return None
        fields: dict[str, Any] = orjson.loads(note)
        return cls(rule=FeedbackRule(**fields.pop("rule")), **fields)

    async def save(self, store: Store, parts: list[bytes]) -> None:
        places = [await store.ledger.append(SNAPSHOTS, part) for part in parts or [b""]]
        await store.set_note(SNAPSHOT, orjson.dumps(asdict(self) | {"parts": places}).decode())
        await store.ledger.trim({SNAPSHOTS: places[0] - 1})


@asynccontextmanager
async def snapshot_lock(store: Store) -> AsyncIterator[bool]:
    """Whether this process has it."""

    async def renew() -> None:
        while True:
            await asyncio.sleep(LOCK_SECONDS / 4)
            with suppress(StoreUnavailable):
                await store.set_note(LOCK, "held", LOCK_SECONDS)

    if await store.set_note(LOCK, "held", LOCK_SECONDS, replace=False) is not None:
        yield False
        return
    renewing = asyncio.create_task(renew())
    try:
        yield True
    finally:
        renewing.cancel()
        with suppress(StoreUnavailable):
            await store.set_note(LOCK, "", 0.001)


async def replay(store: Store, rule: FeedbackRule) -> int:
    """Save a new build, from every counted state in order of time, as in training. Returns its items."""
    counters, cursors, users = ItemCounters(), list[int](), 0
    kept, rows = credits_in([]), 0
    for share in range(SHARES):
        while not (found := await _states_of(store, share)):
            pass
        cursor, states = found
        credits = await asyncio.to_thread(credits_in, states)
        credits.users[:] += users
        cursors, users, rows = [*cursors, cursor], users + len(states), rows + len(credits.keys)
        kept = await asyncio.to_thread(_newest, Credits.joined([kept, credits]), counters)
    await asyncio.to_thread(lambda: counters.add(*sums_of(kept)))
    await asyncio.to_thread(lambda: Walk(counters.audiences, kept).until(np.inf))
    counters.forget_idle()
    await Snapshot(secrets.token_hex(8), rule, rows, cursors).save(store, parts_of(counters))
    # Followers load a new build whole, so none needs the deltas before it.
    await store.ledger.trim({deltas_queue(share): cursor for share, cursor in enumerate(cursors)})
    return counters.items()


def _newest(credits: Credits, counters: ItemCounters) -> Credits:
    """Those that do not fit go to the counters."""
    if len(credits.times) <= MOST_REPLAYED:
        return credits
    is_old = credits.times < np.partition(credits.times, -MOST_REPLAYED)[-MOST_REPLAYED]
    counters.add(*sums_of(credits.at(is_old)))
    return credits.at(~is_old)


async def _states_of(store: Store, share: int) -> tuple[int, list[bytes]] | None:
    """With the place of the delta that they match, or None if a commit came between. Marks wait meanwhile."""
    ledger, states = store.ledger, dict[str, bytes]()
    head = await ledger.commit(Commit(share, (await ledger.pending(share)).head, hold_seconds=HOLD_SECONDS))
    async for page in ledger.all_states(share):
        states.update(page)
        head = head and await ledger.commit(Commit(share, head, hold_seconds=HOLD_SECONDS))
    head = head and await ledger.commit(Commit(share, head))
    return (head, list(states.values())) if head else None
