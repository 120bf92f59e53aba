"""The counters' sums on their way through a store: a commit's delta, or a part of a snapshot.

Either is a number of records, those records, and then sums of the audiences.
"""

import numpy as np

from penchant.signals.audience import SUM
from penchant.signals.counters import FIELDS, ItemCounters, sums_of
from penchant.signals.credits import Credits
from penchant.signals.tastes import LANES

ROW = np.dtype([("key", "<i8"), ("record", "<f8", FIELDS)])
ROWS_PER_PART = 4096
# In place of a delta, just before a replay. A load's deltas would take ten times the room of its rows.
WITHHELD = b"?"


def delta_of(came: Credits, gone: Credits, audiences: np.ndarray) -> bytes:
    """audiences: [N] of SUM"""
    changes = [_rows(*sums_of(each, sign)) for each, sign in ((came, 1), (gone, -1)) if len(each.keys)]
    return _packed(np.concatenate(changes), audiences) if changes else b""


def parts_of(counters: ItemCounters) -> list[bytes]:
    records, audiences = _rows(*counters.all()), counters.audiences.all()
    count = max(len(records), len(audiences)) // ROWS_PER_PART + 1
    return list(map(_packed, np.array_split(records, count), np.array_split(audiences, count)))


def size_of(counters: ItemCounters) -> int:
    """About that of a snapshot, in bytes."""
    return len(counters) * ROW.itemsize + len(counters.audiences) * LANES * SUM.itemsize


def add_to(counters: ItemCounters, sums: bytes) -> None:
    if sums:
        rows = np.frombuffer(sums, ROW, int.from_bytes(sums[:4]), 4)
        counters.add(rows["key"].copy(), rows["record"].copy())
        counters.audiences.add(np.frombuffer(sums, SUM, offset=4 + rows.nbytes))


def _packed(records: np.ndarray, audiences: np.ndarray) -> bytes:
    return len(records).to_bytes(4) + records.tobytes() + audiences.tobytes()


def _rows(keys: np.ndarray, records: np.ndarray) -> np.ndarray:
    rows = np.empty(len(keys), ROW)
    rows["key"], rows["record"] = keys, records
    return rows
