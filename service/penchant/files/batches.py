"""A log's rows and a file's items as the records that a store takes."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from penchant.bundles.features import spelling
from penchant.files.database import Database, quoted, stream
from penchant.files.dumps import columns as dumps
from penchant.files.log import Log
from penchant.files.reading.tables import LoadedTable
from penchant.records.history import Event, Impression, Item

ROWS_PER_BATCH = 10_000  # few enough that a server's writes find gaps between the batches


class LogBatch(NamedTuple):
    events: list[Event]
    pages: list[Impression]
    rows: int  # the events and the items shown


def log_batches(db: Database, log: Log, context: Sequence[str] | None) -> Iterator[LogBatch]:
    """User by user. context: the columns to keep with the pages, or None for no pages."""
    events = stream(db, "SELECT user_id, timestamp, item_id, behavior FROM events ORDER BY 1, 2")
    pages = _pages(db, log, context) if log.has_impressions and context is not None else ()
    batch: tuple[list[Event], list[Impression]] = [], []
    size = 0
    for record in heapq.merge(pages, itertools.starmap(Event, events), key=itemgetter(0)):
        if isinstance(record, Event):
            batch[0].append(record)
            size += 1
        else:
            batch[1].append(record)
            size += len(record.items)
        if size >= ROWS_PER_BATCH:
            yield LogBatch(*batch, size)
            batch, size = ([], []), 0
    yield LogBatch(*batch, size)


def _pages(db: Database, log: Log, context: Sequence[str]) -> Iterator[Impression]:
    """A user's rows of one time, with one context and from one reply, make a page."""

    def dumped(name: str, type_: str) -> str:
        return f"try_cast({name if log.is_dump else 'NULL'} AS {type_})"

    of_reply = map(dumped, dumps.PAGE_COLUMNS, ("VARCHAR", "VARCHAR", "BIGINT", "DOUBLE"))
    of_page = ["user_id", "timestamp", *of_reply, *map(quoted, context)]
    of_item = '"page place"', "item_id", dumped("score", "DOUBLE")
    rows = stream(db, f"SELECT {', '.join([*of_page, *of_item])} FROM shown ORDER BY ALL")
    names, split = list(map(dumps.context_name, context)), len(of_page)
    for (user_id, timestamp, *details), group in itertools.groupby(rows, itemgetter(slice(split))):
        first: dict[str, tuple] = {}
        for row in group:
            first.setdefault(row[-2], row[split:])
        positions, items, scores = zip(*first.values(), strict=True)
        yield Impression(
            user_id,
            timestamp,
            items,
            None if positions == tuple(range(len(items))) else positions,
            None if None in scores else scores,
            {name: spelling(value) for name, value in zip(names, details[4:], strict=True) if value} or None,
            *details[:4],
        )


def table_items(db: Database, table: LoadedTable) -> Iterator[Item]:
    columns = ", ".join(map(quoted, table.extras))
    for item_id, *values in stream(db, f"SELECT item_id, {columns} FROM {table.name}"):
        # A blank cell says nothing: in JSON Lines it cannot be told from a key that the row does not have.
        cells = {name: value for name, value in zip(table.extras, values, strict=True) if value is not None}
        available = cells.pop("available", None)
        yield Item(item_id, cells, None if available is None else available == "true")
