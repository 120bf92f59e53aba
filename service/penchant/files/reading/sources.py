"""See any file as named columns of text. JSON and Parquet are here; CSV is in `delimited`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from penchant.errors import UserError
from penchant.files.database import Database, among, literal, quoted
from penchant.files.reading.files import File
from penchant.files.reading.layout import Kind, Layout
from penchant.files.reading.messages import refusal
from penchant.files.reading.times import milliseconds
from penchant.records.names import column_name

MAX_COLUMNS = 2000
SPACE = " \t\r\n\u00a0\u3000\ufeff"
EXACT_FLOATS_END = {"DOUBLE": 2**53, "FLOAT": 2**24}
PARQUET_PATH = "path of the file"


@dataclass(frozen=True)
class SourceColumn:
    """One column of a file. From `text` to `milliseconds`, each field is SQL over `Source.rows`."""

    name: str
    text: str  # NULL when blank
    json: str  # the cell as JSON
    rounded: str = "false"  # true for a number that has lost digits
    nested: str = "false"  # true for a list or an object
    milliseconds: str | None = None  # where the file's own type is a time
    root: str | None = None  # the column that a path to this one starts from
    partition: bool = False  # it comes from a folder's name


@dataclass(frozen=True)
class Source:
    rows: str  # what follows FROM
    columns: Sequence[SourceColumn]
    typed: bool = True  # the file tells text from numbers, so its text is meant as written
    is_header: str = "false"  # SQL, where `rows` include the header
    notes: Sequence[str] = ()  # for the user
    has_events: bool = False  # the label is of our own making, and a blank one marks an event
    has_attributes: bool = False  # the file lists items and users as well as events


def tidied(text: str, blanks: Sequence[str]) -> str:
    """SQL for `text` without the space around it, and NULL for a blank. Looking is faster than trimming."""
    trimmed = f"trim({text}, '{SPACE}')"
    odd_ends = f"{text} NOT BETWEEN '!' AND '~' OR right({text}, 1) NOT BETWEEN '!' AND '~'"
    return f"""CASE WHEN ({odd_ends}) AND regexp_matches({text}, '^[{SPACE}]|[{SPACE}]$')
        THEN CASE WHEN NOT {among(trimmed, blanks)} THEN {trimmed} END
        WHEN NOT {among(text, blanks)} THEN {text} END"""


def _opens(text: str) -> str:
    return f"(prefix({text}, '[') OR prefix({text}, '{{'))"


def spells_nested(text: str) -> str:
    """SQL that is true where text spells a list or an object, as JSON, Python or a database does."""
    pattern = literal(r"""(?s)[\[{](.*[,"'].*)?[\]}]|\[-?\d+\]""")
    return f"CASE WHEN {_opens(text)} THEN regexp_full_match({text}, {pattern}) END"


def text_as_json(text: str) -> str:
    unreadable = refusal("nested", text, "is not JSON. Export it as JSON.")
    return f"""CASE WHEN {spells_nested(text)}
        THEN coalesce(TRY_CAST({text} AS JSON), TRY_CAST(replace({text}, chr(39), '"') AS JSON), {unreadable})
        ELSE to_json({text}) END"""


def partition_column(name: str, path: str) -> SourceColumn:
    value = f"regexp_extract(replace({path}, '\\', '/'), {literal(f'.*/{re.escape(name)}=([^/]*)/')}, 1)"
    text = f"nullif(nullif(url_decode({value}), '__HIVE_DEFAULT_PARTITION__'), '')"
    return SourceColumn(name, text, f"to_json({text})", partition=True)


def parquet_source(db: Database, paths: Sequence[Path]) -> Source:
    """The files share one schema."""
    arguments = f"[{', '.join(map(File.pattern, paths))}], hive_partitioning = false"
    columns = []
    for name, type_, *_ in db.execute(f"DESCRIBE FROM read_parquet({arguments})").fetchall():
        cell = quoted(name)
        text, rounded = f"{cell}::VARCHAR", "false"
        if type_.endswith("]"):
            text = f"array_to_string(list_transform({cell}, lambda value: value::VARCHAR), '|')"
        elif type_ == "BLOB":
            text = f"coalesce(try(decode({cell})), {text})"
        elif type_.startswith(("DOUBLE", "FLOAT", "DECIMAL")):
            text = f"nullif({_without_point(text)}, 'nan')"
        if type_ in EXACT_FLOATS_END:
            rounded = f"isfinite({cell}) AND abs({cell}) >= {EXACT_FLOATS_END[type_]}"
        is_time = type_.startswith(("TIMESTAMP", "DATE")) and not type_.endswith("]")
        json = text_as_json(cell) if type_ == "VARCHAR" else f"to_json({cell})"
        is_nested = type_.endswith("]") or type_.startswith(("STRUCT", "MAP"))
        nested = f"{cell} IS NOT NULL" if is_nested else "false"
        time = milliseconds(cell) if is_time else None
        column = SourceColumn(name, f"nullif({text}, '')", json, rounded, nested, time)
        columns.append(json_column(name, cell) if type_ == "JSON" else column)
    return Source(f"read_parquet({arguments}, filename = '{PARQUET_PATH}')", columns)


def json_source(db: Database, file: File, layout: Layout, kind: Kind) -> Source:
    arguments = f"{file.arguments}, format = 'auto'"
    # Every row is asked for its keys: a sample would miss a label or behaviour that starts late.
    found = f"SELECT DISTINCT unnest(json_keys(json)) FROM read_json_objects({arguments})"
    keys = sorted(key for (key,) in db.execute(f"{found} LIMIT {MAX_COLUMNS + 1}").fetchall() if key)
    check_width(keys)
    if not keys and not db.execute(f"FROM read_json_objects({arguments}) LIMIT 1").fetchall():
        names = [layout.columns.get(name, name) for name in kind.required]
        return Source("range(0)", [json_column(name, "NULL::JSON") for name in names])
    keys = list({key.encode().lower(): key for key in keys}.values())  # DuckDB folds the case of ASCII
    spellings: dict[str, list[str]] = {}
    for key in keys:
        spellings.setdefault(column_name(key), []).append(key)
    types = ", ".join(f"{literal(key)}: 'JSON'" for key in keys)
    rows = f"read_json({arguments}, records = true, case_insensitive_keys = true, columns = {{{types}}})"
    cells = {same[0]: f"coalesce({', '.join(map(quoted, same))})" for same in spellings.values()}
    return Source(rows, [json_column(name, cell) for name, cell in cells.items()])


def json_column(name: str, cell: str) -> SourceColumn:
    text = f"""CASE WHEN prefix({cell}, '"') THEN {cell} ->> '$'
        WHEN prefix({cell}, '[') THEN array_to_string({cell} ->> '$[*]', '|')
        ELSE nullif({_without_point(f"{cell}::VARCHAR")}, 'NaN') END"""
    rounded = f"""NOT prefix({cell}, '"') AND regexp_matches({cell}, '^-?(\\d{{16,}}\\.|[\\d.]+[eE])')"""
    return SourceColumn(name, f"nullif({text}, '')", cell, rounded, _opens(cell))


def _without_point(number: str) -> str:
    return f"CASE WHEN contains({number}, '.') THEN regexp_replace({number}, '\\.0+$', '') ELSE {number} END"


def check_width(names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise UserError(f"there are over {MAX_COLUMNS:,} columns. Export only those that the model needs.")
