"""A log as a few flat arrays, in the order of the history rule. Samples are views of these, never copies."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from duckdb import DuckDBPyConnection

from penchant import logs
from penchant.errors import UserError
from penchant.vocabulary import RESERVED, Vocabulary
from penchant_train.columns import code_values, parse_features
from penchant_train.embedding import Column, Entities

MEMORY_LIMIT = "2GB"  # for DuckDB, which spills the rest to disk


@dataclass(frozen=True)
class Sources:
    events: Path
    items: Path | None = None
    users: Path | None = None
    layout: logs.Layout = field(default_factory=logs.Layout)
    behaviors: tuple[str, ...] | None = None
    context: Sequence[str] = ()  # features, each `name` or `name:kind`
    item_features: Sequence[str] = ()
    user_features: Sequence[str] = ()
    check_behaviors: bool = True  # a user may misspell one; a trained model's need not all be in a later log


@dataclass
class Dataset:
    """Every distinct row of the log is a target, and the clicked ones form `history`. N targets, by user and time."""

    items: Entities  # in order of first appearance
    users: Entities
    contexts: dict[str, Column]
    kinds: dict[str, dict[str, str | None]]  # of the declared "item", "user" and "context" features
    behaviors: tuple[str, ...] | None
    user: np.ndarray  # [N] rows
    item: np.ndarray  # [N] rows
    timestamp: np.ndarray  # [N]
    clicked: np.ndarray  # [N] bool

    def __post_init__(self) -> None:
        self.history = self.item[self.clicked]
        #: [N] clicks before each target; a clicked target's own place in `history`
        self.place = np.cumsum(self.clicked, dtype=np.int32) - self.clicked
        #: [N] target i may see `history[start[i]:end[i]]`: its user's clicks, strictly earlier than itself
        new_user = np.diff(self.user, prepend=-1) != 0
        self.start = np.maximum.accumulate(self.place * new_user)
        self.end = np.maximum.accumulate(self.place * (new_user | (np.diff(self.timestamp, prepend=0) != 0)))
        #: [item rows] when each item first appears
        self.first_seen = np.full(self.items.vocabulary.size, np.iinfo(np.int64).max)
        np.minimum.at(self.first_seen, self.item, self.timestamp)

    def share_of_repeats(self) -> float:
        """Of the first million clicks, those on an item that the same user has clicked before."""
        users, items = self.user[self.clicked][:1_000_000], self.history[:1_000_000]
        return 1 - len(np.unique(users.astype(np.int64) * self.items.vocabulary.size + items)) / len(items)

    @property
    def has_impressions(self) -> bool:
        return len(self.history) < len(self.item)


def load_dataset(sources: Sources, say: Callable[[str], None] = lambda line: None) -> Dataset:
    with logs.connect(MEMORY_LIMIT) as db:
        events = logs.read_events(db, sources.events, sources.layout)
        say(events.summary())
        if not events.rows:
            raise UserError(f"too little data: {sources.events} holds no events")
        _keep_behaviors(db, events, sources.behaviors, sources.check_behaviors)
        item_table = logs.read_items(db, sources.items, sources.layout) if sources.items else None
        user_table = logs.read_users(db, sources.users, sources.layout) if sources.users else None
        # Without a file of their own, attributes come from each item's or user's newest event.
        item_extras, user_extras = (item_table or events).extras, (user_table or events).extras
        category = ["category"] if "category" in item_extras else []
        kinds = {
            "item": parse_features("--item-feature", [*category, *sources.item_features], item_extras),
            "user": parse_features("--user-feature", sources.user_features, user_extras),
            "context": parse_features("--context", sources.context, events.extras),
        }
        shown = dict.fromkeys([*kinds["item"], *(["title"] if "title" in item_extras else [])])
        items = _entities(db, "item", item_table, shown)
        users = _entities(db, "user", user_table, kinds["user"])
        say(_columns_report(kinds, [events, item_table, user_table]))
        dataset = _targets(db, items, users, kinds, sources.behaviors)
    if not len(dataset.history):
        raise UserError(f"every label in {sources.events} is 0, so there is no click to learn from")
    return dataset


def _keep_behaviors(
    db: DuckDBPyConnection, events: logs.Table, behaviors: tuple[str, ...] | None, check: bool
) -> None:
    db.execute("CREATE TABLE wanted AS SELECT unnest(?::VARCHAR[]) AS behavior", [["", *(behaviors or ())]])
    condition = "label = 0 OR behavior IN (FROM wanted)" if behaviors else "true"
    db.execute(f"CREATE VIEW kept AS FROM {events.name} WHERE {condition}")
    if behaviors and check:
        found = [
            name
            for (name,) in db.execute(f"SELECT DISTINCT behavior FROM {events.name} ORDER BY 1").fetchall()
        ]
        if missing := [name for name in behaviors if name not in found]:
            raise UserError(
                f"--behaviors: no event is a {missing[0]!r}. The log has: {', '.join(filter(None, found[:20])) or 'none'}"
            )


def _entities(
    db: DuckDBPyConnection, what: str, table: logs.Table | None, columns: Iterable[str]
) -> Entities:
    """Leaves the table `{what}_rows`: each id's `row`, and its `rank` in the order that breaks ties in time."""
    key = f"{what}_id"
    listed = f"UNION ALL SELECT {key}, NULL FROM {table.name}" if table else ""
    db.execute(f"""
        CREATE TABLE {what}_rows AS SELECT {key},
            (row_number() OVER (ORDER BY min(timestamp) NULLS LAST, {key}) + {RESERVED - 1})::INTEGER AS row,
            (row_number() OVER (ORDER BY {key}))::INTEGER AS rank
        FROM (SELECT {key}, timestamp FROM kept {listed}) GROUP BY {key}""")
    ids = db.execute(f"SELECT {key} FROM {what}_rows ORDER BY row").fetchnumpy()[key]
    attributes = {}
    for name in columns:
        column = logs.quoted(name)
        newest = (
            f"(SELECT {key}, arg_max({column}, (timestamp, {column})) AS {column} FROM kept GROUP BY {key})"
        )
        source = table.name if table else newest
        values = code_values(db, source, name, "codes")
        codes = db.execute(f"""
            SELECT coalesce(codes.code, 0) AS code FROM {what}_rows AS rows LEFT JOIN {source} AS source USING ({key})
            LEFT JOIN codes ON codes.value = source.{column} ORDER BY rows.row""").fetchnumpy()["code"]
        attributes[name] = Column(values, np.r_[np.zeros(RESERVED, np.int32), codes])
    return Entities(Vocabulary(list(ids)), attributes)


def _targets(
    db: DuckDBPyConnection,
    items: Entities,
    users: Entities,
    kinds: dict[str, dict[str, str | None]],
    behaviors: tuple[str, ...] | None,
) -> Dataset:
    values, codes, joins = {}, "", ""
    for at, name in enumerate(kinds["context"]):
        values[name] = code_values(db, "kept", name, f"codes_{at}")
        codes += f", coalesce(max(codes_{at}.code), 0) AS context_{at}"
        joins += f" LEFT JOIN codes_{at} ON codes_{at}.value = kept.{logs.quoted(name)}"
    arrays = db.execute(f"""
        SELECT user_rows.row AS user, item_rows.row AS item, kept.timestamp, max(kept.label) = 1 AS clicked {codes}
        FROM kept JOIN user_rows USING (user_id) JOIN item_rows USING (item_id) {joins}
        GROUP BY user_rows.row, kept.timestamp, item_rows.rank, item_rows.row, kept.behavior
        ORDER BY user_rows.row, kept.timestamp, item_rows.rank, kept.behavior""").fetchnumpy()
    columns = {name: np.asarray(array) for name, array in arrays.items()}
    contexts = {name: Column(values[name], columns.pop(f"context_{at}")) for at, name in enumerate(values)}
    return Dataset(items, users, contexts, kinds, behaviors, **columns)


def _columns_report(kinds: dict[str, dict[str, str | None]], tables: Sequence[logs.Table | None]) -> str:
    used = [f"{name} ({what})" for what, names in kinds.items() for name in names]
    names = {name for names in kinds.values() for name in names}
    ignored = dict.fromkeys(name for table in tables if table for name in table.extras if name not in names)
    return f"Features: {', '.join(used) or 'none'}. Ignored columns: {', '.join(ignored) or 'none'}."
