"""A log's rows and a file's items as the records that a store takes."""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import orjson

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


def log_batches(db: Database, log: Log, impressions: bool) -> Iterator[LogBatch]:
    """User by user."""
    events = stream(
        db,
        'SELECT user_id, timestamp, item_id, behavior, "request id", "event value" FROM events ORDER BY 1, 2',
    )
    pages = _pages(db, log) if impressions and log.has_impressions else ()
    records: Iterator[Any] = heapq.merge(pages, itertools.starmap(Event, events), key=itemgetter(0))
    some_events, some_pages, size = [], [], 0
    for record in records:
        if isinstance(record, Event):
            some_events.append(record)
            size += 1
        else:
            some_pages.append(record)
            size += len(record.items)
        if size >= ROWS_PER_BATCH:
            yield LogBatch(some_events, some_pages, size)
            some_events, some_pages, size = [], [], 0
    yield LogBatch(some_events, some_pages, size)


def _pages(db: Database, log: Log) -> Iterator[Impression]:
    """A user's rows of one time, with one context and from one reply, make a page."""

    def dumped(name: str, type_: str = "VARCHAR") -> str:
        return f"try_cast({quoted(f'dumped {name}') if name in log.dump.own else 'NULL'} AS {type_})"

    of_page = [
        *("user_id", "timestamp", '"request id"', dumped(dumps.MORE_CONTEXT)),
        *itertools.starmap(dumped, dumps.PAGE_COLUMNS.items()),
        *log.context.values(),
        *(
            f"{dumped('score')} IS NULL",
            f"json_keys({dumped('goals', 'JSON')})",
        ),  # all items have them, or none
    ]
    of_item = [
        *('"page place"', "item_id", dumped("score", "DOUBLE"), dumped("explored", "DOUBLE")),
        *(dumped("goals", "JSON"), dumped(dumps.MORE_FEATURES, "JSON"), *log.features.values()),
    ]
    rows = stream(db, f"SELECT {', '.join([*of_page, *of_item])} FROM shown ORDER BY ALL")
    for page, group in itertools.groupby(rows, itemgetter(slice(len(of_page)))):
        user_id, timestamp, request_id, more_context, *details = page
        columns = itertools.islice(zip(*group, strict=True), len(of_page), None)
        positions, items, scores, chances, goals, more_features, *features = columns
        context = dict(zip(log.context, details[len(dumps.PAGE_COLUMNS) :], strict=False))
        context |= orjson.loads(more_context or "{}")
        values = dict(zip(log.features, features, strict=True)) | _by_name(more_features)
        yield Impression(
            user_id,
            timestamp,
            items,
            None if positions == tuple(range(len(items))) else positions,
            None if None in scores else scores,
            {name: spelling(value) for name, value in context.items() if value} or None,
            request_id,
            **dict(zip(dumps.PAGE_COLUMNS, details, strict=False)),
            goals=_by_name(goals) or None,
            features={name: texts for name, texts in values.items() if any(texts)} or None,
            explored={item: at for item, at in zip(items, chances, strict=True) if at is not None} or None,
        )


def _by_name(objects: Sequence[str | None]) -> dict[str, Sequence[Any]]:
    """From a JSON object for each item, to a list for each name."""
    if not any(objects):
        return {}
    parsed: list[Mapping[str, Any]] = [orjson.loads(text or "{}") for text in objects]
    return {name: [each.get(name) for each in parsed] for name in dict.fromkeys(itertools.chain(*parsed))}


def table_items(db: Database, table: LoadedTable) -> Iterator[Item]:
    columns = ", ".join(map(quoted, table.extras))
    for item_id, *values in stream(db, f"SELECT item_id, {columns} FROM {table.name}"):
        # A blank cell says nothing: in JSON Lines it cannot be told from a key that the row does not have.
        cells = {name: value for name, value in zip(table.extras, values, strict=True) if value is not None}
        available = cells.pop("available", None)
        yield Item(item_id, cells, None if available is None else available == "true")
