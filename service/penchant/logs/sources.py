"""See delimited text, JSON and Parquet alike: as named columns of text."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from penchant.errors import UserError
from penchant.logs.database import Database, among, literal, quoted
from penchant.logs.files import File
from penchant.logs.layout import Kind, Layout
from penchant.logs.writing import DUMP_HEADER

SEPARATORS = (",", "\t", ";", "|", "::")
HEADER_WITHIN_LINES = 100
MAX_COLUMNS = 2000
BLANKS = ("", "NULL", "null", "\\N", "NaN", "N/A", "n/a", "#N/A", "<NA>")  # as exports write a missing value
EXACT_FLOATS_END = {"DOUBLE": 2**53, "FLOAT": 2**24}


@dataclass(frozen=True)
class Column:
    """One column of a file. All fields but the name are SQL over `Source.rows`."""

    name: str
    text: str  # NULL when blank
    rounded: str = "false"  # true for a number that has lost digits
    milliseconds: str | None = None  # where the file's own type is a time


@dataclass(frozen=True)
class Source:
    rows: str  # what follows FROM
    columns: Sequence[Column]
    typed: bool = True  # the file tells text from numbers, so its text is meant as written


def readings(
    db: Database, file: File, suffixes: Sequence[str], layout: Layout, kind: Kind
) -> Iterator[Source]:
    """Ways to read the file, the fastest first."""
    if file.packing == "parquet":
        yield _parquet(db, file)
    elif {".json", ".jsonl", ".ndjson"} & set(suffixes):
        yield _json(db, file)
    elif re.match(r'\s*(\[\s*)?\{\s*"', "\n".join(lines := _first_lines(db, file))):
        yield _json(db, file)
    else:
        yield from _delimited(file, lines, layout, kind)


def trimmed(text: str) -> str:
    return f"trim({text}, ' \t\r\n\u00a0\ufeff')"


def _parquet(db: Database, file: File) -> Source:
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
        columns.append(Column(name, f"nullif({text}, '')", rounded, f"epoch_ms({cell})" if is_time else None))
    return Source(rows, columns)


def _json(db: Database, file: File) -> Source:
    # Every row is asked for its keys: a sample would miss a label or behaviour that starts late.
    keys = db.execute(
        f"SELECT DISTINCT unnest(json_keys(json)) FROM read_json_objects({file.arguments}, format = 'auto')"
        f" LIMIT {MAX_COLUMNS + 1}"
    ).fetchall()
    names = sorted(key for (key,) in keys if key)
    _check_width(names)
    columns = []
    for name in names:
        cell = quoted(name)
        text = f"""CASE WHEN prefix({cell}, '"') THEN {cell} ->> '$'
            WHEN prefix({cell}, '[') THEN array_to_string({cell} ->> '$[*]', '|')
            ELSE nullif({_without_point(f"{cell}::VARCHAR")}, 'NaN') END"""
        rounded = f"""NOT prefix({cell}, '"') AND regexp_matches({cell}, '^-?(\\d{{16,}}\\.|[\\d.]+[eE])')"""
        columns.append(Column(name, f"nullif({text}, '')", rounded))
    types = ", ".join(f"{literal(name)}: 'JSON'" for name in names)
    return Source(
        f"read_json({file.arguments}, format = 'auto', records = true, columns = {{{types}}})", columns
    )


def _without_point(number: str) -> str:
    return f"CASE WHEN contains({number}, '.') THEN regexp_replace({number}, '\\.0+$', '') ELSE {number} END"


def _check_width(names: Sequence[str]) -> None:
    if not names:
        raise UserError("the file is empty. Export it again.")
    if len(names) > MAX_COLUMNS:
        raise UserError(f"there are over {MAX_COLUMNS:,} columns. Export only those that the model needs.")


def _first_lines(db: Database, file: File) -> list[str]:
    lines = db.execute(
        f"FROM read_csv({file.arguments}, auto_detect = false, header = false, columns = {{line: 'VARCHAR'}},"
        f" delim = '\x01', quote = '', escape = '', strict_mode = false, parallel = false)"
        f" LIMIT {HEADER_WITHIN_LINES}"
    ).fetchall()
    return [line or "" for (line,) in lines]


def _split(line: str, separator: str) -> list[str]:
    if len(separator) > 1 or len(line) >= csv.field_size_limit():
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _find_header(lines: Sequence[str], layout: Layout, kind: Kind) -> tuple[int, str, list[str]]:
    """The number of lines above the data, the separator, and the header's cells.

    DuckDB's own sniffer is not asked: it takes the rows above a ragged one for a title, and drops them.
    """
    splits = [
        (number, separator, _split(line, separator))
        for number, line in enumerate(lines, 1)
        for separator in SEPARATORS
        if line.strip()
    ]
    if not splits:
        raise UserError("the file is empty. Export it again.")

    def named(cells: list[str]) -> int:
        found = layout.find([_name(cell, layout) for cell in cells[:MAX_COLUMNS]], kind)
        return sum(name in found for name in kind.required)

    header = max(splits, key=lambda split: (named(split[2]), -split[0], len(split[2])))
    if named(header[2]):
        return header
    if implied := layout.preset.headerless.get(kind):
        for number, separator, cells in splits:
            if len(cells) == len(implied) and cells[0].strip().isdigit():
                return number - 1, separator, list(implied)
    return max(splits[: 10 * len(SEPARATORS)], key=lambda split: sum(map(bool, split[2])))


def _name(cell: str, layout: Layout) -> str:
    return (cell.partition(":")[0] if layout.preset.typed_header else cell).strip()


def _delimited(file: File, lines: Sequence[str], layout: Layout, kind: Kind) -> Iterator[Source]:
    above, separator, header = _find_header(lines, layout, kind)
    _check_width(header)
    is_dump = bool(DUMP_HEADER.fullmatch(lines[0]))
    names = [_name(cell, layout) for cell in header]
    titles = layout.find(names, kind).get("title", [])
    columns = []
    for at, name in enumerate(names):
        cell = f"c{at}"
        if is_dump:
            columns.append(Column(name, cell))
            continue
        text = trimmed(cell)
        if layout.preset.typed_header and header[at].strip().endswith("_seq") and at not in titles:
            text = f"regexp_replace({text}, ',? +', '|', 'g')"
        text = f"CASE WHEN NOT {among(text, BLANKS)} THEN {text} END"
        rounded = f"contains({cell}, '+') AND regexp_full_match({cell}, ' *\\d([.,]\\d+)?[eE]\\+\\d+ *')"
        columns.append(Column(name, text, rounded))

    def source(file: File, options: str) -> Source:
        types = ", ".join(f"c{at}: 'VARCHAR'" for at in range(len(header)))
        quote = "" if separator == "::" or layout.preset.typed_header else '"'
        return Source(
            f"read_csv({file.arguments}, auto_detect = false, header = false, skip = {above},"
            f" columns = {{{types}}}, delim = '{separator}', quote = '{quote}', escape = '{quote}',"
            f" buffer_size = 4_000_000, max_line_size = 2_000_000, {options})",
            columns,
            typed=is_dump,
        )

    yield source(file, "parallel = true")
    # For mixed line ends and short rows. DuckDB's lenient mode would also cut long rows, without a word.
    yield source(file.plain_copy(), "parallel = false, null_padding = true")
