"""Say why a file could not be read in the user's terms, not in DuckDB's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from penchant.datafiles.files import UNPACKING_ERRORS
from penchant.errors import UserError

NOT_TEXT = "this is not {} text. Name its encoding, such as --encoding cp1252 or --encoding utf-16."
DAMAGED = "Check that the file is whole, or export it again."


@contextmanager
def explained(path: Path, encoding: str) -> Iterator[None]:
    """Turn whatever is wrong with the file into a UserError that names it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except UnicodeError:
        raise UserError(f"{path}: {NOT_TEXT.format(encoding)}") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"{path}: {error.strerror}. Give the path of a file that you can read.") from None
    except (OSError, *UNPACKING_ERRORS) as error:
        raise UserError(f"{path}: {error}. {DAMAGED}") from None
    except duckdb.InterruptException:
        raise
    except duckdb.Error as error:
        raise UserError(f"{path}: {_cause(str(error), encoding)}") from None


def _cause(message: str, encoding: str) -> str:
    first = re.sub(r"^[\w ]*?Error: ", "", message.partition("\n")[0])
    if re.match(r"the \w+ value ", first):  # one of our own checks
        return first
    if re.search(r"(?i)invalid (unicode|utf-?8)", message):
        return NOT_TEXT.format(encoding)
    if "line size" in message:
        return "a row is over 2 MB long. Remove the column that makes it so, or use Parquet."
    if first.startswith(("Malformed JSON", "JSON transform")):
        return re.sub(r' in file ".*?",?', "", first).rstrip(". ") + ". Each line must be one JSON object."
    return f"{first.rstrip('. ')}. {DAMAGED}"
