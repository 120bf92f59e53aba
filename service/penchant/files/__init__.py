"""Read events, items and users from files as they come, and write events back.

`paths`, `files` and `archives` get at the bytes. `sources`, `delimited` and `nested` find the columns,
`layout` names them, `rows` checks each row, and `loading` runs these steps for each file.
`tables` then settles what takes a whole column, with `times`, `ties` and `numbers`.
`log` tells a log's impressions from its events, and `batches` makes a store's records of them.
"""

from penchant.files.database import connect, quoted
from penchant.files.dumps.store_log import StoreLog
from penchant.files.dumps.writing import write_dump
from penchant.files.log import Log, credit_events, read_log
from penchant.files.reading.layout import Layout
from penchant.files.reading.paths import Paths, named
from penchant.files.reading.tables import LoadedTable, read_events, read_items, read_users
from penchant.records.names import column_name

__all__ = [
    "Layout",
    "LoadedTable",
    "Log",
    "Paths",
    "StoreLog",
    "column_name",
    "connect",
    "credit_events",
    "named",
    "quoted",
    "read_events",
    "read_items",
    "read_log",
    "read_users",
    "write_dump",
]
