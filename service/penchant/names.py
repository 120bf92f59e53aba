"""One spelling for the name of a column, an attribute or a context value, from a file or a request."""

import re
import unicodedata
from functools import lru_cache


@lru_cache(1024)
def column_name(text: str) -> str:
    """In lower case, with `_` between its words: `Device Type` is `device_type`."""
    return re.sub(r"[\s\-_\ufeff]+", "_", unicodedata.normalize("NFKC", text).casefold()).strip("_")
