"""Find the line of a refused cell. DuckDB does not number lines, so the text is searched for the value."""

import ast
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from penchant.files.reading.delimited import line_of_cell
from penchant.files.reading.files import File
from penchant.files.reading.layout import Kind, Layout
from penchant.files.reading.messages import SHOWN, FileFault, explained
from penchant.files.reading.paths import Paths, find_files

# How `rows` and `times` show a cell: its column, and its start in quotes.
REFUSED_CELL = re.compile(r"""(?<=: )the (\w+) (?:value )?((["'])(?:\\.|[^\\])*?\3) """)


@contextmanager
def with_line(paths: Paths, layout: Layout, kind: Kind) -> Iterator[None]:
    """Only a table in text has lines to name, and a pipe cannot be read again."""
    try:
        yield
    except FileFault as fault:
        if not (refused := REFUSED_CELL.search(str(fault))):
            raise
        column, value = refused[1], ast.literal_eval(refused[2])[:SHOWN]
        for path in filter(Path.is_file, find_files(paths)):
            with explained(str(path)), tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
                file = File.at(path, layout, Path(scratch))
                if file.is_delimited() and (line := line_of_cell(file, layout, kind, column, value)):
                    raise FileFault(f"{path}: in line {line}, {str(fault)[refused.start() :]}") from None
        raise
