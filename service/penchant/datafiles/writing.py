"""Write events to a file that reads back exactly."""

import glob
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import duckdb
import orjson

from penchant.atomic import atomic_write
from penchant.datafiles.database import connect, literal
from penchant.errors import UserError
from penchant.history import Event

DELIMITED = "FORMAT csv, HEADER, FORCE_QUOTE (user_id, item_id, behavior)"
FORMATS = {
    ".csv": DELIMITED,
    ".tsv": f"{DELIMITED}, DELIMITER '\t'",
    ".jsonl": "FORMAT json",
    ".ndjson": "FORMAT json",
    ".json": "FORMAT json",
    ".parquet": "FORMAT parquet",
}
SPOOLED = "{user_id: 'VARCHAR', item_id: 'VARCHAR', timestamp: 'BIGINT', behavior: 'VARCHAR'}"
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}

# CSV has no types. The reader knows ours by this header, with all names quoted but one,
# and takes its ids as written, where it would tidy " a" or "17850.0" in another file.
DUMP_HEADER = re.compile(r'"user_id"[,\t]"item_id"[,\t]timestamp[,\t]"behavior"\r?$')


def write_events(path: str | Path, batches: Iterable[Sequence[Event]]) -> int:
    """Write each distinct event, in history order, and count them. A failure leaves no file.

    The suffix names the format. Repeats are dropped here, where DuckDB can spill to disk, because a scan
    of Redis may return a key or a member twice.
    """
    path = Path(path)
    options = _options(path)
    time = "make_timestamp_ms(timestamp)"
    time = f"{time}::TIMESTAMPTZ" if "parquet" in options else f"strftime({time}, '%Y-%m-%dT%H:%M:%S.%gZ')"
    try:
        with atomic_write(path.absolute()) as draft:
            spool = draft.with_name("spool")
            _spool(spool, batches)
            with connect() as db:
                [(count,)] = db.execute(f"""COPY (
                    SELECT user_id, item_id, {time} AS timestamp, behavior
                    FROM (
                        SELECT DISTINCT * FROM read_json({literal(glob.escape(str(spool)))},
                            format = 'newline_delimited', hive_partitioning = false, columns = {SPOOLED})
                    ) AS events
                    ORDER BY user_id, events.timestamp, item_id, behavior
                ) TO {literal(str(draft))} ({options})""").fetchall()
    except (OSError, duckdb.IOException) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be written: {cause}. Check the folder and its free space.") from None
    return count


def _options(path: Path) -> str:
    compression = COMPRESSIONS.get(path.suffix.lower())
    suffix = (path.with_suffix("") if compression else path).suffix.lower()
    if suffix not in FORMATS:
        raise UserError(
            f"the name {path} does not say which format to write. "
            "End it in .csv, .tsv, .jsonl or .parquet, and then in .gz or .zst to compress it."
        )
    return FORMATS[suffix] + (f", COMPRESSION {compression}" if compression else "")


def _spool(path: Path, batches: Iterable[Sequence[Event]]) -> None:
    """Hand the events to DuckDB through a file: it binds Python values far more slowly than it parses."""
    with path.open("wb") as spool:
        for batch in batches:
            spool.writelines(
                orjson.dumps(
                    {"user_id": user, "item_id": item, "timestamp": time, "behavior": behavior},
                    option=orjson.OPT_APPEND_NEWLINE,
                )
                for user, time, item, behavior in batch
            )
