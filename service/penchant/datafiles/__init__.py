"""Read events, items and users from files as they come, and write events back.

`paths`, `files` and `archives` get at the bytes. `sources`, `delimited` and `nested` find the columns,
`layout` names them, `rows` checks each row, and `loading` runs these steps for each file.
`tables` then settles what takes a whole column, with `times`, `ties` and `numbers`.
"""

from penchant.datafiles.database import connect, quoted
from penchant.datafiles.layout import Layout
from penchant.datafiles.paths import Paths, named
from penchant.datafiles.store_log import StoreLog
from penchant.datafiles.tables import LoadedTable, read_events, read_items, read_users
from penchant.datafiles.writing import write_dump
from penchant.names import column_name

__all__ = [
    "Layout",
    "LoadedTable",
    "Paths",
    "StoreLog",
    "column_name",
    "connect",
    "named",
    "quoted",
    "read_events",
    "read_items",
    "read_users",
    "write_dump",
]
