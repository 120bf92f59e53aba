"""The one query that checks a file's cells and gives them our names and types.

Its helper columns have a space in their names, which no normalised name does.
"""

from collections.abc import Mapping

from penchant.files.database import among, quoted
from penchant.files.dumps.columns import KIND
from penchant.files.reading.layout import EVENTS, ITEMS, Kind
from penchant.files.reading.messages import refusal
from penchant.files.reading.sources import Source, SourceColumn, tidied
from penchant.files.reading.times import doubtful, plain_time
from penchant.records.history import MAX_ID_BYTES

IDS = ("user_id", "item_id")
SINGLE = (*IDS, "timestamp", "behavior", "label")  # one value in each row
NEEDED = {"user_id": "no user", "item_id": "no item", "timestamp": "no time"}
BLANK_LABEL = -1  # until `settle_labels` has seen the whole column
# R and Python write these for a missing value. In a further column they may be a country or a colour.
MISSING = ("NA", "nan", "None")
TOTALS = ("Total", "TOTAL", "Totals", "Grand Total", "Grand total")  # a spreadsheet's last row
YES = ("1", "true", "t", "yes", "y")
NO = ("0", "false", "f", "no", "n")
NESTED = "is a list or an object"


def rows_query(source: Source, columns: Mapping[str, SourceColumn], kind: Kind) -> str:
    """Our columns, the extras and `"skipped for"`. Events also get `"time text"`, for `settle_times`."""
    cells = [f"{column.text} AS {quoted(name)}" for name, column in columns.items()]
    values = {name: _id(name) for name in kind.required if name in IDS}
    cells += [f'{columns[name].rounded} AS "{name} rounded"' for name in values]
    singles = [name for name in (*kind.required, *kind.optional) if name in columns and name in SINGLE]
    cells += [f'{columns[name].nested} AS "{name} nested"' for name in singles]
    helpers, finish = "", "*"
    if kind is EVENTS:
        typed_time = columns["timestamp"].milliseconds
        cells.append(f'{typed_time or "NULL"} AS "typed time"')
        values["timestamp"] = '"typed time"' if typed_time else plain_time("timestamp")
        values["behavior"] = f"coalesce(lower({_bounded('behavior')}), '')" if "behavior" in columns else "''"
        values["label"] = f"({_label(source, columns)})::TINYINT"
        helpers = ', timestamp AS "time text"'
        finish = f"""* REPLACE (CASE WHEN {doubtful("timestamp")} THEN "time text" END AS "time text")"""
    for name in columns:
        extra = tidied(quoted(name), [""]) if source.typed and KIND not in columns else quoted(name)
        values.setdefault(name, extra)
    if kind is ITEMS and "available" in columns:
        values["available"] = f"({_truth('available')})::VARCHAR"
    for name in singles:
        nested = refusal(name, name, f"{NESTED}. Name a value inside it, as in --column {name}=COLUMN.KEY.")
        values[name] = f'CASE WHEN "{name} nested" THEN {nested} ELSE {values[name]} END'
    cells.append(f'{source.is_header} AS "is header"')

    # A row that is left out, such as a total, is not checked.
    checked = [
        f'if("skipped for" IS NULL, {value}, NULL) AS {quoted(name)}' for name, value in values.items()
    ]
    return f"""WITH cells AS (SELECT {", ".join(cells)} FROM {source.rows}),
        judged AS (SELECT *, {_reason_to_skip(source, columns, kind)} AS "skipped for" FROM cells),
        checked AS (SELECT {", ".join(checked)}, "skipped for" {helpers} FROM judged)
        SELECT {finish} FROM checked"""


def _reason_to_skip(source: Source, columns: Mapping[str, SourceColumn], kind: Kind) -> str:
    """NULL for a row to keep, and '' for an empty one or a header, which nobody need hear of."""
    own = [quoted(name) for name, column in columns.items() if not column.partition] or ["0"]
    reasons = {f"coalesce({', '.join(own)}) IS NULL": "", '"is header"': ""}
    for name in kind.required:
        missing = "" if source.typed else f" OR {among(name, MISSING)}"
        reasons[f"{name} IS NULL{missing}"] = NEEDED[name]
    if kind is not EVENTS and not source.typed:
        [key] = kind.required
        unnamed = "".join(f" AND {name} IS NULL" for name in kind.optional if name in columns)
        reasons[among(key, TOTALS) + unnamed] = (
            f"a total in place of {'an item' if kind is ITEMS else 'a user'}"
        )
        reasons[f"prefix({key}, '```')"] = ""  # the fence of a table that was pasted from Markdown
    return "CASE " + " ".join(f"WHEN {when} THEN '{reason}'" for when, reason in reasons.items()) + " END"


def _label(source: Source, columns: Mapping[str, SourceColumn]) -> str:
    """NULL for an event."""
    if "label" not in columns:
        return "NULL"
    if KIND in columns or source.has_events:
        return _truth("label")
    return f"if(label IS NULL OR {among('label', MISSING)}, {BLANK_LABEL}, {_truth('label')}::TINYINT)"


def _id(name: str) -> str:
    lost = refusal(name, name, "was saved as a floating-point number and has lost digits. Export it as text.")
    return f'CASE WHEN "{name} rounded" THEN {lost} ELSE {_bounded(name)} END'


def _bounded(name: str) -> str:
    too_long = refusal(
        name, name, f"is over {MAX_ID_BYTES} bytes. Shorten or hash such values, or check --column."
    )
    return f"""CASE WHEN strlen({name}) > {MAX_ID_BYTES} THEN {too_long}
        WHEN contains({name}, chr(0)) THEN {refusal(name, name, "holds a NUL character. Remove it.")}
        ELSE {name} END"""


def _truth(name: str) -> str:
    word = f"lower(trim({name}))"
    neither = refusal(name, name, "is neither 1 nor 0. Write 1 or 0, or true or false.")
    return f"""CASE WHEN {name} = '1' THEN true WHEN {name} = '0' THEN false
        WHEN {among(word, YES)} OR TRY_CAST({name} AS DOUBLE) = 1 THEN true
        WHEN {among(word, NO)} OR TRY_CAST({name} AS DOUBLE) = 0 THEN false
        WHEN {name} IS NOT NULL THEN {neither} END"""
