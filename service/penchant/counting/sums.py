"""The counters' sums on their way through a store: a commit's delta, or a part of a snapshot."""

import numpy as np

from penchant.signals.counters import FIELDS, ItemCounters, sums_of
from penchant.signals.credits import Credits

ROW = np.dtype([("key", "<i8"), ("record", "<f8", FIELDS)])
ROWS_PER_PART = 8192


def delta_of(came: Credits, gone: Credits) -> bytes:
    return b"".join(_packed(*sums_of(each, sign)) for each, sign in ((came, 1), (gone, -1)) if len(each.keys))


def parts_of(counters: ItemCounters) -> list[bytes]:
    keys, records = counters.all()
    parts = (slice(start, start + ROWS_PER_PART) for start in range(0, len(keys), ROWS_PER_PART))
    return [_packed(keys[part], records[part]) for part in parts]


def add_to(counters: ItemCounters, sums: bytes) -> None:
    if sums:
        rows = np.frombuffer(sums, ROW)
        counters.add(rows["key"].copy(), rows["record"].copy())


def _packed(keys: np.ndarray, records: np.ndarray) -> bytes:
    rows = np.empty(len(keys), ROW)
    rows["key"], rows["record"] = keys, records
    return rows.tobytes()
