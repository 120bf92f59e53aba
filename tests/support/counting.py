"""Credits from plain columns."""

import numpy as np

from penchant.records.feedback import FeedbackRule
from penchant.signals.credits import LogRows, credits_of
from penchant.system.hashing import keys_of


def credits_for(users, items, times, is_click):
    """Each row is a click or a showing."""
    behaviors = keys_of([""]) * np.array(is_click)
    rows = LogRows(np.array(users), keys_of(list(items)), np.array(times), behaviors, 0 * behaviors)
    return credits_of(rows, FeedbackRule()).credits
