"""Write users' rankings to a file that is safe to open in a spreadsheet."""

from collections.abc import Iterable
from pathlib import Path

from penchant.files.database import connect, literal, one_row, spooled
from penchant.files.dumps.writing import copy_options, draft_of
from penchant.files.formulas import defused

COLUMNS = "{user_id: 'VARCHAR', items: 'VARCHAR[]', scores: 'FLOAT[]'}"


def write_rankings(path: Path, lines: Iterable[bytes]) -> int:
    """From JSON Lines of user_id, items and scores: a row for each item. Returns how many."""
    options = copy_options(path)
    ids = ", ".join(
        f"{defused(name) if 'csv' in options else name} AS {name}" for name in ("user_id", "item_id")
    )
    with draft_of(path) as draft:
        rows = f"""
            SELECT user_id, generate_subscripts(items, 1) AS rank, unnest(items) AS item_id,
                unnest(scores) AS score
            FROM {spooled(draft.with_name("spool"), lines, COLUMNS)}"""
        with connect() as db:
            return one_row(
                db, f"COPY (SELECT * REPLACE ({ids}) FROM ({rows})) TO {literal(str(draft))} ({options})"
            )[0]
