"""Where users' events and the live catalogue are kept: Redis, or an SQLite file."""

import os
from pathlib import Path

from penchant.errors import UserError
from penchant.stores.base import Cursor, Store, StoreOptions, check_timestamp

__all__ = ["Cursor", "Store", "StoreOptions", "check_timestamp", "open_store"]

DEFAULT_URL = "sqlite:///penchant.db"
DEFAULT_OPTIONS = StoreOptions()


def open_store(url: str | None, options: StoreOptions = DEFAULT_OPTIONS) -> Store:
    """Open `url`, else `PENCHANT_STORE`, else `penchant.db`. Redis is not contacted until it is needed."""
    url = url or os.environ.get("PENCHANT_STORE") or DEFAULT_URL
    if url.startswith("redis"):
        from penchant.stores.redis.store import RedisStore

        return RedisStore(url, options)
    if url.startswith("sqlite:///"):
        from penchant.stores.sqlite.store import SqliteStore

        return SqliteStore(Path(url.removeprefix("sqlite:///")), options)
    raise UserError(
        "the store must be a URL that starts with redis://, rediss://, redis+sentinel://, "
        "redis+cluster:// or sqlite:///, such as sqlite:///penchant.db"
    )
