"""Read a user's log, or a dump, as impressions and events. Every command that reads one starts here.

`read_log` leaves the facts in two views, just as a store would hold them, and `credit_events` joins them in
a third. Each view also has the file's further columns, so ours have a space in their names.

    shown      "showing id", user_id, item_id, timestamp, "request id", "page place",
               "is young" (it may yet get its click). A showing that was sent twice is there once
    events     user_id, item_id, timestamp, behavior, "request id", "event value"
    credited   each of the events, no earlier than its showing, with "is click", "showing id" (or NULL)
               and "event delay". Without impressions, an event that was sent twice is still there twice
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from penchant.errors import UserError
from penchant.files.database import Database, among, has_row, quoted
from penchant.files.dumps import columns as dumps
from penchant.files.dumps.decoding import Dump, decode
from penchant.files.outcomes import USUAL_CLICKS, Warn, count_behaviors, find_owners, settle_clicks
from penchant.files.reading.layout import EVENTS, Layout
from penchant.files.reading.messages import explained
from penchant.files.reading.paths import Paths, named
from penchant.files.reading.rows import MISSING
from penchant.files.reading.tables import LoadedTable, read_events
from penchant.records.feedback import DAY, FeedbackRule
from penchant.records.names import column_name

OURS = (*EVENTS.required, *EVENTS.optional)


@dataclass(frozen=True)
class Log:
    table: LoadedTable  # the rows as they were read
    dump: Dump
    has_impressions: bool
    columns: tuple[str, ...]  # the views' further columns
    unused: tuple[str, ...]  # those of them that nothing reads unless a flag names them
    context: Mapping[str, str]  # SQL over `shown`, by name: what was declared, and all that a dump holds
    features: Mapping[str, str]  # likewise, of the candidates
    labelled_clicks: tuple[str, ...]  # the behaviours of the user's own rows with the label 1
    usual_clicks: tuple[str, ...]  # those of the file's --format

    @property
    def has_attributes(self) -> bool:
        return self.table.has_attributes

    @property
    def deletions(self) -> Sequence[str]:
        return self.dump.deletions

    def rule(self, flags: Mapping[str, Any], stored: FeedbackRule | None = None) -> FeedbackRule:
        """A dump's rule, unless the store has been given one of its own, with what the flags change."""
        rule = replace(self.dump.rule if stored in (None, FeedbackRule()) else stored, **flags)
        usual = self.usual_clicks if rule.clicks == USUAL_CLICKS else ()
        return replace(rule, clicks=(*rule.clicks, *usual, *self.labelled_clicks))


def declared_columns(features: Iterable[str]) -> set[str]:
    """Every column that flags of the form `name` or `name:kind` may mean."""
    return {column_name(name) for text in features for name in (text, text.rpartition(":")[0])}


def read_log(
    db: Database,
    paths: Paths,
    layout: Layout,
    features: Iterable[str] = (),
    context: Sequence[str] = (),
    per_item: Sequence[str] = (),
) -> Log:
    """The further columns that will be used, each `name` or `name:kind`, are in three groups.

    context: those of a page, which tell one showing from another.
    per_item: those of a candidate.
    features: any others.
    """
    declared = declared_columns([*features, *context, *per_item])
    table = read_events(db, paths, replace(layout, per_item=tuple(declared_columns(per_item))), declared)
    with explained(named(paths)):
        dump = decode(db, table, declared)
    # A dump may hold a name under another, as `score` under `feature_score`.
    held = {**dump.features, **dump.context}
    held |= {name: cell for name, cell in dump.features.items() if name in declared_columns(per_item)}
    cells = {name: quoted(name) for name in table.extras}
    cells |= {name: held[name] for name in declared & held.keys() if name not in OURS}
    of_pages = {**_named("--context", context, cells), **dump.context}
    of_items = {**_named("--candidate-feature", per_item, cells), **dump.features}
    has_impressions = _make_views(db, table, dump, layout, cells, of_pages, of_items)
    labelled = f"(FROM {table.name} WHERE label = 1 AND {dump.column(dumps.KIND)} IS NULL)"
    read = {*dump.own, dumps.DELETIONS, *table.facts} - {*dump.context, *["position"] * (not has_impressions)}
    return Log(
        table,
        dump,
        has_impressions,
        tuple(cells),
        tuple(name for name in table.extras if name not in read),
        {name: quoted(f"context {at}") for at, name in enumerate(of_pages)},
        {name: quoted(f"feature {at}") for at, name in enumerate(of_items)},
        tuple(count_behaviors(db, labelled)),
        layout.preset.clicks,
    )


def _named(flag: str, declared: Sequence[str], cells: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for text in declared:
        names = declared_columns([text]) & cells.keys()
        if not names:
            further = ", ".join(cells) or "none"
            raise UserError(f"{flag} {text}: there is no such column. The further columns are: {further}")
        name = max(names, key=len)
        found[name] = cells[name]
    return found


def _make_views(
    db: Database,
    table: LoadedTable,
    dump: Dump,
    layout: Layout,
    cells: Mapping[str, str],
    context: Mapping[str, str],
    features: Mapping[str, str],
) -> bool:
    """Returns whether there are impressions."""
    kind = dump.column(dumps.KIND)

    def fact(name: str, type_: str, dumped: str = "") -> str:
        cell = f"if({among(name, MISSING)}, NULL, {name})" if name in table.facts else "NULL"
        ours = f"try_cast({cell} AS {type_})"
        return f"if({kind} IS NULL, {ours}, {dumped or dump.column(name, type_)})"

    # Outside a dump, a log with no label of 0 holds plain events.
    labels_show = layout.lists_pages or has_row(db, table.name, f"label = 0 AND {kind} IS NULL")
    clicks_own = f"if(label = 1, {dump.column('click_request_id')}, {dump.column('request_id')})"
    delay = f"if(label = 1, coalesce({dump.column(dumps.DELAY, 'BIGINT')}, 0), 0)"
    place = fact("position", "INTEGER")
    further = [
        *(f"{cell} AS {quoted(name)}" for name, cell in cells.items()),
        *(f'{cell} AS "context {at}"' for at, cell in enumerate(context.values())),
        *(f'{cell} AS "feature {at}"' for at, cell in enumerate(features.values())),
        *(f'{dump.column(name)} AS "dumped {name}"' for name in dump.own),
    ]
    db.execute(f"""CREATE VIEW log_rows AS
        SELECT rowid AS "row id", user_id, item_id, timestamp, behavior, label,
            label IS NOT NULL AND ({labels_show} OR {kind} IS NOT NULL) AS "is shown",
            label = 1 AND {kind} IS NULL AS "is labelled",
            {kind} IS NOT DISTINCT FROM '{dumps.YOUNG}' AS "is young",
            if({place} >= 0, {place}, NULL) AS "page place",
            {fact("request_id", "VARCHAR")} AS "page request",
            {fact("request_id", "VARCHAR", clicks_own)} AS "event request",
            {fact("value", "DOUBLE")} AS "event value", timestamp + {delay} AS "event time",
            {", ".join(further)}
        FROM {table.name} AS "the file\"""")
    setting = [f'"context {at}"' for at in range(len(context))]
    setting += [f'"dumped {dumps.MORE_CONTEXT}"'] * (dumps.MORE_CONTEXT in dump.own)
    _find_twins(
        db,
        setting,
        by_day=not dump.own and not has_row(db, "log_rows", f'"is shown" AND timestamp % {DAY} != 0'),
    )
    rows = 'log_rows LEFT JOIN twins USING ("row id")'
    spent = '"row id", label, "is shown", "is labelled", "page request", "event request", "event time"'
    db.execute(f"""
        CREATE VIEW shown AS
        SELECT "row id" AS "showing id", log_rows.* EXCLUDE ({spent}, behavior, "event value"),
            coalesce("twin request", "page request") AS "request id"
        FROM {rows} WHERE "is shown" AND "is repeat" IS NOT true;
        CREATE VIEW events AS
        SELECT "row id" AS "event id", log_rows.* EXCLUDE ({spent}, "is young")
            REPLACE ("event time" + if("is labelled", coalesce("twin delay", 0), 0) AS timestamp),
            coalesce("twin request", "event request") AS "request id"
        FROM {rows} WHERE label IS DISTINCT FROM 0""")
    return has_row(db, "log_rows", '"is shown"')


def _find_twins(db: Database, context: Sequence[str], by_day: bool) -> None:
    """Leaves the table `twins`, of the rows that show a user one item at one time or under one request.

    A repeat of a showing is marked. A store gives a click to the first of the others, so where a label says
    otherwise, that showing gets a request id of its own. Its click must also differ in time from a twin's.

    by_day: the log has dates and no times, so like rows are different showings.
    """
    sending = """user_id, item_id, "page request", if("page request" IS NULL, timestamp, 0)"""
    is_apart = f'({by_day} AND "page request" IS NULL)'
    showing = ", ".join(['"page place"', *context, f'if({is_apart}, "row id", 0)'])
    db.execute(f"""CREATE TABLE twins AS
        WITH impressions AS (SELECT *, hash({sending}) AS "sending key" FROM log_rows WHERE "is shown"),
        showings AS (
            SELECT *, row_number() OVER (copies ORDER BY timestamp, "is young", "row id") > 1 AS "is repeat",
                min(timestamp) OVER copies AS "first time", bool_or("is labelled") OVER copies AS "has click"
            FROM impressions SEMI JOIN (
                SELECT "sending key" FROM impressions GROUP BY 1 HAVING count(*) > 1) USING ("sending key")
            WINDOW copies AS (PARTITION BY {sending}, {showing})),
        ranked AS (
            SELECT *,
                dense_rank() OVER (PARTITION BY {sending} ORDER BY "first time", {showing}) AS "nth twin",
                count_if(NOT "is repeat") OVER (PARTITION BY {sending} ORDER BY "first time", "page place")
                    AS "rival twins",
                dense_rank() OVER (PARTITION BY {sending}, timestamp, "is labelled" ORDER BY {showing}) - 1
                    AS "twin delay"
            FROM showings)
        SELECT "row id", "is repeat", "twin delay",
            CASE WHEN ("has click" OR {is_apart}) AND "rival twins" > 1
            THEN coalesce("page request", timestamp::VARCHAR) || '#' || "nth twin" END AS "twin request"
        FROM ranked""")


def credit_events(
    db: Database, log: Log, rule: FeedbackRule, warn: Warn | None, behaviors: Collection[str] | None = None
) -> FeedbackRule:
    """Leaves the view `credited`. Returns the rule, as `settle_clicks` leaves it.

    behaviors: the only ones that will be used, and so the only ones that may be the clicks.
    """
    counts = {name: n for name, n in count_behaviors(db).items() if not behaviors or name in ("", *behaviors)}
    rule = settle_clicks(rule, counts, warn)
    is_click = among("behavior", rule.clicks)
    firsts = 'SELECT min("event id") FROM events GROUP BY user_id, item_id, timestamp, behavior'
    db.execute(
        f'CREATE TABLE firsts AS SELECT * FROM ({firsts}) AS firsts("event id") WHERE {log.has_impressions}'
    )
    events = 'events SEMI JOIN firsts USING ("event id")'
    shared = 'user_id, item_id, timestamp, "request id" AS request_id'
    find_owners(
        db,
        f'SELECT "showing id" AS id, {shared}, "page place" AS position, "showing id" AS tie FROM shown',
        f'SELECT "event id" AS id, {shared}, "event id" AS tie, {is_click} AS is_click FROM {events}',
        rule,
    )
    db.execute(f"""CREATE OR REPLACE VIEW credited AS
        SELECT events.* REPLACE (greatest(events.timestamp, owners.shown_at) AS timestamp),
            {is_click} AS "is click", owners.showing AS "showing id",
            greatest(events.timestamp, owners.shown_at) - owners.shown_at AS "event delay"
        FROM {events if log.has_impressions else "events"}
        LEFT JOIN owners ON owners.event = "event id\"""")
    return rule
