"""Small logs, read and trained on as `penchant train` would."""

import csv

import numpy as np

from penchant import simulation
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.models.recipe import recipe_for
from penchant_train.training.losses import Objective
from penchant_train.training.trainer import untrained_scorer

SMALL = {"width": 16, "state_width": 8, "history_length": 10}


def write_csv(path, rows, header=("user_id", "item_id", "timestamp")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def dataset_of(folder, rows, header=("user_id", "item_id", "timestamp"), **sources):
    return load_dataset(Sources(write_csv(folder / "events.csv", rows, header), **sources))


def shop_sources(folder, events=6000, users=300, items=120):
    shop = simulation.Shop(users, items)
    log = simulation.write(folder / "events.csv", shop.events(events))
    return Sources(log, simulation.write(folder / "items.csv", shop.catalogue()))


def objective_for(dataset, kind="dien", **choices):
    """An untrained model's losses, over the whole log."""
    everything = np.arange(len(dataset.item))
    return Objective(untrained_scorer(dataset, recipe_for(kind, **choices), everything), dataset, everything)
