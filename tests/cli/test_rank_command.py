"""`penchant rank`."""

import csv
import json
import subprocess
import time

import duckdb
import pytest

from penchant.records.history import Event, Item
from support.apps import make_app, running
from support.bundles import publish_random
from support.datasets import write_csv
from support.servers import PENCHANT, environment, flags
from support.stores import BlockingStore

FORMULAS = ["=1+1", "+a", "-a", "@a", " =a", "\ta"]


def run_rank(folder, **settings):
    command = [*PENCHANT, "rank", *flags(engine="onnx", **settings)]
    done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=180)
    assert "Traceback" not in done.stderr
    return done


def test_it_writes_the_lists_of_the_server_for_every_stored_user(store_url, tmp_path):
    publish_random(tmp_path / "models", signals=True)
    users, long_ago = sorted(f"u{user}" for user in range(230)), round(time.time() - 1e8) * 1000
    with BlockingStore(store_url) as store:
        store.add(
            [
                Event(user, long_ago + step, f"i{at * step % 200}")
                for at, user in enumerate(users)
                for step in (1, 7)
            ]
        )
        store.put_items([Item("new", {"category": "c1"}), *(Item.deletion(f"i{at}") for at in range(100))])
    done = run_rank(tmp_path, models="models", store=store_url, k=3, workers=2, out="mail.parquet")
    assert done.stdout == "wrote 690 rows for 230 users to mail.parquet\n"
    rows = duckdb.read_parquet(str(tmp_path / "mail.parquet")).fetchall()
    assert [row[:2] for row in rows] == [(user, rank) for user in users for rank in (1, 2, 3)]
    with running(make_app(tmp_path / "models", tmp_path, store=store_url, engine="onnx")) as server:
        replies = [server.post("/v1/rank", user_id=user, k=3) for user in users]
    assert [row[2] for row in rows] == [item for reply in replies for item in reply["items"]]
    assert [row[3] for row in rows] == pytest.approx(
        [s for reply in replies for s in reply["scores"]], abs=1e-5
    )


def test_given_users_get_a_csv_that_a_spreadsheet_will_not_run(models, tmp_path):
    store_url = f"sqlite:///{tmp_path}/penchant.db"
    with BlockingStore(store_url) as store:
        store.put_items([Item(item, {}) for item in (*FORMULAS, "-5", 'a,"b"\nc')])
        store.add([Event("=cmd()", 1000, "unknown")])
    write_csv(tmp_path / "users.csv", [["=cmd()"], ["=cmd()"]], ["Customer"])
    asked = {
        "users": "users.csv",
        "column": "user_id=Customer",
        "model": "rtcn",
        "k": 999,
        "precision": "fast",
    }
    assert run_rank(tmp_path, models=models, store=store_url, out="mail.csv", **asked).returncode == 0
    with (tmp_path / "mail.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["user_id", "rank", "item_id", "score"]
    assert len(rows) == 208 and {row["user_id"] for row in rows} == {"'=cmd()"}
    odd = {row["item_id"] for row in rows if not row["item_id"].startswith("i")}
    assert odd == {*(f"'{item}" for item in FORMULAS), "-5", 'a,"b"\nc'}


def test_a_request_shapes_and_records_every_list_and_unknown_users_are_counted(models, tmp_path):
    store_url = f"sqlite:///{tmp_path}/penchant.db"
    write_csv(tmp_path / "users.csv", [["a"], ["b"], ["new"]], ["user_id"])
    request = {
        "filter": {"category": {"not": "C0"}},
        "cap": {"category": 1},
        "pin": {"i1": 2},
        "record": True,
    }
    asked = {"users": "users.csv", "model": "rtcn", "request": json.dumps(request | {"timestamp": 5000})}
    with BlockingStore(store_url) as store:
        store.add([Event("a", 1000, "i1"), Event("b", 1000, "i2")])
        for _ in range(2):
            done = run_rank(tmp_path, models=models, store=store_url, out="mail.parquet", **asked)
            assert "no events for 1 of 3 users, such as 'new'" in " ".join(done.stderr.split())
        pages = sorted(store.impressions())
    rows = duckdb.read_parquet(str(tmp_path / "mail.parquet")).fetchall()
    assert [(row[0], row[2]) for row in rows] == [
        (page.user_id, item) for page in pages for item in page.items
    ]
    assert [sorted(int(item[1:]) % 5 for item in page.items) for page in pages] == [[1, 2, 3, 4]] * 3
    assert {page.items[2] for page in pages} == {"i1"}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({}, "holds no users"),
        ({"users": "users.csv"}, "no events for 1 of 1 user, such as 'u1'"),
        ({"request": '{"cap": {"brand": 0}}'}, "--request: cap.brand: "),
        ({"request": '{"user_id": "u1"}'}, "--request: expected a JSON object"),
        ({"users": "users.csv", "request": '{"history": []}', "model": "din"}, "The models are: dien, rtcn"),
        ({"users": "users.csv", "request": '{"history": [], "pin": {"typo": 0}}'}, "pins 'typo'"),
        ({"users": "users.csv", "out": "users.csv"}, "would replace"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_old_file(models, tmp_path, wrong, message):
    write_csv(tmp_path / "users.csv", [["u1"]], ["user_id"])
    (tmp_path / "mail.csv").write_text("old")
    done = run_rank(tmp_path, **{"models": models, "out": "mail.csv"} | wrong)
    assert done.returncode == 2 and message in done.stderr
    assert (tmp_path / "mail.csv").read_text() == "old"
