"""Say why a file could not be read in the user's terms, not in DuckDB's."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from penchant.errors import UserError
from penchant.files.database import literal
from penchant.files.reading.files import LONG_ROW, UNPACKING_ERRORS, File

DAMAGED = "Check that the file is whole, or export it again."
SHOWN = 60  # characters of a refused cell
JSON_SEARCHED = 2**25  # characters of one JSON value in which a fault's line is looked for
BAD_CELL = "Invalid Input Error: bad cell "  # SQL can raise only text, so the fields follow this as JSON


class BadCell(UserError):
    """A value that cannot be read, in one of our columns."""

    def __init__(self, column: str, value: str, message: str) -> None:
        super().__init__(message)
        self.column, self.value = column, value[:SHOWN]


def refusal(column: str, value: str, complaint: str) -> str:
    """SQL that stops its query with a `BadCell`. The value is SQL too."""
    fields = f"{literal(column)}, left({value}, {SHOWN + 1}), {literal(complaint)}"
    return f"error('bad cell ' || to_json([{fields}]))"


class FileFault(UserError):
    """Its message already names the file."""

    def __init__(self, name: str, cause: UserError | str) -> None:
        super().__init__(f"{name}: {cause}")
        self.cause = cause


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn whatever is wrong with the file into a UserError that names it."""
    try:
        yield
    except (FileFault, duckdb.InterruptException):
        raise
    except UserError as error:
        raise FileFault(name, error) from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise FileFault(name, f"{error.strerror}. Give the path of a file that you can read.") from None
    except (OSError, *UNPACKING_ERRORS) as error:
        raise FileFault(name, f"{error}. {DAMAGED}") from None
    except duckdb.Error as error:
        raise FileFault(name, _cause(str(error).partition("\n")[0])) from None


def _cause(message: str) -> BadCell | str:
    if message.startswith(BAD_CELL):
        column, value, complaint = json.loads(message.removeprefix(BAD_CELL))
        shown = json.dumps(value[:SHOWN] + "..." * (len(value) > SHOWN), ensure_ascii=False)
        return BadCell(column, value, f"the {column} value {shown} {complaint}")
    if "line size" in message:
        return LONG_ROW
    return f"{message.split('Error: ', 1)[-1].rstrip('. ')}. {DAMAGED}"


@contextmanager
def located(file: File) -> Iterator[None]:
    """Find the line of a fault in the text. DuckDB gives none, or counts values in place of lines."""
    try:
        yield
    except UnicodeError:
        raise file.not_text() from None
    except duckdb.InvalidInputException as error:
        if file.packing != "parquet" and re.search(r"(?i)invalid (unicode|utf-?8)", str(error)):
            raise file.not_text() from None
        if re.search(r"Malformed JSON|JSON transform", str(error).partition("\n")[0]):
            raise UserError(f"{_json_fault(file)}. Each line must be one JSON object.") from None
        raise


def _json_fault(file: File) -> str:
    with file.open(errors="replace") as text:
        start = text.read(JSON_SEARCHED)
    if re.match(r"\s*(\[|\{\s*\n)", start):  # one value over many lines
        try:
            json.loads(start)
        except json.JSONDecodeError as error:
            if len(start) < JSON_SEARCHED:
                return f"Malformed JSON in line {error.lineno}: {error.msg}"
        return "Malformed JSON, or a value that is no object"
    with file.open(errors="replace") as text:
        for number, line in enumerate(text, 1):
            try:
                if not line.strip() or isinstance(json.loads(line), dict):
                    continue
            except (ValueError, RecursionError):
                pass
            return f"Malformed JSON in line {number} ({line.strip()[:60]!r})"
    return "Malformed JSON"
