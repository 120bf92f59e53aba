"""Who was deleted, and when. Users are remembered by a keyed hash, never by their id.

The store lists each deletion as KEY:HASH:TIMESTAMP, the first two in hexadecimal.
"""

import hashlib
import secrets
from collections.abc import Iterable, Sequence
from typing import TypeVar

from penchant.records.history import Event, Impression
from penchant.stores.base import DELETIONS_PER_PAGE, Store

Rows = TypeVar("Rows", Event, Impression)


class Deletions:
    """A process's copy of the store's list. A restored dump brings its own key, so there may be several."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._times: dict[bytes, dict[bytes, int]] = {}  # by key, then by hash
        self.read, self._last = 0, ""  # how much of the list has been read, and the last of that

    def time_of(self, user_id: str) -> int | None:
        found = None
        for key, times in self._times.items():
            if (at := times.get(_hash(key, user_id))) is not None:
                found = max(at, found or at)
        return found

    def surviving(self, rows: Sequence[Rows]) -> Sequence[Rows]:
        """Without those that their user's deletion removed, or would have."""
        if not self._times:
            return rows
        times = {user_id: self.time_of(user_id) for user_id in {row[0] for row in rows}}
        return [
            row
            for row in rows
            if (at := times[row[0]]) is None or (row[1] >= at and self.time_of(_name_of(row)) is None)
        ]

    def all(self) -> list[str]:
        keys = self._times.items()
        return [f"{key.hex()}:{hash_.hex()}:{at}" for key, times in keys for hash_, at in times.items()]

    async def remember(self, times: Iterable[tuple[str, int]], ahead: Iterable[Event | Impression]) -> None:
        """Users with the times of their deletion, and their rows that were stamped later than that."""
        await self.follow()
        key = next(iter(self._times), secrets.token_bytes(16))
        names = [*times, *((_name_of(row), row.timestamp) for row in ahead)]
        await self._add([f"{key.hex()}:{_hash(key, name).hex()}:{max(at, 0)}" for name, at in names])

    async def _add(self, deletions: Sequence[str]) -> None:
        await self._store.add_deletions(deletions)
        self._note(deletions)

    async def restore(self, deletions: Sequence[str]) -> None:
        await self.follow()
        await self._add(sorted(set(deletions).difference(self.all())))

    async def follow(self) -> None:
        while True:
            start, last = max(self.read - 1, 0), self._last  # another task may go further meanwhile
            page = await self._store.deletions(start)
            if last and page[:1] != [last]:  # the store was emptied or restored
                self.read, self._last = 0, ""
                continue
            self._note(page)
            self.read, self._last = start + len(page), page[-1] if page else ""
            if len(page) < DELETIONS_PER_PAGE:
                return

    def _note(self, deletions: Sequence[str]) -> None:
        for deletion in deletions:
            key, digits, at = deletion.split(":")
            times, hash_ = self._times.setdefault(bytes.fromhex(key), {}), bytes.fromhex(digits)
            times[hash_] = max(int(at), times.get(hash_, 0))


def deleted_among(user_ids: Iterable[str], deletions: Sequence[str]) -> set[str]:
    """By a list that a dump carries."""
    listed = {deletion.rpartition(":")[0] for deletion in deletions}
    keys = {each.partition(":")[0] for each in listed}
    return {
        id_ for id_ in user_ids for key in keys if f"{key}:{_hash(bytes.fromhex(key), id_).hex()}" in listed
    }


def _name_of(row: Event | Impression) -> str:
    """No user has it, since no id holds NUL."""
    return f"{row[0]}\0{row[1]}\0{row[2] if isinstance(row[2], str) else min(row[2], default='')}"


def _hash(key: bytes, user_id: str) -> bytes:
    return hashlib.blake2b(user_id.encode(), key=key, digest_size=16).digest()
