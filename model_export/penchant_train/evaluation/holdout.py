"""A log in two parts: the past, which recommenders may learn from, and the future, which they predict."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from penchant import files
from penchant.bundles.steps import tie_ranks
from penchant.catalogue.vocabulary import RESERVED, Vocabulary
from penchant.errors import UserError
from penchant_train.data.dataset import Dataset
from penchant_train.data.entities import Column, Entities
from penchant_train.data.labels import labels_of
from penchant_train.data.loading import Sources, load_dataset

NEWEST_SHARE = 0.2  # of an impression log
ROW_FIELDS = [each.name for each in fields(Dataset) if each.type is np.ndarray]

Pairs = dict[str, tuple[str, str]]  # user -> the item that they picked next, and one that they did not


@dataclass
class Holdout:
    log: Dataset  # both parts
    held: np.ndarray  # [N] bool: the future
    description: str
    own_past: Dataset | None = None  # if it was read by itself
    negatives: dict[str, str] = field(default_factory=dict)  # by user, if the future was given as pairs

    @cached_property
    def past(self) -> Dataset:
        return self.own_past or _part(self.log, ~self.held)

    @cached_property
    def on_impressions(self) -> bool:
        return bool(self.log.shown[self.held].any())


def load_holdout(
    sources: Sources,
    test: Path | None = None,
    pairs: Path | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> Holdout:
    """Without `test` or `pairs`, the log's own end is held out."""
    if test and pairs:
        raise UserError("--test and --pairs each name the future. Give one of them")
    log = load_dataset(sources, say)
    if pairs:
        given = read_pairs(pairs, sources.layout)
        negatives = {user_id: negative for user_id, (_, negative) in given.items()}
        return Holdout(*_joined(log, _as_events(given, log)), f"the pairs in {pairs.name}", log, negatives)
    if test:
        later = replace(sources, events=test, items=None, users=None, check_behaviors=False)
        if log.feedback:
            later = replace(later, feedback=asdict(log.feedback))
        if sources.items:
            later = replace(later, item_features=(), text=())
        if sources.users:
            later = replace(later, user_features=())
        return Holdout(*_joined(log, load_dataset(later, say)), f"the events in {test.name}", log)
    if labels_of(log).are_rates:
        held = log.timestamp > np.quantile(log.timestamp, 1 - NEWEST_SHARE)
        description = f"the newest {NEWEST_SHARE:.0%} of the impressions"
    else:
        # Events that are tied for last go together, or those left behind would give the answer away.
        last = np.searchsorted(log.user, log.user, side="right") - 1
        held = (log.timestamp == log.timestamp[last]) & (log.end > log.start)
        tied = np.count_nonzero(held) > len(np.unique(log.user[held]))
        description = "each user's last event" + " and those tied with it" * bool(tied)
    if not log.clicked[held].any() or not log.clicked[~held].any():
        raise UserError(
            f"holding out {description} of {files.named(sources.events)} leaves no click to predict, "
            "or none before it. Use a longer log, or name the future with --test"
        )
    return Holdout(log, held, description)


def read_pairs(path: Path, layout: files.Layout) -> Pairs:
    with files.connect() as db:
        table = files.read_users(db, path, layout, features=())
        if not {"positive", "negative"} <= set(table.extras):
            raise UserError(f"{path} needs the columns user_id, positive and negative")
        rows = db.execute(f"SELECT user_id, positive, negative FROM {table.name} ORDER BY 1").fetchall()
    if table.skipped or table.merged or not rows or not all(map(all, rows)):
        raise UserError(f"{path} needs one row for each user, with no blank cell ({table.summary()})")
    return {user_id: (positive, negative) for user_id, positive, negative in rows}


def _as_events(pairs: Pairs, past: Dataset) -> Dataset:
    """Each positive, just after the past ends."""
    positives, count = Column.of([positive for positive, _ in pairs.values()]), len(pairs)
    rows: dict[str, Any] = {name: np.zeros_like(getattr(past, name)[[0] * count]) for name in ROW_FIELDS} | {
        "user": np.arange(count) + RESERVED,
        "item": positives.codes + RESERVED,
        "timestamp": np.full(count, past.timestamp.max() + 1),
        "acted": np.ones(count, bool),
        "clicked": np.ones(count, bool),
    }
    blank = Column.of([""] * count)
    return replace(
        past,
        items=Entities(Vocabulary(positives.values)),
        users=Entities(Vocabulary(list(pairs))),
        contexts=dict.fromkeys(past.contexts, blank),
        candidate_features=dict.fromkeys(past.candidate_features, blank),
        behavior=Column.of([(past.predicted or [""])[0]] * count),
        **rows,
    )


def _joined(past: Dataset, future: Dataset) -> tuple[Dataset, np.ndarray]:
    """One log of both, and which of its rows are the future's. A row that both hold is the future's."""
    items, users = past.items.merged(future.items), past.users.merged(future.users)
    later = {name: getattr(future, name) for name in ROW_FIELDS}
    later |= {
        "item": items.rows_of(future.items)[future.item],
        "user": users.rows_of(future.users)[future.user],
    }
    rows: dict[str, Any] = {name: np.r_[getattr(past, name), later[name]] for name in ROW_FIELDS}
    behavior = past.behavior + future.behavior
    contexts = {name: column + future.contexts[name] for name, column in past.contexts.items()}
    features = {
        name: each + future.candidate_features[name] for name, each in past.candidate_features.items()
    }
    ties = np.r_[[0] * RESERVED, tie_ranks(items.vocabulary.ids)][rows["item"]]
    keys = [
        rows["request"] * rows["shown"],
        *(each.codes * rows["shown"] for each in contexts.values()),
        rows["position"],
    ]
    keys += [rows["shown"], behavior.codes, rows["item"], ties, rows["timestamp"], rows["user"]]
    order = np.lexsort(keys)
    order = order[np.any([np.diff(key[order].astype(int), append=-1) for key in keys], axis=0)]
    rows = {name: column[order] for name, column in rows.items()} | {"again": np.zeros(len(order), bool)}
    rows |= {"contexts": _taken(contexts, order), "candidate_features": _taken(features, order)}
    log = replace(past, items=items, users=users, ends=future.ends, behavior=behavior[order], **rows)
    return log, order >= len(past.item)


def _part(log: Dataset, rows: np.ndarray) -> Dataset:
    """rows: [N] bool. The catalogue stays whole, in order of first appearance within the part."""
    first_seen = np.full_like(log.first_seen, np.iinfo(np.int64).max)
    first_seen[:RESERVED] = np.iinfo(np.int64).min
    np.minimum.at(first_seen, log.item[rows], log.timestamp[rows])
    order = np.argsort(first_seen, kind="stable")
    ids = [log.items.vocabulary.id_at(row) for row in order[RESERVED:].tolist()]
    return replace(
        log,
        items=Entities(Vocabulary(ids), _taken(log.items.attributes, order)),
        contexts=_taken(log.contexts, rows),
        candidate_features=_taken(log.candidate_features, rows),
        behavior=log.behavior[rows],
        item=np.argsort(order).astype(log.item.dtype)[log.item[rows]],
        **{name: getattr(log, name)[rows] for name in ROW_FIELDS if name != "item"},
    )


def _taken(columns: dict[str, Column], rows: np.ndarray) -> dict[str, Column]:
    return {name: column[rows] for name, column in columns.items()}
