"""A set of ids in little more memory than their text. A plain set takes about 100 bytes for each."""

from collections.abc import Iterator

BUCKETS = 2**14


class IdSet:
    """Each bucket is one string of ids between NULs, which no id holds. Safe to read while one writes."""

    def __init__(self) -> None:
        self._buckets = ["\0"] * BUCKETS
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __contains__(self, id_: str) -> bool:
        return f"\0{id_}\0" in self._buckets[hash(id_) % BUCKETS]

    def __iter__(self) -> Iterator[str]:
        for bucket in self._buckets:
            yield from bucket.split("\0")[1:-1]

    def add(self, id_: str) -> None:
        at = hash(id_) % BUCKETS
        if f"\0{id_}\0" not in self._buckets[at]:
            self._buckets[at] += f"{id_}\0"
            self._size += 1

    def discard(self, id_: str) -> None:
        if id_ in self:
            at = hash(id_) % BUCKETS
            self._buckets[at] = self._buckets[at].replace(f"\0{id_}\0", "\0")
            self._size -= 1
