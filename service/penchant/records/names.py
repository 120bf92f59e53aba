"""One spelling for the name of a column, an attribute or a context value, from a file or a request."""

import re
import unicodedata
from functools import lru_cache


@lru_cache(1024)
def column_name(text: str) -> str:
    """In lower case, with `_` between its words: `Device Type` is `device_type`."""
    return re.sub(r"[\s\-_\ufeff]+", "_", unicodedata.normalize("NFKC", text).casefold()).strip("_")


def behavior_name(text: str) -> str:
    """In lower case, exactly as DuckDB's `lower` gives it for a file."""
    return text.replace("\u0130", "i").replace("\u03a3", "\u03c3").lower()


def is_identifier(name: str) -> bool:
    return name == "id" or name.endswith(("_id", "_ids", "code"))


def folded(text: str) -> str:
    """One text for a value in any case and Unicode form. An identifier's values are never folded."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text).casefold())


def is_code(name: str) -> bool:
    """Whether a column's digits name things rather than measure them."""
    return name == "category" or is_identifier(name)
