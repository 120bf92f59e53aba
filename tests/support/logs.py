"""From a file to a store's records, and from those to a dump, with no store between."""

from itertools import chain

import orjson

from penchant.files import Layout, StoreLog, connect, read_log
from penchant.files.batches import log_batches


def store_log(events, pages=(), **fields):
    texts = [(page.user_id, orjson.dumps(page._asdict() | {"user_id": None}).decode()) for page in pages]
    return StoreLog(
        [events], [[(user, text.replace('"user_id":null,', "")) for user, text in texts]], **fields
    )


def records_of(paths, context=(), per_item=(), **layout):
    """The events and the pages that `ingest` would store, and the log's rule."""
    with connect() as db:
        log = read_log(db, paths, Layout(**layout), context=context, per_item=per_item)
        events, pages, _ = zip(*log_batches(db, log, impressions=True), strict=True)
    return sorted(chain(*events), key=lambda event: event[:4]), list(chain(*pages)), log.rule({})
