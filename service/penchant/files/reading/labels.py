"""Settle which rows are impressions, and stop where items that were only shown would pass for clicks."""

import re
from collections.abc import Sequence

from penchant.errors import UserError
from penchant.files.database import Database, among, has_row, one_row, quoted, rewrite
from penchant.files.dumps.columns import KIND
from penchant.files.reading.layout import Layout
from penchant.files.reading.messages import refusal
from penchant.files.reading.rows import BLANK_LABEL, MISSING, NO, YES
from penchant.records.history import MAX_ID_BYTES

LABEL_NAME = re.compile(
    r"y|(.*_)?(is|was|has|did)?(click(s|ed)?|clk|target|label|converted|conversion|response|outcome)"
    r"(_?(flag|through|yn|\d))?"
)
SHOWING_NAME = (
    r".*impress(ions?|ed).*|(.*[ _.:-])?(imps?|impr|shown|displayed|exposures?|exposed)"
    r"|show|ranking|display|expose|view_item_list|product list viewed"
)
BEHAVIOR_NAME = re.compile(r"(event|action|act|activity|interaction|behaviou?r)(_?(type|name|kind))?")
PAGE_NAME = re.compile(r"(?i)in.?view|impression|shown|slate")
NOTHING_SHOWN = "none"  # as --shown, it says that every row is an event
SAMPLE = 10_000  # rows


def settle_labels(db: Database, table: str, layout: Layout) -> None:
    """Afterwards an impression has the label 0 or 1, and an event 1 or none."""
    blank = f"label = {BLANK_LABEL}"
    if shown := [name for name in layout.shown if name != NOTHING_SHOWN]:
        is_shown = among("behavior", shown)
        if not has_row(db, table, is_shown):
            found = f"SELECT DISTINCT behavior FROM {table} WHERE behavior != '' ORDER BY 1 LIMIT 20"
            names = ", ".join(name for (name,) in db.execute(found).fetchall())
            raise UserError(
                f"--shown {','.join(shown)}: no row has that behaviour. "
                + (f"The log has: {names}." if names else "Name their column with --column behavior=NAME.")
            )
        own = f"{KIND} IS NULL" if KIND in db.table(table).columns else "true"
        is_event = f"{blank} OR (label = 1 AND behavior != '' AND {own})"
        label = f"CASE WHEN {is_shown} THEN greatest(label, 0) WHEN {is_event} THEN NULL ELSE label END"
        rewrite(db, table, f"({label})::TINYINT AS label, if({is_shown}, '', behavior) AS behavior")
    elif layout.blank_labels == "0":
        db.execute(f"UPDATE {table} SET label = 0 WHERE {blank}")
    elif has_row(db, table, blank):
        if not layout.blank_labels:
            if not has_row(db, table, "label = 0"):
                raise UserError(
                    "some labels are blank, and none is 0. Are the blanks non-clicks? "
                    "Pass --blank-labels 0 if they are, or --blank-labels skip to leave them out."
                )
            # A behaviour that no non-click has, such as a purchase, is an event among the impressions.
            db.execute(f"""UPDATE {table} SET label = NULL WHERE {blank} AND behavior != ''
                AND behavior NOT IN (SELECT behavior FROM {table} WHERE label = 0)""")
        db.execute(f"""UPDATE {table} SET "skipped for" = 'no label' WHERE {blank}""")


def refuse_disguised_impressions(
    db: Database, table: str, unused: Sequence[str], layout: Layout, had_lists: bool
) -> None:
    """For a log in which rows have no label, and so count as events."""
    events = f"(FROM {table} WHERE label IS NULL{f' AND {KIND} IS NULL' * (KIND in unused)})"
    sample = f"(FROM {events} LIMIT {SAMPLE})"
    for name in filter(LABEL_NAME.fullmatch, unused):
        _refuse_label(db, events, name)
    _refuse_pages(db, sample, unused, had_lists)
    if layout.shown:
        return
    advice = f"or else --shown {NOTHING_SHOWN}."
    for name in ("behavior", *filter(BEHAVIOR_NAME.fullmatch, unused)):
        values = (
            f"SELECT DISTINCT lower({quoted(name)}) AS act FROM {events if name == 'behavior' else sample}"
        )
        [act] = one_row(db, f"SELECT min(act) FROM ({values}) WHERE regexp_full_match(act, '{SHOWING_NAME}')")
        if act:
            mapping = "" if name == "behavior" else f"--column behavior={name} "
            flags = "--format metarank" if (name, act) == ("event", "ranking") else f"{mapping}--shown {act}"
            raise UserError(
                f"the behaviour {act!r} looks like a showing, and would count as the user's act. "
                f"Pass {flags} if it is one, {advice}"
            )
    if PAGE_NAME.search(items := layout.columns.get("item_id", "")) and not has_row(db, table, "label = 0"):
        raise UserError(
            f"the column {items} seems to list what was shown, and every item would count as a click. "
            f"Pass --column clicked=NAME to say which were, {advice}"
        )


def _refuse_label(db: Database, events: str, name: str) -> None:
    word = f"regexp_replace(lower({quoted(name)}), '\\.0+$', '')"
    others = f"NOT {among(word, YES + NO + tuple(map(str.lower, MISSING)))}"
    has_misses = has_row(db, events, among(word, NO)) or (
        has_row(db, events, among(word, YES)) and has_row(db, events, f"{word} IS NULL")
    )
    if has_misses and not has_row(db, events, others):
        raise UserError(
            f"the column {name} looks like a label, and without one every row counts as a click. "
            f"Pass --column label={name} if it is one, or else --ignore-column {name}."
        )


def _refuse_pages(db: Database, sample: str, unused: Sequence[str], had_lists: bool) -> None:
    if has_row(db, sample, r"regexp_full_match(item_id, '\S+-[01]( \S+-[01])+')"):
        raise UserError("the item_id column holds whole pages, such as 'N1-0 N2-1'. Pass --format mind.")
    split = r"""regexp_extract_all({}, '[^|\[\]\s,"'']+')""".format
    is_page = "true" if had_lists else "regexp_matches(item_id, '[|,]')"
    # A column that was called item_id has made way for the one that a flag named.
    for name in (name for name in unused if "click" in name or name == "item_id_2"):
        if has_row(db, sample, f"{is_page} AND list_has_any({split('item_id')}, {split(quoted(name))})"):
            name = name.removesuffix("_2")
            raise UserError(
                f"the column {name} seems to say which items of a page were clicked. "
                f"Pass --column clicked={name} if it does, or else --ignore-column {name}."
            )


def check_clicked(db: Database, table: str, column: str) -> None:
    """A few clicks may be off their pages. If all are, the column holds something else."""
    if has_row(db, table, "label IS NULL") and not has_row(db, table, "label = 1"):
        firsts = "min(item_id) FILTER (label = 0), min(item_id) FILTER (label IS NULL)"
        page, click = one_row(db, f"SELECT {firsts} FROM {table}")
        raise UserError(
            f"no item in the column {column}, such as {click!r}, is among those shown, such as {page!r}. "
            f"Join the items of a page by |. If the column holds 1 or 0, pass --column label={column}."
        )


def check_facts(db: Database, table: str, names: Sequence[str]) -> None:
    """Of the columns position, value and request_id. A negative position is an unknown one."""
    number = "TRY_CAST({} AS DOUBLE)".format
    faults = {
        "position": (
            f"label IS NOT NULL AND {has_row(db, table, 'label = 0')} "
            f"AND NOT coalesce({number('position')} % 1 = 0 AND {number('position')} < {2**31}, false)",
            "is not a whole number. Write the place on the page, or pass --ignore-column position.",
        ),
        "value": (
            f"label IS DISTINCT FROM 0 AND NOT coalesce(isfinite({number('value')}), false)",
            "is not a number. Mend it, or leave it blank.",
        ),
        "request_id": (
            f"strlen(request_id) > {MAX_ID_BYTES} OR contains(request_id, chr(0))",
            f"is over {MAX_ID_BYTES} bytes, or holds a NUL. Shorten or hash such values.",
        ),
    }
    for name in names:
        fault, complaint = faults[name]
        bad = f"FROM {table} WHERE NOT {among(name, MISSING)} AND ({fault}) LIMIT 1"
        one_row(db, f"SELECT max({refusal(name, name, complaint)}) FROM ({bad})")
