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
    r"|show|display|expose|view_item_list|product list viewed"
)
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


def refuse_disguised_impressions(db: Database, table: str, unused: Sequence[str], layout: Layout) -> None:
    """For a log in which rows have no label, and so count as events."""
    events = f"(FROM {table} WHERE label IS NULL{f' AND {KIND} IS NULL' * (KIND in unused)})"
    behaviors = db.execute(f"SELECT DISTINCT behavior FROM {events} ORDER BY 1").fetchall()
    for (behavior,) in () if layout.shown else behaviors:
        if re.fullmatch(SHOWING_NAME, behavior):
            raise UserError(
                f"the behaviour {behavior!r} looks like a showing, and would count as the user's act. "
                f"Pass --shown {behavior} if it is one, or else --shown {NOTHING_SHOWN}."
            )
    sample = f"(FROM {events} LIMIT {SAMPLE})"
    if has_row(db, sample, r"regexp_full_match(item_id, '\S+-[01]( \S+-[01])+')"):
        raise UserError("the item_id column holds whole pages, such as 'N1-0 N2-1'. Pass --format mind.")
    has_pages = has_row(db, sample, "contains(item_id, '|')")
    for name in unused:
        cell = quoted(name)
        if LABEL_NAME.fullmatch(name):
            word = f"regexp_replace(lower({cell}), '\\.0+$', '')"
            others = f"NOT {among(word, YES + NO + tuple(map(str.lower, MISSING)))}"
            has_misses = has_row(db, events, among(word, NO)) or (
                has_row(db, events, among(word, YES)) and has_row(db, events, f"{cell} IS NULL")
            )
            if has_misses and not has_row(db, events, others):
                raise UserError(
                    f"the column {name} looks like a label, and without one every row counts as a click. "
                    f"Pass --column label={name} if it is one, or else --ignore-column {name}."
                )
        elif not has_pages:
            continue
        among_items = (
            rf"""list_has_any(string_split(item_id, '|'), regexp_split_to_array({cell}, '[|\[\]\s,"'']+'))"""
        )
        if has_row(db, sample, among_items) and has_row(db, sample, f"item_id IS DISTINCT FROM {cell}"):
            name = name.replace("item_id_2", "item_id")
            raise UserError(
                f"the column {name} seems to say which items of a page were clicked. "
                f"Pass --column clicked={name} if it does, or else --ignore-column {name}."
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
