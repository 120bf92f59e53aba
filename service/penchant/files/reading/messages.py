"""Say why a file could not be read in the user's terms, not in DuckDB's."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from penchant.errors import UserError
from penchant.files.reading.files import LONG_ROW, UNPACKING_ERRORS, File

DAMAGED = "Check that the file is whole, or export it again."
SHOWN = 60  # characters of a refused cell
JSON_SEARCHED = 2**25  # characters of one JSON value in which a fault's line is looked for


class FileFault(UserError):
    """Its message already names the file."""


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn whatever is wrong with the file into a UserError that names it."""
    try:
        yield
    except (FileFault, duckdb.InterruptException):
        raise
    except UserError as error:
        raise FileFault(f"{name}: {error}") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise FileFault(f"{name}: {error.strerror}. Give the path of a file that you can read.") from None
    except (OSError, *UNPACKING_ERRORS) as error:
        raise FileFault(f"{name}: {error}. {DAMAGED}") from None
    except duckdb.Error as error:
        raise FileFault(f"{name}: {_cause(str(error))}") from None


def _cause(message: str) -> str:
    first = re.sub(r"^[\w ]*?Error: ", "", message.partition("\n")[0])
    if re.match(r"the \w+ value ", first):  # one of our own checks
        return first
    if "line size" in message:
        return LONG_ROW
    return f"{first.rstrip('. ')}. {DAMAGED}"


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
