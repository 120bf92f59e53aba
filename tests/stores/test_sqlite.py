"""SQLite: foreign files, locks, crashes and a full disk."""

import asyncio
import resource
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from penchant.errors import StoreUnavailable, UserError
from penchant.records.history import Event, HistoryRule, Item
from penchant.stores import open_store
from penchant.stores.reading import events_of
from support.stores import BlockingStore

WRITER = """
import asyncio, sys
from penchant.errors import StoreUnavailable
from penchant.records.history import Event
from penchant.stores import open_store
from penchant.stores.reading import events_of

async def main():
    async with open_store(sys.argv[1]) as store:
        try:
            for number in range(100_000):
                await store.add([Event("u", number, "x" * 100)])
                print(number, flush=True)
        except StoreUnavailable as error:
            print(f"read {len(await events_of(store, 'u'))} after: {error}")

asyncio.run(main())
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "penchant.db"


def start_writer(path):
    command = [sys.executable, "-c", WRITER, f"sqlite:///{path}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def timestamps_in_a_sound_file(path):
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]
    with BlockingStore(f"sqlite:///{path}") as store:
        return [event.timestamp for event in store.everything()]


def test_acknowledged_writes_survive_kill_9(path):
    with start_writer(path) as writer:
        acknowledged = [int(writer.stdout.readline()) for _ in range(50)]
        writer.kill()
        acknowledged += map(int, writer.stdout)
    assert timestamps_in_a_sound_file(path)[: len(acknowledged)] == acknowledged


def test_a_full_disk_fails_writes_clearly_while_reads_go_on(path):
    with start_writer(path) as writer:
        resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (400_000, 400_000))
        *acknowledged, failure = writer.stdout
    assert failure.startswith(f"read {len(acknowledged)} after: cannot write to the store")
    assert "disk is not full" in failure
    assert timestamps_in_a_sound_file(path) == [int(number) for number in acknowledged] != []


def test_waiting_writes_block_neither_the_loop_nor_reads_and_fail_alone(path):
    async def scenario(store, other):
        other.execute("BEGIN IMMEDIATE")
        batches = [[Event("u", 1, "a")], [Event("u", 2**70, "b")], [Event("u", 3, "c")]]
        writes = asyncio.gather(*map(store.add, batches), return_exceptions=True)
        await asyncio.sleep(0.05)
        assert await events_of(store, "u") == []
        assert not writes.done()
        other.rollback()
        assert [type(result) for result in await writes] == [int, OverflowError, int]

    with BlockingStore(f"sqlite:///{path}") as store, closing(sqlite3.connect(path)) as other:
        store.run(scenario(store.store, other))
        assert store.history("u", HistoryRule(5)) == ["a", "c"]


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_deleted_file_takes_no_more_writes(path, suffix):
    with BlockingStore(f"sqlite:///{path}") as store:
        store.add([Event("u", 1, "a")])
        path.with_name(path.name + suffix).unlink()
        for call in (lambda: store.add([Event("u", 2, "b")]), lambda: store.events("u")):
            with pytest.raises(StoreUnavailable, match="deleted or replaced"):
                call()


def test_a_backup_moved_over_an_open_file_stays_sound(path):
    backup = path.with_name("backup.db")
    with BlockingStore(f"sqlite:///{path}") as store:
        store.add([Event("u", 1, "a")])
        run_sql(path, f"VACUUM INTO '{backup}'")
        store.add([Event("u", n, "a") for n in range(2, 2000)])
        backup.replace(path)
        with pytest.raises(StoreUnavailable, match="deleted or replaced"):
            store.changed_items(None)
    assert timestamps_in_a_sound_file(path) == [1]


def test_the_documented_restore_after_a_crash(path):
    backup = path.with_name("backup.db")
    with BlockingStore(f"sqlite:///{backup}") as store:
        store.add([Event("u", -1, "a")])
    with start_writer(path) as writer:
        writer.stdout.readline()
        writer.kill()
    for suffix in ("", "-wal", "-shm"):
        path.with_name(path.name + suffix).unlink()
    shutil.copy(backup, path)
    assert timestamps_in_a_sound_file(path) == [-1]


def test_workers_can_create_the_file_together(path):
    def work(number):
        with BlockingStore(f"sqlite:///{path}") as store:
            store.add([Event("u", number, "a")])

    with ThreadPoolExecutor(8) as workers:
        list(workers.map(work, range(8)))
    assert timestamps_in_a_sound_file(path) == list(range(8))


@pytest.mark.parametrize("rule", [HistoryRule(10), HistoryRule(10, ("pv",))], ids=["all", "filtered"])
def test_a_long_history_takes_no_more_steps_than_a_short_one(path, rule):
    with BlockingStore(f"sqlite:///{path}") as store:
        store.add(
            [
                Event(user, n, "a", "pv")
                for user, n_events in (("a", 20), ("b", 20_000))
                for n in range(n_events)
            ]
        )
        steps = []
        store.history("a", rule)
        store.store._file._reader.set_progress_handler(lambda: steps.append(user), 1)
        for user in "ab":
            store.history(user, rule)
    assert 0 < steps.count("b") < 2 * steps.count("a")


def test_a_file_of_schema_2_opens_whole(path):
    shutil.copy(Path(__file__).with_name("schema-2.sqlite"), path)
    with BlockingStore(f"sqlite:///{path}") as store:
        assert store.everything() == [Event("u", 1, "a", "buy")]
        assert store.changed_items(None)[0] == [
            Item("a", {"title": None}),
            Item("b", {}, True),
            Item("c", {}, False),
        ]


def test_files_that_are_not_ours_are_refused_and_left_alone(tmp_path):
    text, foreign, newer = (tmp_path / name for name in ("events.csv", "shop.db", "newer.db"))
    text.write_text("user_id,item_id,timestamp\n" * 10)
    run_sql(foreign, "CREATE TABLE events (name)")
    with BlockingStore(f"sqlite:///{newer}"):
        run_sql(newer, "PRAGMA user_version = 99")
    for file, cause in ((text, "not a database"), (foreign, "another program's"), (newer, "newer release")):
        before = file.read_bytes()
        with pytest.raises(UserError, match=cause):
            open_store(f"sqlite:///{file}")
        assert file.read_bytes() == before
    with pytest.raises(UserError, match="folder exists"):
        open_store(f"sqlite:///{tmp_path}/missing/penchant.db")
