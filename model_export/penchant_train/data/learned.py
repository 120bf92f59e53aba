"""Which pages a model has learned from. Clocks cannot say: rows come late, or are stamped ahead."""

from typing import NamedTuple

import numpy as np

from penchant.catalogue.vocabulary import RESERVED
from penchant.system.hashing import keys_of
from penchant_train.data.dataset import Dataset

MOST_PAGES = 4_000_000
MIXER = np.uint64(0x9E3779B97F4A7C15)


class LearnedPages(NamedTuple):
    """A page is a user's targets of one time. Its mark is a hash, too short to tell whose it was."""

    until: int = -(2**62)  # all pages up to this time count as learned
    ends: int = -(2**62)  # as `Dataset.ends`, of the last log
    marks: np.ndarray = np.zeros(0, np.int32)  # of the later pages

    def holds(self, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
        return (dataset.timestamp[rows] <= self.until) | np.isin(_marks(dataset, rows), self.marks)

    def adding(self, dataset: Dataset) -> "LearnedPages":
        rows = np.flatnonzero(dataset.is_target & (dataset.timestamp > self.until))
        marks = np.union1d(self.marks, _marks(dataset, rows))
        if len(marks) <= MOST_PAGES:
            return LearnedPages(self.until, dataset.ends, marks)
        times = dataset.timestamp[rows]
        until = int(np.sort(times)[-MOST_PAGES // 2 :][0]) - 1
        return LearnedPages(until, dataset.ends, np.unique(_marks(dataset, rows[times > until])))


def _marks(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    users = keys_of(dataset.users.vocabulary.ids)[dataset.user[rows] - RESERVED]
    return ((users + dataset.timestamp[rows]).astype(np.uint64) * MIXER >> np.uint64(33)).astype(np.int32)
