"""From the files that a command names to a `Dataset`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from penchant import files
from penchant.bundles.bundle import Card
from penchant.bundles.steps import tie_ranks
from penchant.catalogue.vocabulary import RESERVED
from penchant.errors import UserError
from penchant.files.database import among, one_row
from penchant.files.log import Log, declared_columns
from penchant.files.outcomes import USUAL_CLICKS, count_behaviors
from penchant.records.delays import Delays
from penchant.records.feedback import CLICK, FeedbackRule
from penchant.records.names import behavior_name
from penchant_train.data.arrivals import delay_notes, end_of
from penchant_train.data.columns import code_values, parse_features, read_entities
from penchant_train.data.dataset import POSITIONS, Dataset
from penchant_train.data.entities import Column, Entities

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
    target: str | None = None  # the behaviour to predict; by default, clicks
    text: Sequence[str] = ()  # item columns, for a pretrained model to read
    text_model: str | None = None
    candidate_features: Sequence[str] = ()
    goals: Sequence[str] = ()  # further behaviours to predict
    feedback: Mapping[str, Any] = field(default_factory=dict)  # the fields of `FeedbackRule` that were given
    card: Card | None = None  # of the model that the log is read for, whose rule of feedback is the default
    check_behaviors: bool = True  # refuse one that the log lacks. A later log may rightly lack some
    optional_attributes: bool = False  # a warm start has the earlier values of item and user features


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
