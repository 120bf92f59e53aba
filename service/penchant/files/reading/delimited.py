"""Find the table in CSV, TSV and their kin.

DuckDB reads strictly or not at all. Its sniffer, its `skip` and its lenient modes each drop rows of some
untidy files without a word, so such a file is first copied into a tidy one.
"""

import csv
import re
from collections.abc import Iterator, Sequence

from penchant.errors import UserError
from penchant.files.database import literal
from penchant.files.dumps.writing import DUMP_HEADER
from penchant.files.formulas import restored
from penchant.files.reading.files import MAX_LINE_BYTES, File
from penchant.files.reading.layout import EVENTS, Kind, Layout
from penchant.files.reading.messages import SHOWN, BadCell
from penchant.files.reading.sources import (
    MAX_COLUMNS,
    SPACE,
    Source,
    SourceColumn,
    check_width,
    spells_nested,
    text_as_json,
    tidied,
)
from penchant.files.reading.tidying import Header, records, tidy_copy

SEPARATORS = (",", "\t", ";", "|", "::")
BLANKS = ("", "NULL", "null", "\\N", "NaN", "N/A", "n/a", "#N/A", "<NA>")  # as exports write a missing value


def delimited_sources(file: File, layout: Layout, kind: Kind) -> Iterator[Source]:
    """The file as it is, if it may be tidy, and then a tidy copy."""
    lines = file.first_lines()
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    header = _find_header(lines, layout, kind)
    check_width(header.cells)
    is_dump = bool(DUMP_HEADER.match(lines[0]))
    columns = _columns(header, layout, kind, verbatim=is_dump)
    quoting = header.separator != "::" and layout.preset.quoted

    notes = [f"the header is in line {header.above + 1}"] if header.above else []

    def source(file: File, separator: str, quote: str, condition: str = "true") -> Source:
        types = ", ".join(f"c{at}: 'VARCHAR'" for at in range(len(columns)))
        rows = (
            f"(FROM read_csv({file.arguments}, auto_detect = false, header = false, columns = {{{types}}},"
            f" delim = '{separator}', quote = '{quote}', escape = '{quote}',"
            f" max_line_size = {MAX_LINE_BYTES}, buffer_size = {2 * MAX_LINE_BYTES}) WHERE {condition})"
        )
        return Source(rows, columns, is_dump, _is_header(header, layout, kind), notes)

    if not header.above:
        condition = _no_rows_in_cells(header, lines[0]) if quoting and not is_dump else "true"
        yield source(file, header.separator, '"' if quoting else "", condition)
    yield source(tidy_copy(file, header, quoting, trusted=is_dump), ",", '"')


def line_of_cell(file: File, layout: Layout, kind: Kind, bad: BadCell) -> int | None:
    """The first line that holds the value in its column, as far as messages show it."""
    header = _find_header(file.first_lines(), layout, kind)
    places = layout.find([_name(cell, layout) for cell in header.cells], kind).get(bad.column, [])
    with file.open(errors="replace") as text:
        for number, line in enumerate(text, 1):
            if bad.value in line and number > header.above + header.written:
                cells = next(records([line], header.separator))
                if any(cells[at].strip(SPACE)[:SHOWN] == bad.value for at in places if at < len(cells)):
                    return number
    return None


def _no_rows_in_cells(header: Header, first_line: str) -> str:
    """SQL that gives up on a cell in which a stray quote may have swallowed rows."""
    width, line_end = len(header.cells), "chr(13)" if first_line.endswith("\r") else "chr(10)"
    cases = " ".join(
        f"WHEN contains(c{at}, {line_end}) AND len(string_split(c{at}, '{header.separator}')) >= {width}"
        " THEN error('CSV to be tidied')"
        for at in range(width)
    )
    return f"CASE {cases} ELSE true END"


def _is_header(header: Header, layout: Layout, kind: Kind) -> str:
    """SQL that is true for the header, wherever it is: joined exports repeat it."""
    if not header.written:
        return "false"
    found = layout.find([_name(cell, layout) for cell in header.cells], kind)
    headings = {at: cell.strip(SPACE) for at, cell in enumerate(header.cells) if cell.strip(SPACE)}
    places = [found[name][0] for name in kind.required if name in found] or list(headings)
    same = " AND ".join(f"trim(c{at}, '{SPACE}') = {literal(headings[at])}" for at in places)
    return (
        f"CASE WHEN contains(c{places[0]}, {literal(headings[places[0]])}) THEN {same} END"
        if places
        else "false"
    )


def _find_header(lines: Sequence[str], layout: Layout, kind: Kind) -> Header:
    """The first line with most of the names that we need; else the preset's; else the likeliest."""
    candidates = [
        Header(above, separator, next(records(lines[above:], separator)), quoted='"' in line)
        for above, line in enumerate(lines)
        for separator in SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise UserError("the file is empty. Export it again.")

    def names_found(header: Header) -> int:
        found = layout.find([_name(cell, layout) for cell in header.cells[:MAX_COLUMNS]], kind)
        return sum(name in found for name in kind.required)

    best = max(candidates, key=lambda header: (names_found(header), -header.above, len(header.cells)))
    implied = layout.preset.headerless.get(kind, ())
    if layout.no_header and (layout.columns or not implied):
        # The flag serves every file, and the items of a log without a header may well have one.
        named = layout.find([cell for cell in best.cells if not cell.strip().isdigit()], kind)
        if kind is EVENTS or kind.required[0] not in named:
            return _numbered(lines)
    if names_found(best):
        return best
    for header in candidates:
        if len(header.cells) == len(implied) and re.fullmatch(r"N?\d+", header.cells[0].strip()):
            return Header(0, header.separator, implied, written=False)
    return max(candidates[: 10 * len(SEPARATORS)], key=lambda header: sum(map(bool, header.cells)))


def _numbered(lines: Sequence[str]) -> Header:
    """Split by the separator that gives every line the most cells."""
    widths = {
        separator: [len(cells) for cells in records(lines, separator) if "".join(cells).strip()] or [1]
        for separator in SEPARATORS
    }
    separator = max(SEPARATORS, key=lambda separator: min(widths[separator][:-1] or widths[separator]))
    return Header(0, separator, [str(at + 1) for at in range(max(widths[separator]))], written=False)


def _name(cell: str, layout: Layout) -> str:
    return (cell.partition(":")[0] if layout.preset.typed_header else cell).strip()


def _columns(header: Header, layout: Layout, kind: Kind, verbatim: bool) -> list[SourceColumn]:
    names = [_name(cell, layout) for cell in header.cells]
    titles = layout.find(names, kind).get("title", [])
    columns = []
    for at, name in enumerate(names):
        cell, heading = f"c{at}", header.cells[at].strip(SPACE)
        if verbatim:
            columns.append(SourceColumn(name, restored(cell), f"to_json({restored(cell)})"))
            continue
        text = tidied(cell, BLANKS)
        if layout.preset.typed_header and heading.endswith("_seq") and at not in titles:
            text = f"regexp_replace({text}, ',? +', '|', 'g')"
        rounded = f"""(contains({cell}, '+') OR contains({cell}, '.'))
            AND regexp_full_match({cell}, ' *\\d([.,]\\d+[eE]\\+?|[eE]\\+)\\d+ *')"""
        columns.append(SourceColumn(name, text, text_as_json(text), rounded, spells_nested(cell)))
    return columns
