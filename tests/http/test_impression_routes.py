"""Impressions, timestamps, merges and deletions over HTTP, and their way into a dump and back."""

import asyncio
import csv
import time

import pytest

from penchant.cli.dumping import dump_files
from penchant.cli.ingesting import ingest_files
from penchant.files import Layout
from penchant.records.feedback import DAY, MINUTE
from penchant.records.history import Event, Impression
from penchant.stores import StoreOptions, open_store
from penchant_train.data.loading import Sources, load_dataset
from support.apps import make_app, running
from support.bundles import publish_random
from support.servers import eventually
from support.stores import BlockingStore

NOON = 1_772_366_400_000


@pytest.fixture
def server(models, store_url, tmp_path):
    with running(make_app(models, tmp_path, store=store_url, store_timeout=20, queue_timeout=20)) as server:
        yield server


@pytest.fixture
def store(store_url):
    with BlockingStore(store_url) as store:
        yield store


def show(server, user_id, items, timestamp=NOON, **fields):
    page = {"user_id": user_id, "items": items, "timestamp": timestamp, **fields}
    assert server.post("/v1/impressions", impressions=[page]) == {"accepted": 1}


def click(server, user_id, item_id, timestamp, behavior=None):
    event = {"user_id": user_id, "item_id": item_id, "timestamp": timestamp, "behavior": behavior}
    server.post("/v1/events", events=[event])


def dump(url, path, since=None, **options):
    dump_files(open_store(url, StoreOptions(timeout=20, **options)), path, None, since)
    return path


def ingest(url, path, context=(), **options):
    asyncio.run(
        ingest_files(open_store(url, StoreOptions(timeout=20, **options)), [path], [], Layout(), context)
    )


def rows_of(path, *columns):
    with path.open(newline="") as file:
        return [tuple(row[name] for name in columns) for row in csv.DictReader(file)]


def test_a_wrong_impression_is_named_and_nothing_is_stored(server, store):
    good = {"user_id": "u", "items": ["a", "b"]}
    for change, status, field in (
        ({"scores": [0.5]}, 422, "impressions[1].scores"),
        ({"scores": [0.5, 2]}, 422, "impressions[1].scores"),
        ({"items": ["a", ""]}, 422, "impressions[1].items"),
        ({"timestamp": time.time() + 3 * 86400}, 422, "impressions[1].timestamp"),
        ({"model": "a\0"}, 422, "impressions[1].model"),
        ({"items": ["a"] * 9999}, 413, "--max-events"),
    ):
        reply = server.http.post("/v1/impressions", json={"impressions": [good, good | change]})
        assert (reply.status_code, field in reply.json()["error"]) == (status, True), reply.text
    assert server.post("/v1/impressions", impressions=[]) == {"accepted": 0}
    show(server, "u", [])
    assert store.impressions() == []


def test_a_recorded_ranking_is_stored_once_and_its_click_is_counted(server, store):
    names = ("penchant_shown_items_total", "penchant_clicks_total")
    before = [server.metric(name, model="dien") for name in names]
    first, _ = (server.post("/v1/rank", user_id="u", k=3, record=True, timestamp=NOON) for _ in range(2))
    page = Impression(
        "u", NOON, first["items"], None, first["scores"], None, first["request_id"], "dien", 1, 1.0
    )
    assert [each._replace(request_hash=None) for each in store.impressions()] == [page]
    assert store.activity("u", 9, 9)[1].shown == first["items"]
    for behavior in ("click", "click", "buy"):
        click(server, "u", first["items"][0], NOON + 5, behavior)
    click(server, "u", first["items"][1], NOON + 31 * MINUTE)
    eventually(lambda: server.metric(names[1], model="dien") > before[1])
    assert [server.metric(name, model="dien") for name in names] == [before[0] + 3, before[1] + 1]


def test_a_retry_gets_the_ranking_that_was_recorded(store, store_url, tmp_path):
    publish_random(tmp_path / "models", signals=True)
    with running(make_app(tmp_path / "models", tmp_path, store=store_url, store_timeout=20)) as server:
        question = {"user_id": "u", "k": 3, "record": True, "timestamp": NOON}
        first = server.post("/v1/rank", **question)
        click(server, "u", first["items"][0], NOON - 1)  # so that a new ranking would differ
        again = server.post("/v1/rank", **question)
        assert (again["items"], again["scores"]) == (first["items"], first["scores"])
        assert len(store.impressions()) == 1
        beside = server.post("/v1/rank", **question, exclude=first["items"])  # another list on that page
        assert sorted(store.activity("u", 9, 9)[1].shown) == sorted(first["items"] + beside["items"])


def test_recording_needs_a_full_key(models, tmp_path):
    with running(make_app(models, tmp_path, {"PENCHANT_SCORING_KEYS": "weak"})) as server:
        server.http.headers["authorization"] = "Bearer weak"
        statuses = [
            server.http.post("/v1/rank", json={"user_id": "u", "record": r}).status_code
            for r in (False, True)
        ]
        assert statuses == [200, 403]
        assert server.http.post("/v1/impressions", json={"impressions": []}).status_code == 403


def test_a_split_key_keeps_the_arm_across_a_login(models, tmp_path):
    with running(make_app(models, tmp_path, split="dien=1,rtcn=1")) as server:
        before = [server.post("/v1/rank", user_id=f"session{n}")["model"] for n in range(20)]
        after = [server.post("/v1/rank", user_id="u", split_key=f"session{n}")["model"] for n in range(20)]
    assert before == after and len(set(before)) == 2


def test_a_detailed_history_scores_as_the_stored_one(tmp_path):
    publish_random(tmp_path / "models", signals=True)
    entries = [
        {"item_id": f"i{n % 4}", "timestamp": NOON + n // 2 * MINUTE, "behavior": "Buy"} for n in range(9)
    ]
    with running(make_app(tmp_path / "models", tmp_path)) as server:
        server.post("/v1/events", events=[{"user_id": "u", **entry} for entry in entries])
        question = {"user_id": "u", "candidates": ["i1", "i7"], "timestamp": NOON + DAY}
        stored = server.post("/v1/score", **question)["scores"]
        assert server.post("/v1/score", **question, history=entries[::-1])["scores"] == stored
        assert (
            server.post("/v1/score", **question, history=[e["item_id"] for e in entries])["scores"] != stored
        )
        assert server.post("/v1/score", **question | {"timestamp": NOON + 9 * DAY})["scores"] != stored
        model = server.http.app.state.service.registry.serving["dien"].model
        assert model.score("u", ["i1", "i7"], history=entries, timestamp=NOON + DAY) == pytest.approx(stored)
        refusal = server.http.post("/v1/score", json=question | {"history": ["a", {"item": "b"}]})
        assert refusal.status_code == 422 and "history: at position 1" in refusal.json()["error"]


def test_a_merge_moves_everything_and_is_safe_to_repeat(server, store):
    events = [Event("session", NOON + n, f"i{n}") for n in range(2500)]
    store.add([*events, Event("a/b", NOON, "i0")], [Impression("session", NOON, ["i0"], model="dien")])
    for _ in range(2):
        assert server.post("/v1/users/a%2Fb/merge", **{"from": "session"}) == {
            "merged": "session",
            "into": "a/b",
        }
        assert store.everything() == [event._replace(user_id="a/b") for event in events]
        assert store.impressions() == [Impression("a/b", NOON, ["i0"], model="dien")]
        assert [store.activity(user, 1, 9)[1].shown for user in ("session", "a/b")] == [[], ["i0"]]
    refusal = server.http.post("/v1/users/7/merge", json={"from": 7})
    assert refusal.status_code == 422 and refusal.json()["error"].startswith("from:")


def test_a_deletion_lasts(server, store, store_url, tmp_path):
    def scores(user_id):
        return server.post("/v1/score", user_id=user_id, candidates=["i1"], model="rtcn", history=[])[
            "scores"
        ]

    for user_id in ("u1", "u2"):
        show(server, user_id, ["a", "b"])
        click(server, user_id, "a", NOON + 1)
    old = dump(store_url, tmp_path / "old.csv")
    assert scores("u1") != scores("stranger")
    server.http.delete("/v1/users/u1")
    assert scores("u1") == scores("stranger") != scores("u2")

    new = dump(store_url, tmp_path / "new.csv")
    assert "u1" not in new.read_text() and "u1" not in "".join(store.deletions(0))
    for namespace, files in (("default", [old]), ("restored", [new, old, new]), ("in_order", [old, new])):
        for file in files:
            ingest(store_url, file, namespace=namespace)
        with BlockingStore(store_url, namespace=namespace) as copy:
            assert {row.user_id for row in (*copy.everything(), *copy.impressions())} == {"u2"}
            assert len(copy.deletions(0)) == 1
    click(server, "u1", "a", NOON + 1)
    click(server, "u1", "later", time.time() + 1)
    assert [event.item_id for event in store.events("u1")] == ["later"]
    for file in (old, dump(store_url, tmp_path / "newest.csv")):
        ingest(store_url, file, namespace="returned")
    with BlockingStore(store_url, namespace="returned") as copy:
        assert (copy.everything(), copy.impressions()) == (store.everything(), store.impressions())


def test_a_dump_joins_clicks_to_their_impressions(server, store_url, tmp_path):
    click(server, "u", "a", NOON + 10 * MINUTE + 7, "click")  # before its impression arrives
    show(server, "u", ["b", "a", "b"], context={"Page Size": 2.0, "model": "phone"})
    show(server, "u", ["a", "c"], NOON + 10 * MINUTE, scores=[0.25, 0.125], model="dien", version=3)
    show(server, "u", ["a", "c"], NOON + 10 * MINUTE, scores=[0.25, 0.125], model="dien", version=3)
    click(server, "u", "a", NOON + 11 * MINUTE, "buy")
    click(server, "u", "b", NOON + 31 * MINUTE, "click")
    show(server, "u", ["d"], now := int(time.time() * 1000))
    click(server, "u", "d", now + 1, "click")
    path = dump(store_url, tmp_path / "log.csv")
    assert rows_of(
        path, "item_id", "label", "position", "page_size", "context_model", "score", "penchant_dump"
    ) == [
        ("b", "0", "0", "2", "phone", "", "impression"),
        ("a", "0", "1", "2", "phone", "", "impression"),
        ("b", "0", "2", "2", "phone", "", "impression"),
        ("a", "1", "0", "", "", "0.25", "impression"),
        ("c", "0", "1", "", "", "0.125", "impression"),
        ("a", "", "", "", "", "", "follow_up"),
        ("b", "", "", "", "", "", "event"),
        ("d", "1", "0", "", "", "", "young"),
    ]
    assert len(rows_of(dump(store_url, tmp_path / "late.csv", "2026-03-01T12:11:00Z"), "label")) == 3
    assert ("b", "1") in rows_of(
        dump(store_url, tmp_path / "long.csv", feedback={"attribution_minutes": 31}), "item_id", "label"
    )

    for choice in ({}, {"target": "buy"}, {"behaviors": ("buy",)}):
        log = load_dataset(Sources(path, **choice))
        assert log.clicked[log.is_target].tolist().count(True) == 1 and log.is_target.sum() == 5
        assert log.timestamp[log.clicked].tolist() == [NOON + 10 * MINUTE]
        assert not (log.end - log.start)[log.is_target].any()
    times = [NOON + 10 * MINUTE + 7, NOON + 11 * MINUTE, NOON + 31 * MINUTE, now + 1]
    log = load_dataset(Sources(path))
    assert log.timestamp[log.in_history].tolist() == times


@pytest.mark.parametrize("name", ["log.csv", "log.tsv.gz", "log.jsonl", "log.parquet"])
def test_a_dump_with_impressions_restores_exactly(store, store_url, tmp_path, name):
    odd = ["007", "17850.0", " a", 'say "hi",\r\n', "NULL", "😀", "=1+1", "'=1+1", "''@a", "'a", "-1.5"]
    context = {"hour": "07", "it's": "1,5", "userid": "x", "context_score": "NA", "tags": "a|b", "q": "+x"}
    pages = [
        Impression(user, NOON, odd, None, [0.1 + 0.2] * len(odd), context, "r,1", "dien", 2, 0.1)
        for user in odd
    ]
    pages += [Impression("u", 5, ["b", "a"], [3, None]), Impression("u", int(time.time() * 1000), ["a"])]
    events = [
        Event(user, NOON + at, user, kind) for user in odd for at, kind in ((-1, ""), (7, ""), (7, "buy"))
    ]
    store.add(events, pages)
    store.run(store.counting().users.delete("gone"))
    path = dump(store_url, tmp_path / name)
    for _ in range(2):
        ingest(store_url, path, namespace="copy")
    with BlockingStore(store_url, namespace="copy") as copy:
        assert (copy.everything(), copy.deletions(0)) == (sorted(events), store.deletions(0))
        assert copy.impressions() == store.impressions() and len(copy.impressions()) == len(pages)


def test_a_dumps_cells_are_no_formulas(server, store_url, tmp_path):
    show(server, "=u", ["@i"], context={"query": " =1+1", "shift": -1.5}, model="-m()", request_id="+r")
    click(server, "=u", "@i", NOON, "=b")
    columns = "user_id", "item_id", "behavior", "query", "model", "request_id", "shift"
    [row] = rows_of(dump(store_url, tmp_path / "log.csv"), *columns)
    assert [cell[0] for cell in row[:-1]] == ["'"] * 6 and row[-1] == "-1.5"


def test_ingest_keeps_only_the_named_context(store, store_url, tmp_path):
    log = tmp_path / "log.csv"
    rows = [f"u,{item},{NOON},{label},{place},phone,secret" for item, label, place in ("a01", "b10")]
    log.write_text("\n".join(["user_id,item_id,timestamp,label,position,device,email", *rows]))
    ingest(store_url, log, ["Device:categorical"])
    assert store.impressions() == [Impression("u", NOON, ["b", "a"], context={"device": "phone"})]
    assert store.everything() == [Event("u", NOON, "b")]
    log.write_text(f"user_id,item_id,timestamp,label\nv,a,{NOON},1")
    ingest(store_url, log)
    assert len(store.impressions()) == 1


def test_impressions_have_a_retention_of_their_own(store, store_url):
    now = int(time.time() * 1000)
    store.add([Event("u", now - 9 * DAY, "a")], [Impression("u", now - days * DAY, ["a"]) for days in (1, 3)])
    with BlockingStore(store_url, keep_impressions_days=2) as keeping:
        keeping.add([], [Impression("v", now - 3 * DAY, ["a"])])
        keeping.expire()
    assert store.impressions() == [Impression("u", now - DAY, ["a"])] and len(store.everything()) == 1
    assert store.activity("u", 9, 9)[1].shown_times == [now - DAY]


def test_a_showing_that_is_sent_twice_is_read_once(store):
    first = Impression("u", NOON, ["a", "b"], model="dien")
    named = Impression("u", NOON + 1, ["a"], request_id="r")
    store.add([], [first, named, Impression("u", NOON, ["b"], [1]), named._replace(timestamp=NOON + 5000)])
    _, activity = store.activity("u", 9, 9)
    assert sorted(zip(activity.shown_times, activity.shown, strict=True)) == [
        (NOON, "a"),
        (NOON, "b"),
        (NOON + 1, "a"),
    ]
