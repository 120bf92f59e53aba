"""A log as a few flat arrays, in the order of the history rule. Samples are views of these, never copies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from duckdb import DuckDBPyConnection

from penchant import datafiles
from penchant.errors import UserError
from penchant.names import behavior_name
from penchant_train.data.columns import code_values, parse_features, read_entities
from penchant_train.data.entities import Column, Entities

MEMORY_LIMIT = "2GB"  # for DuckDB, which spills the rest to disk


@dataclass(frozen=True)
class Sources:
    events: datafiles.Paths
    items: datafiles.Paths | None = None
    users: datafiles.Paths | None = None
    layout: datafiles.Layout = field(default_factory=datafiles.Layout)
    behaviors: tuple[str, ...] | None = None
    context: Sequence[str] = ()  # features, each `name` or `name:kind`
    item_features: Sequence[str] = ()
    user_features: Sequence[str] = ()
    check_behaviors: bool = True  # a user may misspell one; a trained model's need not all be in a later log


@dataclass
class Dataset:
    """The log's N rows, by user and time. Each is a target, and the clicked ones form `history`."""

    items: Entities  # in order of first appearance
    users: Entities
    contexts: dict[str, Column]
    kinds: dict[str, dict[str, str | None]]  # of the declared "item", "user" and "context" features
    behaviors: tuple[str, ...] | None
    user: np.ndarray  # [N] rows
    item: np.ndarray  # [N] rows
    timestamp: np.ndarray  # [N]
    clicked: np.ndarray  # [N] bool
    again: np.ndarray  # [N] bool: the same event as the click before it, which a history holds only once

    def __post_init__(self) -> None:
        self.in_history = self.clicked & ~self.again
        self.history = self.item[self.in_history]
        #: [N] clicks before each target; a clicked target's own place in `history`
        self.place = np.cumsum(self.in_history, dtype=np.int32) - self.clicked
        #: [N] target i may see `history[start[i]:end[i]]`: its user's clicks, strictly earlier than itself
        new_user = np.diff(self.user, prepend=-1) != 0
        self.start = np.maximum.accumulate(self.place * new_user)
        self.end = np.maximum.accumulate(self.place * (new_user | (np.diff(self.timestamp, prepend=0) != 0)))
        #: [item rows] when each item first appears
        self.first_seen = np.full(self.items.vocabulary.size, np.iinfo(np.int64).max)
        np.minimum.at(self.first_seen, self.item, self.timestamp)

    def share_of_repeats(self) -> float:
        """Of the first million clicks, those on an item that the same user has clicked before."""
        users, items = self.user[self.in_history][:1_000_000], self.history[:1_000_000]
        return 1 - len(np.unique(users.astype(np.int64) * self.items.vocabulary.size + items)) / len(items)

    @cached_property
    def has_impressions(self) -> bool:
        return not self.clicked.all()


def load_dataset(sources: Sources, say: Callable[[str], None] = lambda line: None) -> Dataset:
    with datafiles.connect(MEMORY_LIMIT) as db:
        declared = (*sources.context, *sources.item_features, *sources.user_features)
        used = {datafiles.column_name(name) for text in declared for name in (text, text.rpartition(":")[0])}
        events = datafiles.read_events(db, sources.events, sources.layout, used)
        say(events.summary())
        if not events.rows:
            raise UserError(f"too little data: {datafiles.named(sources.events)} holds no events")
        _keep_behaviors(db, events, sources.behaviors, sources.check_behaviors)
        [(filtered,)] = db.execute(f"SELECT {events.rows} - count(*) FROM kept").fetchall()
        if filtered:
            say(f"Filtered out {filtered:,} of them, which have other behaviours.")
        item_table = datafiles.read_items(db, sources.items, sources.layout, used) if sources.items else None
        user_table = datafiles.read_users(db, sources.users, sources.layout, used) if sources.users else None
        listed = item_table.extras if item_table else ()
        of_items = [*listed, *events.extras]
        of_users = [*(user_table.extras if user_table else ()), *events.extras]
        category = ["category"] if "category" in of_items else []
        kinds = {
            "item": parse_features("--item-feature", [*category, *sources.item_features], of_items),
            "user": parse_features("--user-feature", sources.user_features, of_users),
            "context": parse_features("--context", sources.context, events.extras),
        }
        kept = dict.fromkeys([*kinds["item"], *(name for name in ("title", "available") if name in listed)])
        items = read_entities(db, "item", item_table, kept, say)
        users = read_entities(db, "user", user_table, kinds["user"], say)
        ignored = set(of_items + of_users).difference(kept, *kinds.values())
        ignored.update(*(table.ignored for table in (events, item_table, user_table) if table))
        say(f"Ignored columns: {', '.join(sorted(ignored)) or 'none'}.")
        dataset = _targets(db, items, users, kinds, sources.behaviors)
    if not len(dataset.history):
        raise UserError(
            f"every label in {datafiles.named(sources.events)} is 0, so there is no click to learn from"
        )
    return dataset


def _keep_behaviors(
    db: DuckDBPyConnection, events: datafiles.LoadedTable, behaviors: tuple[str, ...] | None, check: bool
) -> None:
    behaviors = behaviors and tuple(map(behavior_name, behaviors))
    db.execute("CREATE TABLE wanted AS SELECT unnest(?::VARCHAR[]) AS behavior", [["", *(behaviors or ())]])
    condition = "label = 0 OR behavior IN (FROM wanted)" if behaviors else "true"
    db.execute(f"CREATE VIEW kept AS FROM {events.name} WHERE {condition}")
    if behaviors and check:
        found = [
            name
            for (name,) in db.execute(f"SELECT DISTINCT behavior FROM {events.name} ORDER BY 1").fetchall()
        ]
        if missing := [name for name in behaviors if name not in found]:
            some = ", ".join(filter(None, found[:20])) or "none"
            raise UserError(f"--behaviors: no event is a {missing[0]!r}. The log has: {some}")


def _targets(
    db: DuckDBPyConnection,
    items: Entities,
    users: Entities,
    kinds: dict[str, dict[str, str | None]],
    behaviors: tuple[str, ...] | None,
) -> Dataset:
    values, codes, joins, order = {}, "", "", ""
    for at, name in enumerate(kinds["context"]):
        values[name] = code_values(db, "kept", name, f"codes_{at}")
        codes += f", coalesce(codes_{at}.code, 0) AS context_{at}"
        order += f", context_{at}"
        joins += f" LEFT JOIN codes_{at} ON codes_{at}.value = kept.{datafiles.quoted(name)}"
    arrays = db.execute(f"""
        SELECT user_rows.row AS user, item_rows.row AS item, kept.timestamp, hash(kept.behavior) AS behavior,
            kept.label = 1 AS clicked {codes}
        FROM kept JOIN user_rows USING (user_id) JOIN item_rows USING (item_id) {joins}
        ORDER BY user_rows.row, kept.timestamp, item_rows.rank, kept.behavior, kept.label DESC {order}
        """).fetchnumpy()
    columns = {name: np.asarray(arrays.pop(name)) for name in list(arrays)}
    again = columns["again"] = np.r_[False, columns["clicked"][1:]]
    for name in ("user", "item", "timestamp", "behavior"):
        again[1:] &= columns[name][1:] == columns[name][:-1]
    del columns["behavior"]
    if columns["clicked"].all() and again.any():  # among impressions, every row counts towards the rate
        columns = {name: column[~again] for name, column in columns.items()}
    contexts = {name: Column(values[name], columns.pop(f"context_{at}")) for at, name in enumerate(values)}
    return Dataset(items, users, contexts, kinds, behaviors, **columns)
