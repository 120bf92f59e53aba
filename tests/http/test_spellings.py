"""Prices and behaviours mean the same however a file, a request or an older store spells them."""

import sqlite3
from contextlib import closing

import pytest

from penchant import Model
from penchant.records.history import Event, HistoryRule, Item
from penchant.stores.sqlite.schema import APPLICATION_ID, MIGRATIONS
from penchant_train.data.loading import Sources
from penchant_train.training.pipeline import train
from support.apps import make_app, running
from support.stores import BlockingStore


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A model that reads prices and purchases, from files that spell them as people do."""
    folder = tmp_path_factory.mktemp("shop")
    kinds = ("Buy", "buy", "BUY", "view")
    events = (f"u{n % 30},i{n * 7 % 41},{n},{kinds[n % 4]}\n" for n in range(600))
    (folder / "log.csv").write_text("user_id,item_id,timestamp,behavior\n" + "".join(events))
    prices = (f'i{n},"${50 * n + 0.5:,.2f}"\n' for n in range(41))
    (folder / "items.csv").write_text("item_id,price\n" + "".join(prices))
    sources = Sources(folder / "log.csv", folder / "items.csv", behaviors=("Buy",), item_features=["price"])
    train(sources, "lr", folder / "models", None, "cpu", epochs=1)
    return folder / "models"


def test_a_written_price_scores_like_a_plain_one(shop):
    model = Model.load(shop / "lr", engine="onnx")
    assert model.manifest.item_features[0].knots[-1] > 1900
    prices = [1299.5, "$1,299.50", "1.299,5 €", None, "-", 20]
    model.update_items(Item(f"new{at}", {"price": price}) for at, price in enumerate(prices))
    scores = model.score("u1", [f"new{at}" for at in range(6)]).tolist()
    assert scores[0] == scores[1] == scores[2] != scores[3] == scores[4] != scores[5] != scores[0]


def test_requests(shop, tmp_path):
    with running(make_app(shop, tmp_path, engine="onnx")) as server:
        for price, status in (("12,50", 200), ("9.992", 200), (None, 200), ("1,299", 422), ("call us", 422)):
            reply = server.http.post("/v1/items", json={"items": [{"item_id": "a", "Price": price}]})
            assert reply.status_code == status
            assert status == 200 or f"items[0].price: {price!r}" in reply.json()["error"]

        before = server.metric("penchant_unread_events_total")
        kinds = ("Buy", "buy", "bought", None)
        events = [{"user_id": "u", "item_id": "i1", "timestamp": 5, "behavior": kind} for kind in kinds]
        server.post("/v1/events", events=events)
        stored = server.http.get("/v1/users/u/history").json()["events"]
        assert [event.get("behavior") for event in stored] == [None, "bought", "buy"]
        assert server.metric("penchant_unread_events_total") - before == 1


OLD = [Event("u", time, f"i{time}", kind) for time, kind in enumerate(["Buy", "View", "Köp", "BUY", "Buy"])]


def check_old_history(url):
    lowered = [event._replace(behavior=event.behavior.lower()) for event in OLD]
    with BlockingStore(url) as store:
        for _ in range(2):
            assert store.history("u", HistoryRule(4, ("Buy", "KÖP"))) == ["i0", "i2", "i3", "i4"]
            assert store.history("u", HistoryRule(3)) == ["i2", "i3", "i4"]
            assert store.events("u") == lowered
            store.add(lowered)  # as when the same file is ingested again


def test_capitals_in_an_older_sqlite_file(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db, db:
        db.executescript(
            f"{MIGRATIONS[0]}; PRAGMA user_version = 1; PRAGMA application_id = {APPLICATION_ID}"
        )
        db.executemany("INSERT INTO events VALUES ('default', ?, ?, ?, ?)", [event[:4] for event in OLD])
    check_old_history(f"sqlite:///{tmp_path}/old.db")


def test_capitals_in_redis(redis_url, shared_redis):
    members = {f"{item}\0{kind}\0{time}": time for _, time, item, kind, *_ in OLD}
    shared_redis.client.zadd("penchant:v1:default:user:u", members)
    check_old_history(redis_url)
