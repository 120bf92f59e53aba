"""Copy delimited text that DuckDB would refuse or misread into standard CSV."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO

from penchant.errors import UserError
from penchant.files.reading.files import LONG_ROW, MAX_LINE_BYTES, File

STRAY_QUOTE = 'has a quote that does not end its cell. Inside a quoted cell, write " as "".'


@dataclass(frozen=True)
class Header:
    above: int  # the lines before it
    separator: str
    cells: Sequence[str]
    written: bool = True  # false for the names that a flag gives to a file without a header
    quoted: bool = False  # it has a quote, which shows that the file's quotes are meant


class BadLine(UserError):
    def __init__(self, line: int, complaint: str) -> None:
        super().__init__(f"line {line} {complaint}")
        self.line = line


def records(
    lines: Iterable[str], separator: str, quoting: bool = True, **dialect: Any
) -> Iterator[list[str]]:
    if len(separator) > 1 or not quoting:
        return (line.rstrip("\r\n").split(separator) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)


def tidy_copy(file: File, header: Header, quoting: bool, trusted: bool) -> File:
    """Without the title, and with one kind of line end, one way to quote and rows of one length.

    trusted: the file is a dump, whose quotes are never stray.
    """
    # Spark and MySQL escape with a backslash, and in a database's TSV a quote is a character like any other.
    dialects = [(True, False), (True, True)] if quoting else [(False, False)]
    if quoting and header.separator == "\t" and not header.quoted:
        dialects.append((False, False))
    faults = []
    for quotes, escapes in dialects:
        copy = partial(_copy_records, header=header, quoting=quotes, escapes=escapes, trusted=trusted)
        try:
            return file.copy("tidy", copy)
        except BadLine as fault:
            faults.append(fault)
    raise max(faults, key=lambda fault: fault.line)  # the dialect that got furthest is the file's


def _copy_records(
    text: TextIO, copy: TextIO, header: Header, quoting: bool, escapes: bool, trusted: bool
) -> None:
    width, separator, writer = len(header.cells), header.separator, csv.writer(copy)
    writer.writerow([""] * width)  # DuckDB takes the first line end for the file's, even a quoted one
    line = header.above + 1
    raw: list[str] = []  # the lines of the record in hand
    escape = re.compile(rf'(\\["\\\r\n{separator}])|\\')

    def lines() -> Iterator[str]:
        for piece in itertools.islice(iter(partial(text.readline, MAX_LINE_BYTES), ""), header.above, None):
            if len(piece) == MAX_LINE_BYTES:
                raise UserError(f"in line {line}, {LONG_ROW}")
            raw.append(piece)
            # Any other backslash, as in \N or C:\data, stands for itself.
            yield escape.sub(lambda found: found[1] or r"\\", piece) if escapes else piece

    suspects, multiline = [], 0
    try:
        for cells in records(lines(), separator, quoting, strict=True, escapechar="\\" if escapes else None):
            if not trusted and (raw[1:] or (separator == "\t" and len(cells) < width)):
                multiline += 1
                if _are_rows(raw, header):
                    if separator == "\t" or (len(raw) > 2 and width > 2):
                        raise BadLine(line, STRAY_QUOTE)
                    if len(raw) > 2 or width > 2:
                        suspects.append(line)
            if len(cells) != width:
                if "".join(cells[width:]).strip():
                    raise BadLine(
                        line,
                        f"({raw[0].rstrip()[:100]!r}) has more cells than the "
                        "header. Put quotes around a cell that holds the separator.",
                    )
                cells = (cells + [""] * width)[:width]
            writer.writerow(cells)
            line += len(raw)
            raw.clear()
    except csv.Error:
        raise BadLine(line, STRAY_QUOTE) from None
    # Two lines of prose may look like rows by chance, but not every cell of several lines in a file.
    if suspects and len(suspects) == multiline:
        raise BadLine(suspects[0], STRAY_QUOTE)


def _are_rows(lines: Sequence[str], header: Header) -> bool:
    """Whether the lines of one record would each be a whole row, but for their quotes."""
    widths = [line.count(header.separator) + 1 for line in lines if line.strip()]
    whole = widths.count(len(header.cells))
    return 2 * whole > len(widths) if header.separator == "\t" else 1 < whole == len(widths)
