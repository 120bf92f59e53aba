"""Read events, items and users from files as they come, and write events back.

`files` gets at the bytes, `sources` finds the columns, `times` reads timestamps,
and `tables` puts the rows into DuckDB under our names.
"""

from penchant.logs.database import connect, quoted
from penchant.logs.layout import Layout, column_name
from penchant.logs.tables import Table, read_events, read_items, read_users
from penchant.logs.writing import write_events

__all__ = [
    "Layout",
    "Table",
    "column_name",
    "connect",
    "quoted",
    "read_events",
    "read_items",
    "read_users",
    "write_events",
]
