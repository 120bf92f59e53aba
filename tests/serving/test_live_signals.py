"""The signals that a server measures from its store are those that training measured from the log."""

import asyncio
import time
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

from penchant.cli.dumping import dump_files
from penchant.cli.ingesting import ingest_files
from penchant.errors import StoreUnavailable
from penchant.files import Layout
from penchant.records.feedback import DAY, HOUR, MINUTE, FeedbackRule
from penchant.records.history import Event, Impression, Item
from penchant.serving.refusals import Refusal
from penchant.serving.request import Caller, ScoringRequest
from penchant.signals import IMPRESSION_WINDOW
from penchant.signals.counters import CLICKED, EVENTS, FIRST, OVERALL, SHOWN, SPANS
from penchant.signals.units import AT, NAMES
from penchant.stores import StoreOptions, open_store
from penchant.stores.ledger import Commit, share_of
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.data.signals import SignalLog
from penchant_train.evaluation.replay import Timeline, Visit
from penchant_train.export.publishing import export
from penchant_train.models.random_weights import random_scorer
from support.datasets import write_csv
from support.redis_groups import cluster
from support.servers import Server, eventually
from support.stores import BlockingStore
from support.workers import Worker, starting

START = 1_772_366_400_000
ITEMS = [f"i{number}" for number in range(12)]
SLOW = SPANS - 1  # the longest half-life


@pytest.fixture(scope="module")
def scorer():
    scorer = random_scorer(items=len(ITEMS), signals=True)
    scorer.card.history = replace(scorer.card.history, impressions=IMPRESSION_WINDOW)
    scorer.card.signals.base_rate, scorer.card.feedback = 0.2, FeedbackRule()
    return scorer


@pytest.fixture(scope="module")
def signal_models(scorer, tmp_path_factory):
    export(scorer, folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture
def start(signal_models):
    with starting(signal_models, (*ITEMS, OVERALL)) as start:
        yield start


def random_log(seed, pages=150):
    """With ties, repeats past the cap, clicks at and past the window's end, and events out of nowhere."""
    random, rows, now = np.random.default_rng(seed), [], START
    for _ in range(pages):
        now += int(random.choice([0, 5000, 5 * MINUTE, 3 * HOUR, DAY], p=[0.3, 0.2, 0.3, 0.15, 0.05]))
        user_id, items = (
            f"{{u}}{random.integers(2)}" if random.random() < 0.3 else f"u{random.integers(4)}",
            random.choice(ITEMS, 3, replace=False).tolist(),
        )
        rows.append(Impression(user_id, now, items))
        for item_id in [*items, str(random.choice(ITEMS))]:
            for behavior in ("click", "buy")[: random.choice(3, p=[0.7, 0.2, 0.1])]:
                delay = int(random.choice([0, 1, 1000, 30 * MINUTE, 30 * MINUTE + 1]))
                rows.append(Event(user_id, now + delay, item_id, behavior))
    return sorted(rows, key=lambda row: row.timestamp)


def replay_equals_training(url, start, scorer, tmp_path):
    random, workers, served = np.random.default_rng(1), [start(url), start(url)], {}
    log, waiting = random_log(0), []
    for timestamp, tied in groupby(log, lambda row: row.timestamp):
        tied = list(tied)
        if pages := [row for row in tied if isinstance(row, Impression)]:
            # All that came before arrives now: in any order, at either worker, and some of it twice.
            for at in random.permutation(len(waiting)).tolist() + list(range(0, len(waiting), 3)):
                workers[random.integers(2)].write(waiting[at])
            waiting.clear()
            workers[0].exchange()
            for page in pages:
                for item_id, signals in zip(
                    page.items, workers[0].signals(page.user_id, page.items, timestamp), strict=True
                ):
                    served[page.user_id, timestamp, item_id] = signals
        waiting += tied
    for row in waiting:
        workers[0].write(row)

    dump_files(open_store(url), tmp_path / "log.csv", None, None)
    categories = [(item_id, f"c{number % 5}") for number, item_id in enumerate(ITEMS)]
    dataset = load_dataset(
        Sources(tmp_path / "log.csv", write_csv(tmp_path / "items.csv", categories, ("item_id", "category")))
    )
    rows = scorer.items.vocabulary.rows(
        [""] * (dataset.items.vocabulary.size - len(ITEMS)) + dataset.items.vocabulary.ids
    )
    training = SignalLog(dataset, scorer.card, scorer.categories[rows])
    training.settings = scorer.card.signals
    targets = np.flatnonzero(dataset.is_target)
    expected = training.signals(targets, dataset.item[targets, None].astype(np.int64))[:, 0]
    keys = [
        (
            dataset.users.vocabulary.id_at(dataset.user[at]),
            dataset.timestamp[at],
            dataset.items.vocabulary.id_at(dataset.item[at]),
        )
        for at in targets
    ]
    counts = slice(AT.audience_lift)  # the audience depends on the order of arrival
    assert set(keys) == set(served) and np.isfinite(expected[:, counts]).any(0).all()
    np.testing.assert_allclose([served[key][counts] for key in keys], expected[:, counts], atol=2e-5)

    for worker in (*workers, workers[0]):
        worker.exchange()
    live = workers[0].records()
    np.testing.assert_allclose(start(url).records(), live, atol=1e-9)
    with BlockingStore(url) as store:
        assert store.run(store.counting().recount()) == len(ITEMS)
    workers[1].exchange()
    np.testing.assert_allclose(workers[1].records()[:, SHOWN:], live[:, SHOWN:], atol=1e-6)
    assert (workers[1].records()[:, FIRST] == live[:, FIRST]).all()


def test_served_signals_equal_those_of_training(store_url, start, scorer, tmp_path):
    replay_equals_training(store_url, start, scorer, tmp_path)


@pytest.mark.slow
def test_and_so_they_do_on_a_cluster(start, scorer, tmp_path):
    with cluster(tmp_path) as servers:
        replay_equals_training(servers.url, start, scorer, tmp_path)


def test_of_a_page_longer_than_the_window_a_server_reads_what_training_does(start, store_url, tmp_path):
    worker, items = start(store_url), [f"i{number}" for number in range(IMPRESSION_WINDOW + 44)]
    for row in (Impression("u", START, items), Event("u", START, "i0")):
        worker.write(row)
    dump_files(open_store(store_url), tmp_path / "log.csv", None, None)
    timeline = Timeline(log := load_dataset(Sources(tmp_path / "log.csv")), log.in_history)
    trained = timeline.items(timeline.shown.before(Visit("u", START + 1, {}), IMPRESSION_WINDOW))
    served = worker.signals("u", items, START + 1)[:, AT.pair_shown]
    assert set(np.compress(np.isfinite(served), items)) == set(trained) != set(items[-IMPRESSION_WINDOW:])


def test_a_bot_counts_three_times_for_an_item_and_in_full_for_itself(store_url, start):
    worker = start(store_url)
    for second in range(200):
        worker.write(Impression("bot", START + 1000 * second, ["i0"]))
        worker.write(Event("bot", START + 1000 * second + 1, "i0"))
    [record] = worker.records(["i0"])
    assert record[[SHOWN + SLOW, CLICKED + SLOW, EVENTS + SLOW]] == pytest.approx(3, abs=1e-3)
    [own] = worker.signals("bot", ["i0"], START + HOUR)
    assert np.exp(own[[NAMES.index("pair_shown"), NAMES.index("pair_events")]]) == pytest.approx(
        200, rel=1e-4
    )


def test_a_merge_joins_a_click_to_the_sessions_impression(store_url, start):
    worker = start(store_url)
    worker.write(Impression("session", START, ["i0", "i1"]))
    for user_id, item_id in (("account", "i0"), ("account", "i1"), ("session", "i1")):
        worker.write(Event(user_id, START, item_id))
    for _ in range(2):
        worker.run(worker.service.recorder.merge_users("session", "account"))
        assert worker.records(["i0", "i1"])[:, SHOWN:] == pytest.approx(1)


def racing_writes_are_joined(store_url, start):
    async def race(number):
        page, event = Impression(f"u{number}", START, ["i0"]), Event(f"u{number}", START + 1, "i0")
        writes = [first.add_impressions([page]), second.add_events([event], [])]
        writes += [second.add_impressions([page._replace(timestamp=START + 2)])]
        await asyncio.gather(*writes[number % 3 :], *writes[: number % 3])

    workers = start(store_url), start(store_url)
    first, second = (worker.service.recorder for worker in workers)
    for number in range(60):
        workers[0].run(race(number))
    for worker in workers:
        worker.exchange()
    [record] = start(store_url).records(["i0"])
    assert record[[SHOWN, CLICKED, EVENTS]] == pytest.approx([120, 60, 60], abs=0.01)


def test_workers_that_write_an_impression_and_its_click_at_once_join_them(store_url, start):
    racing_writes_are_joined(store_url, start)


@pytest.mark.slow
def test_and_so_do_workers_on_a_cluster(start, tmp_path):
    with cluster(tmp_path) as servers:
        racing_writes_are_joined(servers.url, start)


def test_a_malformed_history_stops_no_recount_and_can_be_deleted(redis_url, shared_redis, start):
    shared_redis.client.zadd("penchant:v1:default:user:bad", {"scarf": 15})
    shared_redis.client.zadd("penchant:v1:default:user:good", {f"i0\0\0{START}": START})
    worker = start(redis_url)
    worker.run(worker.service.recorder.delete_user("bad"))
    assert worker.records(["i0"])[0, EVENTS] == 1 and not shared_redis.client.keys("*bad")


def test_ingest_counts_once_and_mends_an_interrupted_load(store_url, start, tmp_path):
    rows = [
        (f"u{number % 7}", ITEMS[number % 5], START + number * HOUR, number % 3 // 2) for number in range(300)
    ]
    header = ("user_id", "item_id", "timestamp", "label")

    def ingest(rows, namespace="default"):
        store = open_store(store_url, StoreOptions(namespace, timeout=20))
        asyncio.run(ingest_files(store, [write_csv(tmp_path / "log.csv", rows, header)], [], Layout(), ()))

    ingest(rows, "whole")
    expected = start(store_url, namespace="whole").records()
    assert expected[-1, SHOWN + SLOW] > expected[-1, CLICKED + SLOW] > 10
    for part in (rows[100:], rows[:200], rows):
        ingest(part)
    np.testing.assert_allclose(start(store_url).records(), expected, atol=1e-9)

    with BlockingStore(store_url, namespace="cut") as store:
        store.add([Event(user, at, item) for user, item, at, label in rows if label])
    ingest(rows, "cut")
    np.testing.assert_allclose(start(store_url, namespace="cut").records(), expected, atol=1e-9)


@pytest.mark.slow
def test_servers_follow_each_other_and_outlive_a_restart_and_a_swap(store_url, scorer, tmp_path):
    export(scorer, models := tmp_path / "models")
    question = {"user_id": "stranger", "candidates": ["i0", "i1"], "timestamp": START + HOUR}
    events = [{"user_id": f"u{number}", "item_id": "i0", "timestamp": START} for number in range(50)]
    settings = {"store": store_url, "store_timeout": 20, "queue_timeout": 20, "poll_interval": 0.1}

    def scores(server):
        return pytest.approx(server.post("/v1/score", **question)["scores"], abs=1e-6)

    with Server(models, tmp_path, **settings) as first, Server(models, tmp_path, **settings) as second:
        before = scores(first)
        first.post("/v1/events?wait=true", events=events)
        after = first.post("/v1/score", **question)["scores"]
        assert after != before
        eventually(lambda: scores(second) == after)
        export(scorer, models)
        eventually(lambda: second.post("/v1/score", **question)["version"] == 2)
        assert scores(second) == after
        first.post("/v1/events?wait=true", events=[event | {"item_id": "i1"} for event in events[:20]])
        last = first.post("/v1/score", **question)["scores"]
    with Server(models, tmp_path, **settings) as restarted:
        assert scores(restarted) == last != after


@pytest.mark.slow
def test_a_server_takes_over_from_a_killed_one_and_serves_on_from_a_full_redis(
    redis_server, scorer, tmp_path
):
    export(scorer, models := tmp_path / "models")
    settings = {"store": redis_server.url, "store_timeout": 20, "queue_timeout": 20, "poll_interval": 0.1}
    pages = [{"user_id": f"u{number}", "items": ["i0"], "model": "dien"} for number in range(50)]
    with Server(models, tmp_path, **settings) as dying, Server(models, tmp_path, **settings) as server:
        eventually(lambda: len(redis_server.client.keys("*:note:owner-*")) == 2)
        dying.kill()
        server.post("/v1/impressions", impressions=pages)
        eventually(lambda: server.metric("penchant_counting_backlog_seconds") > 0)
        eventually(lambda: server.metric("penchant_shown_items_total") == 50)
        eventually(lambda: server.metric("penchant_counting_backlog_seconds") == 0)

        redis_server.client.config_set("maxmemory", 1)
        assert server.http.post("/v1/impressions", json={"impressions": pages}).status_code == 503
        assert server.metric("penchant_store_write_failures_total") == 1
        eventually(lambda: server.metric("penchant_store_memory_used_ratio") > 1)
        assert [server.http.delete(path).status_code for path in ("/v1/users/u0", "/v1/items/i1")] == [
            200,
            200,
        ]
        export(scorer, models)
        eventually(lambda: server.post("/v1/score", user_id="u", candidates=["i0"])["version"] == 2)


def test_a_wait_that_takes_too_long_says_that_the_write_is_stored(store_url, start, monkeypatch):
    monkeypatch.setattr("penchant.serving.recorder.WAIT_SECONDS", 0.2)
    worker = start(store_url)
    ledger = worker.service.store.ledger
    worker.run(
        ledger.commit(Commit(share_of("u"), worker.run(ledger.pending(share_of("u"))).head, hold_seconds=60))
    )
    worker.write(Event("u", START, "i0"))
    with pytest.raises(Refusal, match="stored, but was not counted"):
        worker.exchange()


def test_a_store_that_was_never_counted_is_counted_at_the_start(store_url, start):
    with BlockingStore(store_url) as store:
        store.add(
            [Event(f"u{number}", START, "i0") for number in range(150)], [Impression("v", START, ["i0"])]
        )
    [record] = start(store_url).records(["i0"])
    assert record[[SHOWN, CLICKED, EVENTS]].tolist() == [1, 0, 150]


def test_a_write_whose_reply_was_lost_counts_at_its_retry(redis_server, start):
    worker = start(redis_server.url, store_timeout=1)
    redis_server.freeze()
    with pytest.raises(StoreUnavailable):
        worker.write(Event("u", START, "i0"))
    redis_server.thaw()
    eventually(lambda: redis_server.client.exists("penchant:v1:default:user:u"))
    for _ in range(2):
        worker.write(Event("u", START, "i0"))
        assert worker.records(["i0"])[0, EVENTS] == 1


def test_a_new_worker_knows_of_a_loss_and_the_store_gets_back_what_was_removed(
    redis_url, shared_redis, start, monkeypatch, tmp_path
):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    old, removed = start(redis_url), [Item("i0", {}, available=False), Item.deletion("i1")]
    old.run(old.service.store.put_items(removed))
    old.run(old.service.recorder.delete_user("gone"))
    old.run(old.service.registry.follow_catalogue())
    shared_redis.client.flushall()
    old.run(old.service.watch_for_loss())

    new = start(redis_url)
    assert new.service.scorer.store_emptied and new.service.recorder.deletions.time_of("gone")
    assert [new.run(new.service.store.item(item.item_id)) for item in removed] == removed
    new.run(new.service.store.mark_loaded())
    new.run(new.service.watch_for_loss())
    assert not new.service.scorer.store_emptied and not list(tmp_path.iterdir())


def test_one_read_serves_a_ranking_and_its_shadow(redis_url, scorer, tmp_path, monkeypatch):
    export(random_scorer(items=len(ITEMS), signals=False), tmp_path, "dien")
    export(scorer, tmp_path, "signals")
    exchanges, offered = [], []
    with asyncio.Runner() as runner:
        worker = Worker(runner, tmp_path, redis_url, ITEMS, shadow="signals")
        worker.write(Impression("u", START, ["i1"]))
        worker.write(Event("u", START, "i0"))
        client, pipeline = worker.service.store._client, worker.service.scorer
        replies = client.replies
        monkeypatch.setattr(client, "replies", lambda *sent: exchanges.append(sent) or replies(*sent))
        monkeypatch.setattr(pipeline._shadow, "offer", lambda *arguments: offered.append(arguments[2]))
        caller = Caller(time.perf_counter())
        result = worker.run(pipeline.answer(ScoringRequest("u", None, k=20, exclude_seen=True), caller))
        caller.afterwards()
        worker.run(worker.service.store.close())
    assert len(exchanges) == 1 and set(result.answer.items) == set(ITEMS[1:])
    assert result.query.activity is None and list(map(list, offered[0].activity)) == [
        [""],
        [START],
        ["i1"],
        [START],
    ]


def test_idle_items_are_forgotten(store_url, start):
    worker = start(store_url)
    for days, item_id in enumerate(["i0", "i1", "i2"]):
        worker.write(Event("u", START + 50 * days * DAY, item_id))
        worker.exchange()
    worker.run(worker.service.counting.follower.forget_idle())
    assert worker.records(["i0", "i1"])[:, EVENTS].tolist() == [0, 1]
