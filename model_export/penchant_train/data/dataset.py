"""A log as a few flat arrays, in the order of the history rule. Samples are views of these, never copies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from duckdb import DuckDBPyConnection

from penchant import files
from penchant.bundles.steps import gap_codes, tie_ranks
from penchant.catalogue.vocabulary import RESERVED
from penchant.errors import UserError
from penchant.files.database import literal, one_row
from penchant.files.log import declared_columns
from penchant.files.outcomes import count_behaviors
from penchant.records.names import behavior_name
from penchant_train.data.columns import code_values, parse_features, read_entities
from penchant_train.data.entities import Column, Entities

POSITIONS = 64  # later places on a page share the last one
MEMORY_LIMIT = "2GB"  # for DuckDB, which spills the rest to disk


@dataclass(frozen=True)
class Sources:
    events: files.Paths
    items: files.Paths | None = None
    users: files.Paths | None = None
    layout: files.Layout = field(default_factory=files.Layout)
    behaviors: tuple[str, ...] | None = None
    context: Sequence[str] = ()  # features, each `name` or `name:kind`
    item_features: Sequence[str] = ()
    user_features: Sequence[str] = ()
    target: str | None = None  # the behaviour to predict; by default, any
    text: Sequence[str] = ()  # item columns, for a pretrained model to read
    text_model: str | None = None
    check_behaviors: bool = True  # refuse one that the log lacks. A later log may rightly lack some
    optional_attributes: bool = False  # a warm start has the earlier values of item and user features


@dataclass
class Dataset:
    """The log's N rows, by user and time. Each is an impression or an event."""

    items: Entities  # in order of first appearance
    users: Entities
    contexts: dict[str, Column]
    kinds: dict[str, dict[str, str | None]]  # of the declared "item", "user" and "context" features
    behaviors: tuple[str, ...] | None
    target: str | None
    behavior: Column
    user: np.ndarray  # [N] rows
    item: np.ndarray  # [N] rows
    timestamp: np.ndarray  # [N]
    shown: np.ndarray  # [N] bool: an impression
    acted: np.ndarray  # [N] bool: an event
    clicked: np.ndarray  # [N] bool: what the model is to predict
    again: np.ndarray  # [N] bool: the same event as the row before it, which a history holds only once
    position: np.ndarray  # [N] the place on the page, from 1; 0 if unknown

    def __post_init__(self) -> None:
        self.in_history = self.acted & ~self.again
        self.history = self.item[self.in_history]
        #: [N] events before each row; an event's own place in `history`
        self.place = np.cumsum(self.in_history, dtype=np.int32) - self.acted
        #: [N] row i may see `history[start[i]:end[i]]`: its user's events, strictly earlier than itself
        self.start, self.end = self.earlier(self.place)
        #: [item rows] when each item first appears
        self.first_seen = np.full(self.items.vocabulary.size, np.iinfo(np.int64).max)
        np.minimum.at(self.first_seen, self.item, self.timestamp)

    def earlier(self, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """before: [N] a running count -> its values where each row's user begins, and where its time does."""
        new_user = np.diff(self.user, prepend=-1) != 0
        new_time = new_user | (np.diff(self.timestamp, prepend=0) != 0)
        return np.maximum.accumulate(before * new_user), np.maximum.accumulate(before * new_time)

    def pairs(self) -> np.ndarray:
        """[N] a number, from 0, for each row's user and item."""
        return np.unique(
            self.user.astype(np.int64) * self.items.vocabulary.size + self.item, return_inverse=True
        )[1]

    def pages(self, rows: np.ndarray) -> np.ndarray:
        """rows: [M] ascending -> a number from 0 for each, which a user's rows of one time share."""
        users, times = self.user[rows], self.timestamp[rows]
        return np.cumsum((np.diff(users, prepend=users[:1]) != 0) | (np.diff(times, prepend=times[:1]) != 0))

    def share_of_repeats(self) -> float:
        """Of the first million events, those on an item that the same user has had before."""
        users, items = self.user[self.in_history][:1_000_000], self.history[:1_000_000]
        return 1 - len(np.unique(users.astype(np.int64) * self.items.vocabulary.size + items)) / len(items)

    def basket_size(self) -> float:
        """The mean number of a user's events that share a time."""
        return len(self.history) / np.count_nonzero(self.in_history & (self.place == self.end))

    @cached_property
    def has_impressions(self) -> bool:
        return bool(self.shown.any())

    @property
    def has_positions(self) -> bool:
        return bool(self.position.any())

    @cached_property
    def stored_impressions(self) -> np.ndarray:
        """[N] bool: `shown`, with a user's item of one time only once, as a store holds it."""
        keys = self.user, self.timestamp, self.item
        repeated = np.all([np.diff(column, prepend=-1) == 0 for column in keys], axis=0)
        return self.shown & ~(repeated & np.roll(self.shown, 1))

    @cached_property
    def is_target(self) -> np.ndarray:
        """[N] the rows that a model can learn from, or be judged on."""
        return self.shown if self.has_impressions else self.clicked

    @cached_property
    def is_click(self) -> np.ndarray:
        """[N] the events of the predicted behaviour. In a dump, `clicked` may be on an earlier row."""
        predicted = np.array([self.target in (None, name) for name in self.behavior.values])
        return self.in_history & predicted[self.behavior.codes]

    @cached_property
    def gap_codes(self) -> np.ndarray:
        """For each step of `history`."""
        gaps = np.diff(self.timestamp[self.in_history], prepend=0).astype(float)
        gaps[np.diff(self.user[self.in_history], prepend=-1) != 0] = np.inf
        return gap_codes(gaps).astype(np.int8)


def load_dataset(sources: Sources, say: Callable[[str], None] = lambda line: None) -> Dataset:
    with files.connect(MEMORY_LIMIT) as db:
        declared = (*sources.context, *sources.item_features, *sources.user_features, *sources.text)
        log = files.read_log(db, sources.events, sources.layout, declared, sources.context)
        used = declared_columns(declared)
        events = log.table
        say(events.summary())
        if not events.rows:
            raise UserError(f"too little data: {files.named(sources.events)} holds no events")
        files.credit_events(db, log, log.rule({"clicks": tuple(count_behaviors(db))}), say)
        _keep_behaviors(db, sources, say)
        own = sources.events if log.has_attributes else None
        item_table, user_table = (
            read(db, paths, sources.layout, used) if paths else None
            for read, paths in (
                (files.read_items, sources.items or own),
                (files.read_users, sources.users or own),
            )
        )
        listed = item_table.extras if item_table else ()
        of_items = [*listed, *log.columns]
        of_users = [*(user_table.extras if user_table else ()), *log.columns]
        category = ["category"] if "category" in of_items else []
        item_features, user_features = (
            [text for text in named if not sources.optional_attributes or text.rpartition(":")[0] in found]
            for named, found in ((sources.item_features, of_items), (sources.user_features, of_users))
        )
        kinds = {
            "item": parse_features("--item-feature", [*category, *item_features], of_items),
            "user": parse_features("--user-feature", user_features, of_users),
            "context": parse_features("--context", sources.context, log.columns),
        }
        texts = [name for name in sources.text if not sources.optional_attributes or name in of_items]
        texts = list(parse_features("--text", texts, of_items))
        kept = dict.fromkeys(
            [*kinds["item"], *texts, *(name for name in ("title", "available") if name in listed)]
        )
        items = read_entities(db, "item", item_table, kept, say)
        users = read_entities(db, "user", user_table, kinds["user"], say)
        has_position = "position" in log.columns and "position" not in kinds["context"]
        dataset = _rows(db, items, users, kinds, sources, has_position)
        ignored = set(of_items + of_users).difference(
            kept, *kinds.values(), ["position"] * dataset.has_positions
        )
        ignored.difference_update(set(log.columns).difference(log.unused))
        ignored.update(*(table.ignored for table in (events, item_table, user_table) if table))
        say(f"Ignored columns: {', '.join(sorted(ignored)) or 'none'}.")
    if not dataset.clicked.any():
        raise UserError(
            f"every label in {files.named(sources.events)} is 0, so there is no click to learn from"
        )
    return dataset


def _keep_behaviors(db: DuckDBPyConnection, sources: Sources, say: Callable[[str], None]) -> None:
    """Leaves the view `kept`, of impressions and events, which says of each if it is a click."""
    behaviors = sources.behaviors and tuple(map(behavior_name, sources.behaviors))
    target = sources.target and behavior_name(sources.target)
    if behaviors and target and target not in behaviors:
        raise UserError(f"--target {target} must be among --behaviors {','.join(behaviors)}")
    db.execute("CREATE TABLE wanted AS SELECT unnest(?::VARCHAR[]) AS behavior", [["", *(behaviors or ())]])
    wanted = "behavior IN (FROM wanted)" if behaviors else "true"
    predicted = f"behavior = {literal(target)}" if target else wanted
    [filtered] = one_row(db, f"SELECT count(*) FROM events WHERE NOT ({wanted})")
    if filtered:
        say(f"Filtered out {filtered:,} of them, which have other behaviours.")
    [young] = one_row(db, 'SELECT count(*) FROM shown WHERE "is young"')
    if young:
        say(f"Skipped {young:,} impressions that were too young to have their clicks.")
    clicked = f'SELECT "showing id" FROM credited WHERE {predicted}'
    db.execute(f"""CREATE VIEW kept AS
        SELECT *, '' AS behavior, true AS "is shown", false AS "is event",
            coalesce("showing id" IN ({clicked}), false) AS "is click"
        FROM shown WHERE NOT "is young"
        UNION ALL BY NAME
        SELECT * REPLACE ({predicted} AS "is click"), false AS "is shown", true AS "is event"
        FROM credited WHERE {wanted}""")
    named = dict.fromkeys(behaviors or (), "--behaviors") | ({target: "--target"} if target else {})
    if named and sources.check_behaviors:
        rows = db.execute("SELECT DISTINCT behavior FROM events ORDER BY 1").fetchall()
        found = [name for (name,) in rows]
        if missing := [name for name in named if name not in found]:
            some = ", ".join(filter(None, found[:20])) or "none"
            raise UserError(f"{named[missing[0]]}: no event is a {missing[0]!r}. The log has: {some}")


def _rows(
    db: DuckDBPyConnection,
    items: Entities,
    users: Entities,
    kinds: dict[str, dict[str, str | None]],
    sources: Sources,
    has_position: bool,
) -> Dataset:
    values, codes, joins, order = {}, "", "", ""
    for at, name in enumerate(kinds["context"]):
        values[name] = code_values(db, "kept", name, f"codes_{at}")
        codes += f", coalesce(codes_{at}.code, 0) AS context_{at}"
        order += f", context_{at}"
        joins += f" LEFT JOIN codes_{at} ON codes_{at}.value = kept.{files.quoted(name)}"
    db.execute("""
        CREATE TABLE behavior_codes AS
        SELECT behavior, (row_number() OVER (ORDER BY behavior))::INTEGER - 1 AS code
        FROM (SELECT DISTINCT behavior FROM kept)""")
    behaviors = [
        name for (name,) in db.execute("SELECT behavior FROM behavior_codes ORDER BY code").fetchall()
    ]
    db.register(
        "tie_ranks",
        {"row": np.arange(RESERVED, items.vocabulary.size), "rank": tie_ranks(items.vocabulary.ids)},
    )
    place = f'least(greatest("page place", 0) + 1, {POSITIONS - 1})'
    place = f'if("page place" IS NULL, 0, {place})' if has_position else "0"
    arrays = db.execute(f"""
        SELECT user_rows.row AS user, item_rows.row AS item, kept.timestamp, behavior_codes.code AS behavior,
            "is event" AS acted, coalesce({place}, 0)::TINYINT AS position,
            "is shown" AS shown, "is click" AS clicked {codes}
        FROM kept JOIN user_rows USING (user_id) JOIN item_rows USING (item_id)
            JOIN tie_ranks ON tie_ranks.row = item_rows.row JOIN behavior_codes USING (behavior) {joins}
        ORDER BY user_rows.row, kept.timestamp, tie_ranks.rank, kept.item_id, behavior_codes.code,
            acted DESC, 6 {order}
        """).fetchnumpy()
    columns = {name: np.asarray(arrays.pop(name)) for name in list(arrays)}
    again = columns["again"] = np.r_[False, columns["acted"][1:]]
    for name in ("user", "item", "timestamp", "behavior"):
        again[1:] &= columns[name][1:] == columns[name][:-1]
    has_impressions = bool(columns["shown"].any())
    if not has_impressions and again.any():  # among impressions, every row counts towards the rate
        columns = {name: column[~again] for name, column in columns.items()}
    columns["position"] *= columns["shown"]
    columns["clicked"] &= columns["shown"] | (not has_impressions)
    behavior = Column(behaviors, columns.pop("behavior"))
    target = sources.target and behavior_name(sources.target)
    return Dataset(
        items,
        users,
        {name: Column(values[name], columns.pop(f"context_{at}")) for at, name in enumerate(values)},
        kinds,
        sources.behaviors,
        target,
        behavior,
        **columns,
    )
