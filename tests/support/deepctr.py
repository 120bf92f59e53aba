"""Small DeepCTR-Torch models, and that library's own scores for a request."""

import csv
import sys
from types import SimpleNamespace

import numpy as np
import torch

# Importing the library asks PyPI for its newest version, through this module.
sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)

from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat  # noqa: E402
from deepctr_torch.models import DIEN, DIN, DeepFM  # noqa: E402

__all__ = ["DIEN", "DIN", "DeepFM", "DenseFeat", "SparseFeat", "VarLenSparseFeat"]

STEPS = 6
ITEMS = {row: {"item_id": row, "cate_id": row % 4, "brand": row % 3, "price": row / 20} for row in range(20)}
USERS = {row: {"user_id": row, "gender": row % 2, "age": row / 5} for row in range(5)}
CONTEXT = {"device": 2, "hour": 0.4}
PAIRED = ["item_id", "cate_id"]


def sequence(name, rows, width, table=None, length="seq_length", **options):
    group = options.pop("group_name", "default_group")
    column = SparseFeat(name, rows, width, embedding_name=table, group_name=group)
    return VarLenSparseFeat(column, options.pop("maxlen", STEPS), length_name=length, **options)


def histories(prefix="hist"):
    return [sequence(f"{prefix}_item_id", 20, 5, "item_id"), sequence(f"{prefix}_cate_id", 4, 3, "cate_id")]


def item_columns():
    return [SparseFeat("item_id", 20, 5), SparseFeat("cate_id", 4, 3)]


def every_column():
    """Item, user and context columns, sparse and dense, in no helpful order."""
    return [
        DenseFeat("hour"),
        SparseFeat("gender", 2, 2),
        SparseFeat("brand", 3, 2),
        *item_columns(),
        DenseFeat("price"),
        SparseFeat("device", 3, 4),
        SparseFeat("user_id", 5, 6),
        DenseFeat("age"),
        *histories(),
    ]


@torch.no_grad()
def enlarged(model):
    """The library's initial weights score everything 0.5, which would hide any fault."""
    for name, weight in model.named_parameters():
        spread = 1 if "embedding" in name else 1.2 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
        weight.normal_(0, 0.3 if "alpha" in name else spread)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.weight += 1
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
    return model


def write_table(path, rows):
    rows = list(rows)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def inputs(model, requests):
    """The library's input, from (user, candidate, history, further values) for each row."""
    columns = {name: np.zeros((len(requests), stop - at)) for name, (at, stop) in model.feature_index.items()}
    for row, (user, candidate, history, further) in enumerate(requests):
        past = history[-STEPS:]
        values = USERS[user] | ITEMS[candidate] | further | {"seq_length": len(past)}
        values |= {f"hist_{name}": [ITEMS[item][name] for item in past] for name in PAIRED}
        for name in values.keys() & columns.keys():
            columns[name][row, : np.size(values[name])] = values[name]
    return columns


def library_scores(model, user, candidates, history, further=CONTEXT):
    # The last row is there because the library fails when every history is empty.
    requests = [(user, candidate, history, further) for candidate in candidates] + [(0, 0, [0], {})]
    return model.predict(inputs(model, requests)).ravel()[:-1]
