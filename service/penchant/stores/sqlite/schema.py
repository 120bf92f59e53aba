"""The tables of an SQLite store. To change them, append a migration; never edit a released one."""

import sqlite3
from pathlib import Path

from penchant.errors import UserError
from penchant.records.names import behavior_name

APPLICATION_ID = int.from_bytes(b"Pnch")

# A file's `user_version` counts the migrations that it has had.
MIGRATIONS = [
    """
    CREATE TABLE events (
        namespace TEXT, user_id TEXT, timestamp INTEGER, item_id TEXT, behavior TEXT,
        PRIMARY KEY (namespace, user_id, timestamp, item_id, behavior)
    ) WITHOUT ROWID;
    CREATE TABLE users (
        namespace TEXT, user_id TEXT, written_at REAL NOT NULL,
        PRIMARY KEY (namespace, user_id)
    ) WITHOUT ROWID;
    CREATE INDEX idle_users ON users (namespace, written_at);
    CREATE TABLE items (
        namespace TEXT, item_id TEXT, attributes TEXT NOT NULL, available INTEGER NOT NULL,
        revision INTEGER NOT NULL,
        PRIMARY KEY (namespace, item_id)
    ) WITHOUT ROWID;
    CREATE INDEX changed_items ON items (namespace, revision)
    """,
    # Behaviours are in lower case, and `available` is NULL until a change sets it.
    """
    UPDATE OR REPLACE events SET behavior = behavior_name(behavior)
    WHERE behavior GLOB '*[^a-z0-9_]*' AND behavior != behavior_name(behavior);
    CREATE TABLE new_items (
        namespace TEXT, item_id TEXT, attributes TEXT NOT NULL, available INTEGER,
        revision INTEGER NOT NULL,
        PRIMARY KEY (namespace, item_id)
    ) WITHOUT ROWID;
    INSERT INTO new_items SELECT * FROM items;
    DROP TABLE items;
    ALTER TABLE new_items RENAME TO items;
    CREATE INDEX changed_items ON items (namespace, revision)
    """,
    # `impressions` holds whole pages, and `shown` their items in the order in which requests read them.
    """
    CREATE TABLE impressions (namespace TEXT, user_id TEXT, timestamp INTEGER, page TEXT NOT NULL);
    CREATE INDEX impressions_of_user ON impressions (namespace, user_id, timestamp);
    CREATE INDEX impressions_by_time ON impressions (namespace, timestamp);
    CREATE TABLE shown (
        namespace TEXT, user_id TEXT, timestamp INTEGER, item_id TEXT,
        PRIMARY KEY (namespace, user_id, timestamp, item_id)
    ) WITHOUT ROWID;
    CREATE TABLE counters (
        namespace TEXT, revision INTEGER, item_id TEXT NOT NULL, record BLOB NOT NULL,
        PRIMARY KEY (namespace, revision)
    ) WITHOUT ROWID;
    CREATE UNIQUE INDEX counters_of_item ON counters (namespace, item_id);
    CREATE TABLE deletions (
        namespace TEXT, place INTEGER, deletion TEXT NOT NULL,
        PRIMARY KEY (namespace, place)
    ) WITHOUT ROWID;
    CREATE TABLE marks (
        namespace TEXT, name TEXT, value TEXT NOT NULL, lapses_at REAL,
        PRIMARY KEY (namespace, name)
    ) WITHOUT ROWID
    """,
    # `encoding` gives an event's facts and a page's bytes. The counters are worked out again, in the ledger.
    """
    ALTER TABLE events ADD facts TEXT NOT NULL DEFAULT '';
    ALTER TABLE marks RENAME TO notes;
    DROP TABLE shown;
    DROP TABLE counters;
    CREATE TABLE merges (
        namespace TEXT, session TEXT, account TEXT, timestamp INTEGER NOT NULL,
        PRIMARY KEY (namespace, session, account, timestamp)
    ) WITHOUT ROWID;
    CREATE INDEX merges_into ON merges (namespace, account);
    CREATE TABLE queues (
        namespace TEXT, queue TEXT, place INTEGER, content BLOB NOT NULL,
        PRIMARY KEY (namespace, queue, place)
    );
    CREATE TABLE states (
        namespace TEXT, share INTEGER, user_id TEXT, state BLOB NOT NULL,
        PRIMARY KEY (namespace, share, user_id)
    );
    CREATE TABLE shares (
        namespace TEXT, share INTEGER, head INTEGER NOT NULL, held_until REAL NOT NULL,
        PRIMARY KEY (namespace, share)
    ) WITHOUT ROWID
    """,
]


def check_format(db: sqlite3.Connection, path: Path) -> None:
    """Refuse, before anything is written, a file that this release must not change."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != APPLICATION_ID:
        raise UserError(f"{path} is another program's database: name another file as the store")
    if version > len(MIGRATIONS):
        raise UserError(f"{path} has store format {version}, from a newer release: upgrade Penchant")


def migrate(db: sqlite3.Connection) -> None:
    """In one transaction, so that an interruption leaves the file as it was."""
    if _version(db) == len(MIGRATIONS):
        return
    db.create_function("behavior_name", 1, behavior_name)
    with db:
        db.execute("BEGIN IMMEDIATE")
        for migration in MIGRATIONS[_version(db) :]:  # read again: another worker may have come first
            for statement in migration.split(";"):  # `executescript` would commit
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def _version(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchall()[0][0]
