"""A log as a few flat arrays, in the order of the history rule. Samples are views of these, never copies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from penchant import files
from penchant.bundles.bundle import Card
from penchant.bundles.steps import gap_codes, tie_ranks
from penchant.catalogue.vocabulary import RESERVED
from penchant.errors import UserError
from penchant.files.database import among, one_row
from penchant.files.log import Log, declared_columns
from penchant.files.outcomes import USUAL_CLICKS, count_behaviors
from penchant.records.delays import Delays
from penchant.records.feedback import CLICK, FeedbackRule
from penchant.records.names import behavior_name
from penchant_train.data.arrivals import delay_notes, end_of, recorded_shares
from penchant_train.data.columns import code_values, parse_features, read_entities
from penchant_train.data.entities import Column, Entities

POSITIONS = 64  # later places on a page share the last one
MEMORY_LIMIT = "2GB"  # for DuckDB, which spills the rest to disk
LEAST_SHARE = 0.01  # of a showing's outcomes that count as having come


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
    target: str | None = None  # the behaviour to predict; by default, clicks
    text: Sequence[str] = ()  # item columns, for a pretrained model to read
    text_model: str | None = None
    candidate_features: Sequence[str] = ()
    goals: Sequence[str] = ()  # further behaviours to predict
    feedback: Mapping[str, Any] = field(default_factory=dict)  # the fields of `FeedbackRule` that were given
    card: Card | None = None  # of the model that the log is read for, whose rule of feedback is the default
    check_behaviors: bool = True  # refuse one that the log lacks. A later log may rightly lack some
    optional_attributes: bool = False  # a warm start has the earlier values of item and user features


@dataclass
class Dataset:
    """The log's N rows, by user and time. Each is an impression or an event."""

    items: Entities  # in order of first appearance
    users: Entities
    contexts: dict[str, Column]
    candidate_features: dict[str, Column]
    kinds: dict[str, dict[str, str | None]]  # of the declared features, by what they describe
    behaviors: tuple[str, ...] | None
    feedback: FeedbackRule | None  # None where any event is a click
    target: str | None
    goals: tuple[str, ...]
    delays: dict[str, Delays]  # by outcome
    ends: int  # when the log was cut
    deletions: Sequence[str]  # of users, as a dump lists them
    behavior: Column
    user: np.ndarray  # [N] rows
    item: np.ndarray  # [N] rows
    timestamp: np.ndarray  # [N]
    shown: np.ndarray  # [N] bool: an impression
    acted: np.ndarray  # [N] bool: an event
    clicked: np.ndarray  # [N] bool: what the model is to predict
    reached: np.ndarray  # [N, goals] bool: what an impression led to
    request: np.ndarray  # [N] a hash of the request id; 0 for none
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

    @cached_property
    def click_place(self) -> np.ndarray:
        """[N] as `place`, but a clicked impression has that of the next event on its item, or the last."""
        places, rows = self.place.copy(), np.flatnonzero(self.shown & self.clicked)
        if len(rows):
            starts = self.pairs() * (span := len(self.history) + 1)
            events = np.sort((starts + self.place)[self.in_history])
            following = events.searchsorted(starts[rows] + self.end[rows])
            is_past = following == events.searchsorted(starts[rows] + span)
            places[rows] = events[following - is_past] - starts[rows]
        return places

    def pages(self, rows: np.ndarray) -> np.ndarray:
        """rows: [M] ascending -> a number from 0 for each, which a user's rows of one time share."""
        users, times = self.user[rows], self.timestamp[rows]
        return np.cumsum((np.diff(users, prepend=users[:1]) != 0) | (np.diff(times, prepend=times[:1]) != 0))

    def share_of_repeats(self) -> float:
        """Of the clicks among the first million events, those on an item that the user has had before."""
        rows = np.flatnonzero(self.in_history)[:1_000_000]
        pairs, is_click = (
            self.user[rows].astype(np.int64) * self.items.vocabulary.size + self.item[rows],
            self.is_click[rows],
        )
        return 1 - is_click[np.unique(pairs, return_index=True)[1]].sum() / max(is_click.sum(), 1)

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
    def is_target(self) -> np.ndarray:
        """[N] the rows that a model can learn from, or be judged on."""
        return self.shown if self.has_impressions else self.clicked

    @property
    def counted_times(self) -> np.ndarray:
        """Of the rows by which a log's size is told: its impressions, or else its events."""
        return self.timestamp[self.shown] if self.has_impressions else self.timestamp

    @property
    def predicted(self) -> tuple[str, ...] | None:
        """The behaviours that make the label. None for any."""
        return (self.target,) if self.target else self.feedback.clicks if self.feedback else None

    @cached_property
    def is_click(self) -> np.ndarray:
        """[N] the events of those behaviours."""
        predicted = np.isin(self.behavior.values, self.predicted or self.behavior.values)
        return self.in_history & predicted[self.behavior.codes]

    def outcomes(self, rows: np.ndarray) -> np.ndarray:
        """[M, 1 + goals] bool: the label, and then each goal."""
        return np.c_[self.clicked[rows], self.reached[rows]]

    def for_goal(self, goal: str) -> "Dataset":
        """With that goal as its label."""
        reached = self.reached[:, self.goals.index(goal)]
        return replace(self, target=goal, clicked=reached, goals=(), reached=self.reached[:, :0])

    def arrived(self, rows: np.ndarray) -> np.ndarray:
        """[M, 1 + goals] of the outcomes that these rows will have in the end, the share that has come."""
        ages, names = np.maximum(self.ends - self.timestamp[rows], 0), (self.target or CLICK, *self.goals)
        shares = [self.delays.get(name, Delays()).arrived_share(ages) for name in names]
        return np.stack(shares, -1).clip(LEAST_SHARE)

    @cached_property
    def observed(self) -> np.ndarray:
        """[N, 1 + goals] as `arrived`, and less on days whose outcomes were partly lost."""
        shares = np.ones((len(self.shown), 1 + len(self.goals)), np.float32)
        if len(rows := np.flatnonzero(self.shown)):
            ages = np.maximum(self.ends - self.timestamp[rows], 0)
            for at, (outcomes, arrived) in enumerate(
                zip(self.outcomes(rows).T, self.arrived(rows).T, strict=True)
            ):
                shares[rows, at] = (arrived * recorded_shares(ages, outcomes, arrived)).clip(LEAST_SHARE)
        return shares

    def rates(self, rows: np.ndarray) -> np.ndarray:
        """[1 + goals] the share of these impressions that lead to each outcome in the end."""
        return (self.outcomes(rows).sum(0) / self.observed[rows].sum(0, dtype=float)).clip(1e-6, 1 - 1e-6)

    def feature_columns(self) -> dict[str, tuple[dict[str, Column], np.ndarray]]:
        """By what the features describe: their columns, and each of the log's rows' place in those."""
        own = np.arange(len(self.user), dtype=np.int32)
        return {
            "item": (self.items.attributes, self.item),
            "user": (self.users.attributes, self.user),
            "context": (self.contexts, own),
            "candidate": (self.candidate_features, own),
        }

    @cached_property
    def gap_codes(self) -> np.ndarray:
        """For each step of `history`."""
        gaps = np.diff(self.timestamp[self.in_history], prepend=0).astype(float)
        gaps[np.diff(self.user[self.in_history], prepend=-1) != 0] = np.inf
        return gap_codes(gaps).astype(np.int8)


def load_dataset(sources: Sources, say: Callable[[str], None] = lambda line: None) -> Dataset:
    with files.connect(MEMORY_LIMIT) as db:
        declared = (*sources.context, *sources.item_features, *sources.user_features, *sources.text)
        log = files.read_log(
            db, sources.events, sources.layout, declared, sources.context, sources.candidate_features
        )
        used = declared_columns(declared)
        events = log.table
        say(events.summary())
        if not events.rows:
            raise UserError(f"too little data: {files.named(sources.events)} holds no events")
        sources, rule = _credit(db, log, _checked(db, sources), say)
        _keep_behaviors(db, sources, rule, say)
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
            "candidate": parse_features("--candidate-feature", sources.candidate_features, log.columns),
        }
        texts = [name for name in sources.text if not sources.optional_attributes or name in of_items]
        texts = list(parse_features("--text", texts, of_items))
        kept = dict.fromkeys(
            [*kinds["item"], *texts, *(name for name in ("title", "available") if name in listed)]
        )
        items = read_entities(db, "item", item_table, kept, say)
        users = read_entities(db, "user", user_table, kinds["user"], say)
        dataset = _rows(db, log, items, users, kinds, sources, rule)
        ignored = set(of_items + of_users).difference(
            kept, *kinds.values(), ["position"] * dataset.has_positions
        )
        ignored.difference_update(set(log.columns).difference(log.unused))
        ignored.update(*(table.ignored for table in (events, item_table, user_table) if table))
        say(f"Ignored columns: {', '.join(sorted(ignored)) or 'none'}.")
    if not dataset.clicked.any():
        cause = f"no impression in {files.named(sources.events)} led to a {dataset.target or CLICK}"
        if not dataset.has_impressions:
            cause = (
                f"no event in {files.named(sources.events)} is a {dataset.target or CLICK}. Check --clicks"
            )
        elif not dataset.acted.any():
            cause = f"every label in {files.named(sources.events)} is 0"
        raise UserError(f"there is no {dataset.target or CLICK} to learn from: {cause}")
    span = dataset.ends - int(dataset.timestamp[dataset.is_target].min())
    for note in delay_notes(dataset.delays, span):
        say(note)
    return dataset


def _checked(db: DuckDBPyConnection, sources: Sources) -> Sources:
    """With its behaviours spelled as events have them."""
    behaviors = sources.behaviors and tuple(map(behavior_name, sources.behaviors))
    target = sources.target and behavior_name(sources.target)
    goals = tuple(dict.fromkeys(map(behavior_name, sources.goals)))
    outcomes = dict.fromkeys(goals, "--goal") | ({target: "--target"} if target else {})
    found = sorted(count_behaviors(db))
    for name, flag in (dict.fromkeys(behaviors or (), "--behaviors") | outcomes).items():
        if behaviors and name not in behaviors:
            raise UserError(f"{flag} {name} must be among --behaviors {','.join(behaviors)}")
        if sources.check_behaviors and name not in found:
            some = ", ".join(filter(None, found[:20])) or "none"
            raise UserError(f"{flag}: no event is a {name!r}. The log has: {some}")
    return replace(sources, behaviors=behaviors, target=target, goals=goals)


def _credit(
    db: DuckDBPyConnection, log: Log, sources: Sources, say: Callable[[str], None]
) -> tuple[Sources, FeedbackRule | None]:
    """Give each event its showing -> the sources with their target, and the rule; None for any event."""
    flags, card, stored = dict(sources.feedback), sources.card, log.dump.rule
    if card and stored.clicks == USUAL_CLICKS:  # the log does not name the clicks, so the model does
        if card.feedback:
            stored = replace(stored if log.dump.own else card.feedback, clicks=card.feedback.clicks)
        elif "clicks" not in flags:
            files.credit_events(db, log, log.rule(flags | {"clicks": tuple(count_behaviors(db))}), say)
            return sources, None
    rule, kept = log.rule(flags, stored), sources.behaviors or ()
    if not sources.target and len(kept) == 1 and kept[0] not in rule.clicks:
        sources = replace(sources, target=kept[0])
    if sources.target and (kept or not log.has_impressions):  # nothing then depends on the clicks' names
        return sources, files.credit_events(db, log, rule, None)
    return sources, files.credit_events(db, log, rule, lambda line: say(f"warning: {line}"), kept)


def _keep_behaviors(
    db: DuckDBPyConnection, sources: Sources, rule: FeedbackRule | None, say: Callable[[str], None]
) -> None:
    """Leaves the view `kept`, of impressions and events. An impression has a delay for each outcome."""
    wanted = among("behavior", ("", *sources.behaviors)) if sources.behaviors else "true"
    outcomes = {
        sources.target or CLICK: among("behavior", [sources.target]) if sources.target else '"is click"'
    }
    for goal in sources.goals:
        if goal in outcomes or (rule and not sources.target and goal in rule.clicks):
            raise UserError(f"--goal {goal} is what the scores predict already. Leave it out")
        outcomes[goal] = '"is click"' if goal == CLICK else among("behavior", [goal])
    [filtered] = one_row(db, f"SELECT count(*) FROM events WHERE NOT ({wanted})")
    if filtered:
        say(f"Filtered out {filtered:,} of them, which have other behaviours.")
    shown, young = one_row(db, 'SELECT count(*), count_if("is young") FROM shown')
    if young:
        say(f"Skipped {young:,} impressions that were too young to have their clicks.")
    db.execute(f"CREATE VIEW wanted AS FROM credited WHERE {wanted}")
    for name, matches in outcomes.items() if shown else ():
        events, found = one_row(db, f'SELECT count(*), count("showing id") FROM wanted WHERE {matches}')
        if found < events:
            say(f"{events - found:,} of {events:,} {name} events found no page, and only enter histories.")
    delays = (
        f'min("event delay") FILTER ({matches}) AS "delay {at}"'
        for at, matches in enumerate(outcomes.values())
    )
    db.execute(f"""CREATE VIEW kept AS
        SELECT *, '' AS behavior, true AS "is shown", "delay 0" IS NOT NULL AS "is click"
        FROM shown
        LEFT JOIN (SELECT "showing id", {", ".join(delays)} FROM wanted GROUP BY 1) USING ("showing id")
        WHERE NOT "is young"
        UNION ALL BY NAME
        SELECT * REPLACE ({next(iter(outcomes.values()))} AS "is click"), false AS "is shown" FROM wanted""")


def _rows(
    db: DuckDBPyConnection,
    log: Log,
    items: Entities,
    users: Entities,
    kinds: dict[str, dict[str, str | None]],
    sources: Sources,
    rule: FeedbackRule | None,
) -> Dataset:
    values, further, joins = {}, [], ""
    for at, name in enumerate({**kinds["context"], **kinds["candidate"]}):
        values[name] = code_values(db, "kept", name, f"codes_{at}")
        further.append(f"coalesce(codes_{at}.code, 0) AS {files.quoted(f'code {name}')}")
        joins += f" LEFT JOIN codes_{at} ON codes_{at}.value = kept.{files.quoted(name)}"
    outcomes = (sources.target or CLICK, *sources.goals) if log.has_impressions else ()
    further += [f'coalesce("delay {at}", -1) AS "delay {at}"' for at in range(len(outcomes))]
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
    has_position = "position" in log.columns and "position" not in values
    place = f'least(greatest("page place", 0) + 1, {POSITIONS - 1})'
    place = f'if("page place" IS NULL, 0, {place})' if has_position else "0"
    request = 'if("request id" IS NULL, 0, (hash("request id") >> 33)::INTEGER | 1)'
    arrays = db.execute(f"""
        SELECT user_rows.row AS user, kept.timestamp, tie_ranks.rank, item_rows.row AS item,
            behavior_codes.code AS behavior, "is shown" AS shown, coalesce({place}, 0)::TINYINT AS position,
            {", ".join([*further, f"{request} AS request"])}, "is click" AS clicked
        FROM kept JOIN user_rows USING (user_id) JOIN item_rows USING (item_id)
            JOIN tie_ranks ON tie_ranks.row = item_rows.row JOIN behavior_codes USING (behavior) {joins}
        ORDER BY ALL
        """).fetchnumpy()
    del arrays["rank"]
    columns = {name: np.asarray(arrays.pop(name)) for name in list(arrays)}
    columns["acted"] = ~columns["shown"]
    again = columns["again"] = np.r_[False, columns["acted"][1:]]
    for name in ("user", "item", "timestamp", "behavior"):
        again[1:] &= columns[name][1:] == columns[name][:-1]
    has_impressions = bool(columns["shown"].any())
    if not has_impressions and again.any():  # among impressions, every row counts towards the rate
        columns = {name: column[~again] for name, column in columns.items()}
    columns["position"] *= columns["shown"]
    columns["clicked"] &= columns["shown"] | (not has_impressions)
    behavior = Column(behaviors, columns.pop("behavior"))
    coded = {name: Column(values[name], columns.pop(f"code {name}")) for name in values}
    ends, delays = end_of(columns["timestamp"]), {}
    reached = np.zeros((len(behavior.codes), 1 + len(sources.goals)), bool)
    for at, name in enumerate(outcomes):
        delay = columns.pop(f"delay {at}")
        came = reached[:, at] = delay >= 0
        delays[name] = Delays.fit(delay[came], ends - columns["timestamp"][came])
    return Dataset(
        items=items,
        users=users,
        contexts={name: coded[name] for name in kinds["context"]},
        candidate_features={name: coded[name] for name in kinds["candidate"]},
        kinds=kinds,
        behaviors=sources.behaviors,
        feedback=rule,
        target=sources.target,
        goals=tuple(sources.goals),
        delays=delays,
        ends=ends,
        deletions=log.deletions,
        behavior=behavior,
        reached=reached[:, 1:],
        **columns,
    )
