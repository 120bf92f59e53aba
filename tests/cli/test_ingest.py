"""`penchant ingest` and `penchant dump`, on both stores."""

import gzip
import subprocess
import sys
from datetime import date, timedelta

import pytest

from penchant.cli import main
from penchant.files import batches, connect, read_items
from penchant.files.dumps.catalogue import write_catalogue
from penchant.records.history import Event, Item
from support.redis_groups import cluster
from support.stores import BlockingStore

SECOND = 1000
NOON = 1_772_366_400  # 2026-03-01, in seconds


@pytest.fixture
def penchant(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, in a folder of its own, and gives its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["penchant", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def store(store_url, monkeypatch):
    monkeypatch.setenv("PENCHANT_STORE", store_url)
    with BlockingStore(store_url) as store:
        yield store


def write(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def test_only_clicks_are_stored_and_a_second_run_changes_nothing(penchant, store, tmp_path):
    log = write(
        tmp_path / "log.csv",
        "Customer,item_id,timestamp,behavior,label,device",
        f"007,hat,{NOON},buy,1,phone",
        f"007,hat,{NOON},buy,1,tablet",
        f"007,cap,{NOON + 1},,0,phone",
        f",cap,{NOON},,1,phone",
        f"é,☂,{NOON - 1},,1,",
    )
    expected = [Event("007", NOON * SECOND, "hat", "buy"), Event("é", (NOON - 1) * SECOND, "☂")]
    for _ in range(2):
        code, out, err = penchant("ingest", log, "--column", "user_id=Customer", "--no-impressions")
        assert (code, out) == (0, f"ingested 2 events into {store.store.description}\n")
        assert "1 with no user" in err and "1 row with label 0" in err and "3/3" in err
        assert "1 of those read is a repeat" in err and "ignored columns: device" in err
        assert store.everything() == expected
    store.add(expected)  # a posted event and an ingested one are the same event
    assert store.everything() == expected


def test_users_that_span_batches_are_whole_and_trimmed(penchant, store, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "ROWS_PER_BATCH", 1300)
    events = [Event(f"u{n % 3}", (NOON + n * 7 % 4500) * SECOND, f"i{n}") for n in range(4500)]
    rows = (f"{user},{item},{time}" for user, time, item, *_ in events)
    log = write(tmp_path / "log.csv", "user_id,item_id,timestamp", *rows)
    assert penchant("ingest", log)[0] == 0
    assert store.everything() == sorted(events)
    assert penchant("ingest", log, "--keep-events", 2)[0] == 0
    assert store.everything() == sorted(sorted(events, key=lambda event: event.timestamp)[-6:])


@pytest.mark.slow
def test_a_log_spreads_over_a_cluster(penchant, tmp_path):
    users = [f"é{n}" for n in range(50)] + ["{tag}", "a{}"]
    log = write(tmp_path / "log.csv", "user_id,item_id,timestamp", *(f"{user},a,{NOON}" for user in users))
    with cluster(tmp_path) as servers, BlockingStore(servers.url) as store:
        assert penchant("ingest", log, "--store", servers.url, "--keep-events", 5)[0] == 0
        assert store.everything() == sorted(Event(user, NOON * SECOND, "a") for user in users)


def test_ingested_users_get_the_idle_limit(penchant, redis_url, shared_redis, tmp_path):
    log = write(tmp_path / "log.csv", "user_id,item_id,timestamp", f"u,a,{NOON}")
    penchant("ingest", log, "--store", redis_url, "--expire-idle-days", 2)
    assert shared_redis.client.ttl("penchant:v1:default:user:u") == pytest.approx(2 * 86400, abs=60)


def test_items_merge_into_the_live_catalogue(penchant, store, tmp_path):
    full = write(tmp_path / "full.csv", "item_id,category,price,available", "a,hats,9.5,", "b,caps,,no")
    update = write(
        tmp_path / "update.jsonl", '{"item_id": "a", "available": false}', '{"item_id": "b", "price": 3}'
    )
    bare = write(tmp_path / "bare.csv", "item_id", "c")
    for file in (full, update, bare):
        assert penchant("ingest", "--items", file)[0] == 0
    changed, cursor = store.catch_up()
    assert changed == {
        "a": Item("a", {"category": "hats", "price": "9.5"}, False),
        "b": Item("b", {"category": "caps", "price": "3"}, False),
        "c": Item("c", {}),
    }
    penchant("ingest", "--items", update)
    assert store.catch_up(cursor)[0] == {}


@pytest.mark.parametrize(
    ("last_event", "item_header", "cause"),
    [
        (f"u,b,{date.today() + timedelta(3)}", "item_id", "in the future"),
        (f"u,b,{NOON}", "name", "no item_id column"),
    ],
)
def test_a_fault_in_either_file_stores_nothing(penchant, store, tmp_path, last_event, item_header, cause):
    log = write(tmp_path / "log.csv", "user_id,item_id,timestamp", f"u,a,{NOON}", last_event)
    code, out, err = penchant("ingest", log, "--items", write(tmp_path / "items.csv", item_header, "a"))
    assert (code, out) == (2, "")
    assert cause in err
    assert store.everything() == store.changed_items(None)[0] == []


def test_a_log_with_no_clicks_stores_nothing(penchant, store, tmp_path):
    log = write(tmp_path / "log.csv", "user_id,item_id,timestamp,label", f"u,a,{NOON},0")
    code, out, err = penchant("ingest", log, "--no-impressions")
    assert (code, out) == (2, "") and "every label is 0" in err


@pytest.mark.parametrize("name", ["backup.parquet", "backup.csv.gz", "backup.jsonl"])
def test_a_dump_restores_exactly(penchant, store, store_url, name):
    ids = ["007", "17850.0", " a", 'say "hi",\r\n', "NULL", "😀", "$3"]
    events = [
        Event(id_, time, id_, kind) for id_ in ids for time, kind in ((5, ""), (NOON * SECOND + 1, "pv"))
    ]
    items = {"a": Item("a", {"category": "hats"}, False), "b": Item("b", {"title": "Cap"}, True)}
    store.add(events)
    store.put_items(list(items.values()))
    code, out, _ = penchant("dump", "--out", name, "--items", "items.jsonl")
    assert (code, out) == (0, f"wrote 14 events to {name}\nwrote 2 items to items.jsonl\n")
    assert penchant("ingest", name, "--items", "items.jsonl", "--namespace", "copy")[0] == 0
    with BlockingStore(store_url, namespace="copy") as copy:
        assert copy.everything() == sorted(events)
        assert copy.catch_up()[0] == items


def test_a_dumped_catalogue_restores_exactly(penchant, store, store_url, tmp_path):
    odd = {"itemId": "x", "Item ID": "y", "penchant_dump": 2, "tags": ["a|b", ""], "price": 1.5, "new": True}
    items = [Item("a", odd, False), Item(" 1.0", {"category": None, "title": ""}), Item("c", {}, True)]
    items += [Item(f"i{n}", {f"name {n} {m}": m for m in range(250)}) for n in range(9)]
    store.add([Event("u", 1, "a")])
    store.put_items(items)
    assert penchant("dump", "--out", "events.csv", "--items", "items.jsonl")[0] == 0
    (tmp_path / "items.jsonl.gz").write_bytes(gzip.compress((tmp_path / "items.jsonl").read_bytes()))
    for name in ("items.jsonl", "items.jsonl.gz"):
        assert penchant("ingest", "--items", name, "--namespace", name)[0] == 0
        with BlockingStore(store_url, namespace=name) as copy:
            assert list(copy.catch_up()[0].values()) == items

    (tmp_path / "cut.jsonl").write_bytes((tmp_path / "items.jsonl").read_bytes()[:-9])
    code, _, err = penchant("ingest", "--items", "cut.jsonl", "--namespace", "cut")
    with BlockingStore(store_url, namespace="cut") as cut:
        assert (code, "line 12" in err, cut.catch_up()[0]) == (2, True, {})


def test_a_deleted_item_stays_deleted_until_a_row_makes_it_available(penchant, store, tmp_path):
    store.put_items(list(map(Item.deletion, "ab")))
    items = write(tmp_path / "items.csv", "item_id,price,available", "a,3,", "b,4,true", "c,5,")
    out = penchant("ingest", "--items", items)[1]
    assert "ingested 2 items" in out and "passed over 1 deleted item" in out
    assert store.item("a").is_deletion and store.item("b").available


def test_an_item_with_too_many_attributes_says_what_was_stored(penchant, store, tmp_path):
    store.put_items([Item("full", {f"a{n}": n for n in range(256)})])
    items = write(tmp_path / "items.csv", "item_id,brand", *(f"a{n},x" for n in range(200)), "full,x")
    code, _, err = penchant("ingest", "--items", items)
    assert (code, "first 200 items" in " ".join(err.split()), len(store.catch_up()[0])) == (2, True, 201)


def test_training_reads_a_dumped_catalogue(tmp_path):
    path = tmp_path / "items.jsonl"
    write_catalogue(path, [Item("a", {"category": "hats"}, False), Item("b", {"category": None})])
    with connect() as db:
        rows = db.execute(f"SELECT item_id, category, available FROM {read_items(db, path).name}").fetchall()
    assert rows == [("a", "hats", "false"), ("b", None, None)]


def test_an_empty_store_never_replaces_a_backup(penchant, store, tmp_path):
    backup = write(tmp_path / "backup.csv", "precious")
    code, _, err = penchant("dump", "--out", backup, "--namespace", "misspelt")
    assert (code, backup.read_text()) == (2, "precious\n")
    assert "namespace misspelt holds no events" in err


def test_mistakes_in_the_command(penchant):
    for arguments, cause in (
        (["ingest"], "nothing to ingest"),
        (["ingest", "missing.csv"], "missing.csv"),
        (["ingest", "log.csv", "--store", "shop.db"], "must be a URL"),
        (["dump", "--out", "a.jsonl", "--items", "a.jsonl"], "a file of its own"),
    ):
        code, _, err = penchant(*arguments)
        assert code == 2 and cause in err


@pytest.mark.parametrize("command", [["ingest", "log.csv"], ["dump", "--out", "backup.csv"]], ids=str)
def test_an_unreachable_store_exits_1_with_one_line(redis_server, tmp_path, command):
    redis_server.kill()
    url = f"redis://:secret@{redis_server.address}"
    result = subprocess.run(
        [sys.executable, "-m", "penchant", *command, "--store", url],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    [message] = result.stderr.splitlines()
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "is unavailable" in message and "secret" not in message
