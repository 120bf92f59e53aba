"""Who was deleted, and when. Users are remembered by a keyed hash, never by their id."""

import hashlib
import secrets
import time
from collections.abc import Sequence
from typing import TypeVar

from penchant.records.history import Event, Impression
from penchant.stores.base import DELETIONS_PER_PAGE, Store

DELETION = r"[0-9a-f]{32}:[0-9a-f]{32}:[0-9]{1,15}"  # the key, the hash and the timestamp

Rows = TypeVar("Rows", Event, Impression)


class Deletions:
    """A process's copy of the store's list. A restored dump brings its own key, so there may be several."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._times: dict[bytes, dict[bytes, int]] = {}  # by key, then by hash
        self._read, self._last = 0, ""

    def time_of(self, user_id: str) -> int | None:
        found = None
        for key, times in self._times.items():
            if (at := times.get(_hash(key, user_id))) is not None:
                found = max(at, found or at)
        return found

    def surviving(self, rows: Sequence[Rows]) -> Sequence[Rows]:
        """Without those from before their user's deletion."""
        if not self._times:
            return rows
        times = {user_id: self.time_of(user_id) for user_id in {row[0] for row in rows}}
        return [row for row in rows if (at := times[row[0]]) is None or row[1] >= at]

    def all(self) -> list[str]:
        keys = self._times.items()
        return [f"{key.hex()}:{hash_.hex()}:{at}" for key, times in keys for hash_, at in times.items()]

    async def delete(self, user_id: str) -> None:
        fresh = secrets.token_hex(16)
        key = await self._store.set_mark("deletion-key", fresh, replace=False) or fresh
        await self.add([f"{key}:{_hash(bytes.fromhex(key), user_id).hex()}:{time.time_ns() // 1_000_000}"])
        await self._store.delete_user(user_id)

    async def add(self, deletions: Sequence[str]) -> None:
        for start in range(0, len(deletions), DELETIONS_PER_PAGE):
            await self._store.add_deletions(deletions[start : start + DELETIONS_PER_PAGE])
        self._note(deletions)

    async def restore(self, deletions: Sequence[str]) -> bool:
        """Add those that the store lacks, and say if there were any."""
        await self.follow()
        missing = sorted(set(deletions).difference(self.all()))
        await self.add(missing)
        return bool(missing)

    async def enforce(self) -> bool:
        """Remove any stored rows from before their user's deletion, and say if there were any."""
        found = False
        async for written in self._store.all_rows():
            for user_id, _, rows, *_ in written:
                if (at := self.time_of(user_id)) and any(row[1] < at for row in rows):
                    await self._store.delete_user(user_id, at)
                    found = True
        return found

    async def follow(self) -> None:
        while True:
            page = await self._store.deletions(start := max(self._read - 1, 0))
            if self._read and page[:1] != [self._last]:  # the store was emptied or restored
                self._read = 0
                continue
            self._note(page)
            self._read, self._last = start + len(page), page[-1] if page else ""
            if len(page) < DELETIONS_PER_PAGE:
                return

    def _note(self, deletions: Sequence[str]) -> None:
        for deletion in deletions:
            key, digits, at = deletion.split(":")
            times, hash_ = self._times.setdefault(bytes.fromhex(key), {}), bytes.fromhex(digits)
            times[hash_] = max(int(at), times.get(hash_, 0))


def _hash(key: bytes, user_id: str) -> bytes:
    return hashlib.blake2b(user_id.encode(), key=key, digest_size=16).digest()
