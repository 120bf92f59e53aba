"""Windows over users' histories. One pass over a window serves all the targets that follow its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from penchant.catalogue.vocabulary import PADDING
from penchant_train.data.dataset import Dataset

MOST_READERS = (
    64  # of a window, unless it has more steps: bounds the padding that a long run of ties can cause
)


@dataclass
class Batch:
    users: np.ndarray  # [B] rows
    history: np.ndarray  # [B, T] rows
    places: np.ndarray  # [B, T] of those in the dataset's history
    length: np.ndarray  # [B, P] the steps that each target may see
    targets: np.ndarray  # [B, P] places in the dataset
    live: np.ndarray  # [B, P] False where a window has fewer targets than P


class Batches(Sequence[Batch]):
    """Windows of like length, in batches of about `size` targets."""

    def __init__(
        self, dataset: Dataset, targets: np.ndarray, starts: np.ndarray, size: int, most_readers: int
    ):
        """targets: [N] ascending places in the dataset; starts: [N] where each one's window begins."""
        self._dataset, self._targets = dataset, targets
        is_first = (np.diff(starts, prepend=-1) != 0) | (np.diff(dataset.user[targets], prepend=-1) != 0)
        at = np.arange(len(targets), dtype=np.int32)
        self._first = np.flatnonzero((at - np.maximum.accumulate(at * is_first)) % most_readers == 0)
        self._count = np.diff(self._first, append=len(targets))
        self._start = starts[self._first]
        self._steps = dataset.end[targets[self._first + self._count - 1]] - self._start
        self._size = size
        self.windows = len(self._first)
        self.arrange(np.arange(self.windows))

    def arrange(self, order: np.ndarray) -> None:
        """`order` decides which windows of one length share a batch."""
        order = order[np.lexsort((self._count[order], self._steps[order]))]
        load = np.cumsum(np.maximum(self._count, self._steps // 8)[order])
        cuts = np.flatnonzero(np.diff(load // self._size)) + 1
        self._windows = [order[first:last] for first, last in pairwise([0, *cuts, len(order)])]

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Batch:  # type: ignore[override]
        dataset, windows = self._dataset, self._windows[index]
        first, count, start, steps = (
            array[windows, None] for array in (self._first, self._count, self._start, self._steps)
        )
        readers, positions = np.arange(count.max()), np.arange(max(steps.max(), 1))
        targets = self._targets[first + np.minimum(readers, count - 1)]
        places = np.minimum(start + positions, len(dataset.history) - 1)
        history = np.where(positions < steps, dataset.history[places], PADDING)
        length = dataset.end[targets] - start
        return Batch(dataset.user[targets[:, 0]], history, places, length, targets, readers < count)


def training_batches(
    dataset: Dataset, targets: np.ndarray, steps: int, size: int, random: np.random.Generator
) -> Batches:
    """Each target sees the newest part of its history, up to `steps`. Long histories are cut at other
    places every epoch, so that every target meets every length."""
    user, first = dataset.user[targets], dataset.start[targets]
    seen = dataset.end[targets] - first
    phase = np.zeros(dataset.users.vocabulary.size, np.int32)
    too_long = np.unique(user[seen > steps])
    phase[too_long] = random.integers(steps, size=len(too_long))
    skipped = np.maximum(0, seen - 1 - (seen - 1 - phase[user]) % steps)
    batches = Batches(dataset, targets, first + skipped, size, max(MOST_READERS, steps + 1))
    batches.arrange(random.permutation(batches.windows))
    return batches


def serving_batches(dataset: Dataset, targets: np.ndarray, steps: int, size: int) -> Batches:
    """Each target sees exactly what serving would have read just before it."""
    return Batches(
        dataset, targets, np.maximum(dataset.start[targets], dataset.end[targets] - steps), size, MOST_READERS
    )
