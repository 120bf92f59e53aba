"""The audience from end to end: a trained model, a store, and an item that neither has seen."""

import asyncio
from functools import cache
from itertools import groupby
from operator import itemgetter

import numpy as np
import pytest

from penchant import Model
from penchant.cli.ingesting import ingest_files
from penchant.files import Layout
from penchant.records.feedback import MINUTE
from penchant.records.history import Event, Impression, Item
from penchant.signals.units import COLUMNS
from penchant.stores import open_store
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.data.signals import SignalLog
from penchant_train.training.pipeline import train
from support.datasets import write_csv
from support.workers import starting

START, STEP = 1_772_366_400_000, MINUTE
KINDS, USERS, ITEMS, PAGES = 3, 120, 60, 3000
HEADER = ("user_id", "item_id", "timestamp", "label")
AUDIENCE = COLUMNS["audience"]


def live_items(page, last):
    """Items that last have categories, so training has no need of their audiences. Others have none."""
    return np.arange(ITEMS) if last else np.arange(30) + page // 25


def feed(pages, items_last=False):
    """Users click mostly the items of their own kind, which is a number's remainder."""
    random = np.random.default_rng(0)
    appeal = random.uniform(0.2, 0.6, 200)
    for page in range(pages):
        user = random.integers(USERS)
        for item in random.choice(live_items(min(page, PAGES), items_last), 4, replace=False):
            is_clicked = random.random() < (appeal[item] if item % KINDS == user % KINDS else 0.05)
            yield f"u{user}", f"i{item}", START + page * STEP, int(is_clicked)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    @cache
    def trained(items_last):
        folder = tmp_path_factory.mktemp("site")
        categories = [(f"i{item}", f"c{item % KINDS}") for item in range(ITEMS)]
        items = write_csv(folder / "items.csv", categories, ("item_id", "category")) if items_last else None
        log = write_csv(folder / "log.csv", feed(PAGES, items_last), HEADER)
        train(Sources(log, items), "dien", folder / "models", device="cpu", epochs=2)
        return folder

    return trained


def pages_of(rows):
    for (user_id, timestamp), page in groupby(rows, itemgetter(0, 2)):
        yield user_id, timestamp, {item_id: label for _, item_id, _, label in page}


def show(worker, user_id, timestamp, clicks):
    """clicks: for each item, whether it is clicked"""
    worker.write(Impression(user_id, timestamp, list(clicks)))
    worker.exchange()
    for item_id in filter(clicks.get, clicks):
        worker.write(Event(user_id, timestamp, item_id))
    worker.exchange()


@pytest.mark.slow
@pytest.mark.parametrize(("items_last", "best_place"), [(False, 0), (True, 3)])
def test_a_new_item_soon_leads_for_the_kind_of_user_who_clicks_it(site, items_last, best_place, tmp_path):
    folder, url, random = site(items_last), f"sqlite:///{tmp_path / 'store.db'}", np.random.default_rng(1)
    asyncio.run(ingest_files(open_store(url), [folder / "log.csv"], [], Layout(), ()))
    rows, others = (
        list(feed(PAGES + 200, items_last))[4 * PAGES :],
        [f"i{n}" for n in live_items(PAGES, items_last)],
    )
    with starting(folder / "models") as start:
        worker = start(url)
        worker.run(worker.service.store.put_items([Item("new", {})]))
        worker.run(worker.service.registry.follow_catalogue())
        for user_id, timestamp, clicks in pages_of(rows):
            if (user := int(user_id[1:])) < USERS - 30:  # the last 30 never see it
                clicks["new"] = user % KINDS == 0 and random.random() < 0.9
            show(worker, user_id, timestamp, clicks)

        scores = [
            worker.answer(f"u{user}", ["new", *others], timestamp=timestamp).scores
            for user in range(USERS - 30, USERS)
        ]
        places = np.reshape([(own > own[0]).sum() for own in scores], (-1, KINDS))
        assert np.median(places[:, 0]) <= best_place, places.T
        assert places[:, 1:].min() >= len(others) // KINDS, places.T  # behind all that are of their own kind

        alike = worker.answer(similar_to=["new"], k=5).items
        assert [int(item[1:]) % KINDS for item in alike] == [0] * 5
        assert "new" in worker.answer(similar_to=others[:1], k=len(others) // KINDS).items
        assert "new" not in worker.answer(similar_to=others[1:2], k=len(others) // KINDS).items


@pytest.fixture
def start(site):
    with starting(site(False) / "models") as start:
        yield start


@pytest.mark.slow
def test_the_served_audience_is_that_of_training_and_outlasts_a_restart_and_a_recount(
    site, start, store_url, tmp_path
):
    rows, worker, served = list(feed(120)), start(store_url), {}
    for user_id, timestamp, clicks in pages_of(rows):
        found = worker.signals(user_id, list(clicks), timestamp)[:, AUDIENCE]
        served |= {(timestamp, item_id): signals for item_id, signals in zip(clicks, found, strict=True)}
        show(worker, user_id, timestamp, clicks)

    log, card = (
        load_dataset(Sources(write_csv(tmp_path / "log.csv", rows, HEADER))),
        Model.load(site(False) / "models/dien").manifest,
    )
    training, targets = (
        SignalLog(log, card, np.zeros((log.items.vocabulary.size, 4), np.int32)),
        np.flatnonzero(log.shown),
    )
    training.settings = card.signals
    expected = training.signals(targets, log.item[targets, None].astype(np.int64))[:, 0, AUDIENCE]
    keys = zip(log.timestamp[targets].tolist(), log.items.vocabulary.ids_at(log.item[targets]), strict=True)
    assert (np.nanstd(expected, 0) > 0.01).all()
    np.testing.assert_allclose([served[key] for key in keys], expected, atol=1e-3)

    def audience(worker):
        worker.exchange()
        clicker = next(row[0] for row in rows if row[3])
        return worker.signals(clicker, [f"i{item}" for item in range(ITEMS)], rows[-1][2] + 1)[:, AUDIENCE]

    live = audience(worker)
    np.testing.assert_allclose(audience(start(store_url)), live, atol=1e-3)
    worker.run(worker.service.counting.recount())
    np.testing.assert_allclose(audience(worker), live, atol=1e-3)
