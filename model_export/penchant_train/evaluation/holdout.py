"""A log in two parts: the past, which recommenders may know, and the future, which they must predict."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from penchant import datafiles
from penchant.errors import UserError
from penchant.vocabulary import RESERVED, Vocabulary
from penchant_train.data.dataset import Dataset, Sources, load_dataset
from penchant_train.data.entities import Column, Entities

NEWEST_SHARE = 0.2  # of an impression log

Pairs = dict[str, tuple[str, str]]  # user -> the item that they picked next, and one that they did not


@dataclass
class Holdout:
    past: Dataset
    future: Dataset | Pairs
    description: str


def load_holdout(
    sources: Sources,
    test: Path | None = None,
    pairs: Path | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> Holdout:
    if test and pairs:
        raise UserError("--test and --pairs each name the future. Give one of them")
    log = load_dataset(sources, say)
    if pairs:
        return Holdout(log, read_pairs(pairs, sources.layout), f"the pairs in {pairs.name}")
    if test:
        later = Sources(test, layout=sources.layout, behaviors=sources.behaviors, context=sources.context)
        return Holdout(
            log, load_dataset(replace(later, check_behaviors=False), say), f"the events in {test.name}"
        )
    if log.has_impressions:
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
            f"holding out {description} of {datafiles.named(sources.events)} leaves no click to predict, "
            "or none before it. Use a longer log, or name the future with --test"
        )
    return Holdout(_part(log, ~held), _part(log, held), description)


def read_pairs(path: Path, layout: datafiles.Layout) -> Pairs:
    with datafiles.connect() as db:
        table = datafiles.read_users(db, path, layout, features=())
        if not {"positive", "negative"} <= set(table.extras):
            raise UserError(f"{path} needs the columns user_id, positive and negative")
        rows = db.execute(f"SELECT user_id, positive, negative FROM {table.name} ORDER BY 1").fetchall()
    if table.skipped or table.merged or not rows or not all(map(all, rows)):
        raise UserError(f"{path} needs one row for each user, with no blank cell ({table.summary()})")
    return {user_id: (positive, negative) for user_id, positive, negative in rows}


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
        behavior=Column(log.behavior.values, log.behavior.codes[rows]),
        item=np.argsort(order).astype(log.item.dtype)[log.item[rows]],
        **{
            name: getattr(log, name)[rows]
            for name in ("user", "timestamp", "shown", "acted", "clicked", "again", "position")
        },
    )


def _taken(columns: dict[str, Column], rows: np.ndarray) -> dict[str, Column]:
    return {name: Column(column.values, column.codes[rows]) for name, column in columns.items()}
