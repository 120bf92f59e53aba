"""Find the table in CSV, TSV and their kin.

DuckDB reads strictly or not at all. Its sniffer, its `skip` and its lenient modes each drop rows of some
untidy files without a word, so such a file is first copied into a tidy one.
"""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TextIO

from penchant.datafiles.files import File
from penchant.datafiles.layout import Kind, Layout
from penchant.datafiles.sources import MAX_COLUMNS, SPACE, Source, SourceColumn, check_width, tidied
from penchant.datafiles.writing import DUMP_HEADER
from penchant.errors import UserError

SEPARATORS = (",", "\t", ";", "|", "::")
MAX_LINE_BYTES = 2_000_000
BLANKS = ("", "NULL", "null", "\\N", "NaN", "N/A", "n/a", "#N/A", "<NA>")  # as exports write a missing value


class BadQuote(UserError):
    """The file does not keep to standard quoting."""


@dataclass(frozen=True)
class Header:
    above: int  # the lines before it
    separator: str
    cells: Sequence[str]


def delimited_sources(file: File, lines: Sequence[str], layout: Layout, kind: Kind) -> Iterator[Source]:
    """The file as it is, if it may be tidy, and then a tidy copy. `lines` are its first."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    header = _find_header(lines, layout, kind)
    check_width(header.cells)
    is_dump = bool(DUMP_HEADER.match(lines[0]))
    columns = _columns(header, layout, kind, verbatim=is_dump)
    quoting = header.separator != "::" and not layout.preset.typed_header

    def source(file: File, separator: str, quote: str) -> Source:
        types = ", ".join(f"c{at}: 'VARCHAR'" for at in range(len(columns)))
        rows = (
            f"read_csv({file.arguments}, auto_detect = false, header = false, columns = {{{types}}},"
            f" delim = '{separator}', quote = '{quote}', escape = '{quote}',"
            f" max_line_size = {MAX_LINE_BYTES}, buffer_size = {2 * MAX_LINE_BYTES})"
        )
        return Source(rows, columns, typed=is_dump)

    if not header.above:
        yield source(file, header.separator, '"' if quoting else "")
    yield source(_tidy_copy(file, header, quoting, lines), ",", '"')


def _find_header(lines: Sequence[str], layout: Layout, kind: Kind) -> Header:
    """The first line with most of the names that we need; else the preset's; else the likeliest."""
    candidates = [
        Header(above, separator, next(_records(lines[above:], separator)))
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
    if names_found(best):
        return best
    implied = layout.preset.headerless.get(kind, ())
    for header in candidates:
        if len(header.cells) == len(implied) and header.cells[0].strip().isdigit():
            return Header(0, header.separator, implied)
    return max(candidates[: 10 * len(SEPARATORS)], key=lambda header: sum(map(bool, header.cells)))


def _name(cell: str, layout: Layout) -> str:
    return (cell.partition(":")[0] if layout.preset.typed_header else cell).strip()


def _columns(header: Header, layout: Layout, kind: Kind, verbatim: bool) -> list[SourceColumn]:
    names = [_name(cell, layout) for cell in header.cells]
    titles = layout.find(names, kind).get("title", [])
    columns = []
    for at, name in enumerate(names):
        cell, heading = f"c{at}", header.cells[at].strip(SPACE)
        if verbatim:
            columns.append(SourceColumn(name, cell, heading=heading))
            continue
        text = tidied(cell, BLANKS)
        if layout.preset.typed_header and heading.endswith("_seq") and at not in titles:
            text = f"regexp_replace({text}, ',? +', '|', 'g')"
        rounded = f"""(contains({cell}, '+') OR contains({cell}, '.'))
            AND regexp_full_match({cell}, ' *\\d([.,]\\d+[eE]\\+?|[eE]\\+)\\d+ *')"""
        columns.append(SourceColumn(name, text, rounded, heading=heading))
    return columns


def _records(
    lines: Iterable[str], separator: str, quoting: bool = True, strict: bool = False
) -> Iterator[list[str]]:
    if len(separator) > 1 or not quoting:
        return (line.rstrip("\r\n").split(separator) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _tidy_copy(file: File, header: Header, quoting: bool, lines: Sequence[str]) -> File:
    """Without the title, and with one kind of line end, one way to quote and rows of one length."""
    copy = partial(_copy_records, header=header, quoting=quoting)
    try:
        return file.copy("tidy", copy)
    except BadQuote:
        # In a database's TSV a quote is a character like any other, and Spark puts \ before it.
        with suppress(UserError):
            if header.separator == "\t" and '"' not in lines[header.above]:
                return file.copy("tidy", partial(copy, quoting=False))
            return file.copy("tidy", lambda text, to: copy((line.replace('\\"', '""') for line in text), to))
        raise


def _copy_records(text: Iterable[str], copy: TextIO, header: Header, quoting: bool) -> None:
    width, writer = len(header.cells), csv.writer(copy)
    writer.writerow([""] * width)  # DuckDB takes the first line end for the file's, even a quoted one
    records = _records(itertools.islice(text, header.above, None), header.separator, quoting, strict=True)
    line = header.above + 1
    try:
        for count, cells in enumerate(records, 1):
            if len(cells) != width:
                if "".join(cells[width:]).strip():
                    raise UserError(
                        f"line {line} ({header.separator.join(cells)[:100]!r}) has more cells than the "
                        "header. Put quotes around a cell that holds the separator."
                    )
                cells = (cells + [""] * width)[:width]
            writer.writerow(cells)
            line = header.above + 1 + getattr(records, "line_num", count)
    except csv.Error:
        raise BadQuote(
            f'line {line} has a quote that does not end its cell. Inside a quoted cell, write " as "".'
        ) from None
