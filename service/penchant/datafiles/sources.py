"""See any file as named columns of text. JSON and Parquet are here; CSV is in `delimited`."""

from collections.abc import Sequence
from dataclasses import dataclass

from penchant.datafiles.database import Database, among, literal, quoted
from penchant.datafiles.files import File
from penchant.datafiles.layout import Kind, Layout
from penchant.datafiles.times import milliseconds
from penchant.errors import UserError
from penchant.names import column_name

MAX_COLUMNS = 2000
SPACE = " \t\r\n\u00a0\u3000\ufeff"
EXACT_FLOATS_END = {"DOUBLE": 2**53, "FLOAT": 2**24}


@dataclass(frozen=True)
class SourceColumn:
    """One column of a file. `text`, `rounded` and `milliseconds` are SQL over `Source.rows`."""

    name: str
    text: str  # NULL when blank
    rounded: str = "false"  # true for a number that has lost digits
    milliseconds: str | None = None  # where the file's own type is a time
    heading: str | None = None  # its cell in the header, where `rows` include the header


@dataclass(frozen=True)
class Source:
    rows: str  # what follows FROM
    columns: Sequence[SourceColumn]
    typed: bool = True  # the file tells text from numbers, so its text is meant as written


def tidied(text: str, blanks: Sequence[str]) -> str:
    """SQL for `text` without the space around it, and NULL for a blank. Looking is faster than trimming."""
    trimmed = f"trim({text}, '{SPACE}')"
    return f"""CASE WHEN regexp_matches({text}, '^[{SPACE}]|[{SPACE}]$')
        THEN CASE WHEN NOT {among(trimmed, blanks)} THEN {trimmed} END
        WHEN NOT {among(text, blanks)} THEN {text} END"""


def parquet_source(db: Database, file: File) -> Source:
    rows = f"read_parquet({file.arguments})"
    columns = []
    for name, type_, *_ in db.execute(f"DESCRIBE FROM {rows}").fetchall():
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
        columns.append(
            SourceColumn(name, f"nullif({text}, '')", rounded, milliseconds(cell) if is_time else None)
        )
    return Source(rows, columns)


def json_source(db: Database, file: File, layout: Layout, kind: Kind) -> Source:
    arguments = f"{file.arguments}, format = 'auto'"
    # Every row is asked for its keys: a sample would miss a label or behaviour that starts late.
    found = f"SELECT DISTINCT unnest(json_keys(json)) FROM read_json_objects({arguments})"
    keys = sorted(key for (key,) in db.execute(f"{found} LIMIT {MAX_COLUMNS + 1}").fetchall() if key)
    check_width(keys)
    if not keys and not db.execute(f"FROM read_json_objects({arguments}) LIMIT 1").fetchall():
        names = [layout.columns.get(name, name) for name in kind.required]
        return Source("range(0)", [SourceColumn(name, "NULL::VARCHAR") for name in names])
    keys = list({key.encode().lower(): key for key in keys}.values())  # DuckDB folds the case of ASCII
    spellings: dict[str, list[str]] = {}
    for key in keys:
        spellings.setdefault(column_name(key), []).append(key)
    types = ", ".join(f"{literal(key)}: 'JSON'" for key in keys)
    rows = f"read_json({arguments}, records = true, case_insensitive_keys = true, columns = {{{types}}})"
    return Source(rows, [_json_column(same) for same in spellings.values()])


def _json_column(keys: Sequence[str]) -> SourceColumn:
    cell = f"coalesce({', '.join(map(quoted, keys))})"
    text = f"""CASE WHEN prefix({cell}, '"') THEN {cell} ->> '$'
        WHEN prefix({cell}, '[') THEN array_to_string({cell} ->> '$[*]', '|')
        ELSE nullif({_without_point(f"{cell}::VARCHAR")}, 'NaN') END"""
    rounded = f"""NOT prefix({cell}, '"') AND regexp_matches({cell}, '^-?(\\d{{16,}}\\.|[\\d.]+[eE])')"""
    return SourceColumn(keys[0], f"nullif({text}, '')", rounded)


def _without_point(number: str) -> str:
    return f"CASE WHEN contains({number}, '.') THEN regexp_replace({number}, '\\.0+$', '') ELSE {number} END"


def check_width(names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise UserError(f"there are over {MAX_COLUMNS:,} columns. Export only those that the model needs.")
