"""A made-up log of impressions, in which each item has a click rate of its own."""

import numpy as np

from support.datasets import write_csv

HEADER = ("user_id", "item_id", "timestamp", "label", "device")
EPOCH = 1_700_000_000


def pages(first, last, items=range(40), users=range(150), devices=("phone", "desk")):
    """Five rows a page, a page a minute. Even items are liked, and so is everything on the last device."""
    random, rows = np.random.default_rng(first), []
    for page in range(first, last):
        user, device = random.choice(users), str(random.choice(devices))
        for item in random.choice(items, 5, replace=False):
            rate = (0.1 if item % 2 else 0.6) + 0.2 * (device == devices[-1])
            rows.append((f"u{user}", f"i{item}", EPOCH + 60 * page, int(random.random() < rate), device))
    return rows


def write_log(path, rows):
    return write_csv(path, rows, HEADER)


def with_labels(rows, labels):
    return [(*row[:3], int(label), *row[4:]) for row, label in zip(rows, labels, strict=True)]


def shuffled(rows):
    return with_labels(rows, np.random.default_rng(0).permutation([row[3] for row in rows]))
