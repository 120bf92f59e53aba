"""Find the line of a refused cell. DuckDB does not number lines, so the text is searched for the value."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from penchant.files.reading.delimited import line_of_cell
from penchant.files.reading.files import File
from penchant.files.reading.layout import Kind, Layout
from penchant.files.reading.messages import BadCell, FileFault, explained
from penchant.files.reading.paths import Paths, find_files, named


@contextmanager
def explained_with_line(paths: Paths, layout: Layout, kind: Kind) -> Iterator[None]:
    """Only a table in text has lines to name, and a pipe cannot be read again."""
    try:
        with explained(named(paths)):
            yield
    except FileFault as fault:
        if isinstance(cell := fault.cause, BadCell):
            for path in filter(Path.is_file, find_files(paths)):
                with explained(str(path)), tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
                    file = File.at(path, layout, Path(scratch))
                    if file.is_delimited() and (line := line_of_cell(file, layout, kind, cell)):
                        raise FileFault(str(path), f"in line {line}, {cell}") from None
        raise
