"""What a store keeps for counting. Users are divided into shares, and each share has three things.

    a queue of marks     each write leaves one, which names the users that it changed
    counted states       for each user, the credits that the counters hold
    a queue of deltas    what each commit added to the counters. Workers follow these

A commit changes all three at once, and only if no other came between. So two owners never count twice.
"""

import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import NamedTuple

SHARES = 8
ENTRIES_PER_READ = 50
MARKS_PER_READ = 20_000
USERS_PER_PAGE = 500
SNAPSHOTS = "snapshots"  # a further queue, for the parts of the counters' snapshots
LIVE, QUIET = "L", "Q"  # a mark starts with one. Rows that are only loaded or moved stay out of the metrics


class QueueEntry(NamedTuple):
    place: int  # in its queue: nanoseconds on the store's clock, which always rise
    content: bytes


class Pending(NamedTuple):
    head: int  # the place of the share's last delta, or 0
    marks: list[QueueEntry]  # oldest first, and none while the share is held


class CountedUser(NamedTuple):
    user_id: str
    state: bytes  # empty if they have no rows
    outline: int  # of the rows that it came from


class Commit(NamedTuple):
    share: int
    head: int  # as it was before anything was read
    delta: bytes = b""
    users: Sequence[CountedUser] = ()
    last_mark: int = 0  # the marks up to this place are done
    hold_seconds: float = 0  # for which `pending` then shows no marks, so that the states can be read

    def entry(self) -> bytes:
        """The head goes before the delta, so that a follower can tell if it has missed one."""
        return self.head.to_bytes(8) + self.delta


def share_of(user_id: str) -> int:
    return zlib.crc32(user_id.encode()) % SHARES


def marks_queue(share: int) -> str:
    return f"marks-{share}"


def deltas_queue(share: int) -> str:
    return f"deltas-{share}"


def marks_for(users: Iterable[str], kind: str) -> dict[int, str]:
    """By share: the kind and then the ids, with NUL between."""
    shares = defaultdict(list)
    for user_id in users:
        shares[share_of(user_id)].append(user_id)
    return {share: kind + "\0".join(ids) for share, ids in shares.items()}


def marked_users(marks: Iterable[QueueEntry]) -> dict[str, bool]:
    """Each user once, and whether all their marks are live."""
    kinds: dict[bool, list[bytes]] = {True: [], False: []}
    for _, content in marks:
        kinds[content.startswith(LIVE.encode())].append(content[1:])
    users: dict[str, bool] = {}
    for is_live, ids in kinds.items():
        users |= dict.fromkeys(b"\0".join(ids).decode(errors="replace").split("\0") if ids else (), is_live)
    return users


class Ledger(ABC):
    """Marking and committing work on a full Redis too, so that a deletion can be counted."""

    @abstractmethod
    async def mark(self, users: Iterable[str], kind: str = QUIET) -> None: ...

    @abstractmethod
    async def oldest_marks(self) -> list[int | None]:
        """For each share, the place of its oldest mark."""

    @abstractmethod
    async def newest_marks(self) -> list[int | None]: ...

    @abstractmethod
    async def pending(self, share: int) -> Pending: ...

    @abstractmethod
    async def states(self, share: int, users: Sequence[str]) -> list[bytes]: ...

    @abstractmethod
    def all_states(self, share: int) -> AsyncIterator[Mapping[str, bytes]]:
        """In pages, by user. Some may repeat."""

    @abstractmethod
    async def commit(self, commit: Commit) -> int | None:
        """The new head, or None if the head had moved, and nothing was done."""

    @abstractmethod
    async def append(self, queue: str, content: bytes) -> int: ...

    @abstractmethod
    async def entries(self, after: Mapping[str, int], most: int = ENTRIES_PER_READ) -> list[list[QueueEntry]]:
        """For each queue, those after a place."""

    @abstractmethod
    async def trim(self, through: Mapping[str, int]) -> None:
        """Drop each queue's entries up to a place."""
