"""Keep a CSV's text from running as a formula in a spreadsheet, by a `'` that can be taken off again."""

from penchant.files.database import literal

FORMULA = r"(\s*[=+@]|\s*-.*[^\d.]|[\t\r])"  # how such a cell starts. A negative number is none


def defused(cell: str) -> str:
    """SQL. Text that already looks defused gets one more, so that `restored` is exact."""
    pattern = literal(f"(?s)^'*{FORMULA}")
    return f"if(regexp_matches({cell}, {pattern}), chr(39) || {cell}, {cell})"


def restored(cell: str) -> str:
    pattern = literal(f"(?s)^'+{FORMULA}")
    return f"if(prefix({cell}, chr(39)) AND regexp_matches({cell}, {pattern}), {cell}[2:], {cell})"
