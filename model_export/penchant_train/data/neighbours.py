"""The items that go together: those that the same users took, above all in one visit.

On a real shop's later baskets, these counts found twice as many items as the model's own vectors did.
"""

import numpy as np
from scipy import sparse

from penchant.records.feedback import MINUTE
from penchant.scoring.similarity import Neighbours
from penchant_train.data.dataset import Dataset

NEIGHBOURS = 50
VISIT_GAP = 30 * MINUTE
LARGEST_GROUP = 100  # events. Longer runs are cut, because a group's pairs grow with its square
NEWEST_EVENTS = 5_000_000
POPULARITY_DISCOUNT = 0.25  # the power of a neighbour's own count. A cosine's 0.5 favours rare items
ROWS_AT_A_TIME = 1000


def neighbours_in(dataset: Dataset) -> Neighbours:
    events = np.flatnonzero(dataset.in_history)
    events = np.sort(events[np.argsort(dataset.timestamp[events], kind="stable")[-NEWEST_EVENTS:]])
    items, size = dataset.item[events], dataset.items.vocabulary.size
    new_user = np.diff(dataset.user[events], prepend=-1) != 0
    new_visit = new_user | (np.diff(dataset.timestamp[events], prepend=0) > VISIT_GAP)
    groups = sparse.vstack([_groups(items, starts, size) for starts in (new_visit, new_user)], "csr")
    weighted = groups.T.multiply(groups.sum(1) ** -0.5).tocsr()  # a pair in a large group says less
    totals = weighted.sum(1)

    found = Neighbours(np.zeros((size, NEIGHBOURS), np.int32), np.zeros((size, NEIGHBOURS), np.float16))
    for first in range(0, size, ROWS_AT_A_TIME):
        pairs = (weighted[first : first + ROWS_AT_A_TIME] @ groups).tocoo()
        own, other = pairs.row + first, pairs.col
        strength = pairs.data / totals[own] * (totals[own] / totals[other]) ** POPULARITY_DISCOUNT
        order = np.lexsort((-strength, own))
        order = order[(own != other)[order]]
        place = np.arange(len(order)) - own[order].searchsorted(own[order])
        kept, place = order[place < NEIGHBOURS], place[place < NEIGHBOURS]
        found.rows[own[kept], place], found.strengths[own[kept], place] = other[kept], strength[kept]
    return found


def _groups(items: np.ndarray, starts: np.ndarray, size: int) -> sparse.csr_array:
    """items, and whether each starts a run: [N] -> [groups, item rows], 1 where a group has an item"""
    at = np.arange(len(items))
    group = np.cumsum((at - np.maximum.accumulate(at * starts)) % LARGEST_GROUP == 0) - 1
    counts = sparse.csr_array((np.ones(len(items), np.float32), (group, items)), (group[-1] + 1, size))
    return counts.sign()
