"""Read events, items and users from files as they come, and write events back.

`files` gets at the bytes, `sources` and `delimited` find the columns, `layout` names them,
`rows` checks each row, and `tables` and `times` settle what takes a whole column.
"""

from penchant.datafiles.database import connect, quoted
from penchant.datafiles.layout import Layout
from penchant.datafiles.tables import LoadedTable, read_events, read_items, read_users
from penchant.datafiles.writing import write_events
from penchant.names import column_name

__all__ = [
    "Layout",
    "LoadedTable",
    "column_name",
    "connect",
    "quoted",
    "read_events",
    "read_items",
    "read_users",
    "write_events",
]
