"""The audience from end to end: a trained model, a store, and an item that neither has seen."""

import asyncio

import numpy as np
import pytest

from penchant import Model
from penchant.cli.ingesting import ingest_files
from penchant.files import Layout
from penchant.records.history import Event, Impression, Item
from penchant.signals import MINUTE
from penchant.signals.units import COLUMNS
from penchant.stores import open_store
from penchant_train.data.dataset import Sources, load_dataset
from penchant_train.data.signals import SignalLog
from penchant_train.training.pipeline import train
from support.datasets import write_csv
from support.workers import starting

START, STEP = 1_772_366_400_000, MINUTE
KINDS, USERS, ITEMS, PAGES = 3, 120, 60, 3000
HEADER = ("user_id", "item_id", "timestamp", "label")
AUDIENCE = COLUMNS["audience"]


def feed(pages):
    """Users click mostly the items of their own kind, a number's remainder. Later items are better."""
    random = np.random.default_rng(0)
    for page in range(pages):
        user = random.integers(USERS)
        for item in random.choice(ITEMS, 4, replace=False):
            is_clicked = random.random() < (
                0.2 + 0.4 * item / ITEMS if item % KINDS == user % KINDS else 0.05
            )
            yield f"u{user}", f"i{item}", START + page * STEP, int(is_clicked)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The categories tell the kinds apart too, so training has no need of the audience."""
    folder = tmp_path_factory.mktemp("site")
    categories = [(f"i{item}", f"c{item % KINDS}") for item in range(ITEMS)]
    items = write_csv(folder / "items.csv", categories, ("item_id", "category"))
    train(
        Sources(write_csv(folder / "log.csv", feed(PAGES), HEADER), items),
        "dien",
        folder / "models",
        device="cpu",
    )
    return folder


@pytest.fixture
def start(site):
    with starting(site / "models") as start:
        yield start


def show(worker, user_id, timestamp, clicks):
    """clicks: for each item, whether it is clicked"""
    worker.write(Impression(user_id, timestamp, list(clicks)))
    worker.exchange()
    for item_id in filter(clicks.get, clicks):
        worker.write(Event(user_id, timestamp, item_id))
    worker.exchange()


@pytest.mark.slow
def test_a_new_item_soon_leads_for_the_kind_of_user_who_clicks_it(site, start, tmp_path):
    url, now = f"sqlite:///{tmp_path / 'store.db'}", START + PAGES * STEP
    asyncio.run(ingest_files(open_store(url), [site / "log.csv"], [], Layout(), ()))
    worker, random = start(url), np.random.default_rng(1)
    worker.run(worker.service.store.put_items([Item("new", {})]))
    worker.run(worker.service.registry.follow_catalogue())
    for showing in range(200):
        user = showing % (USERS - 30)  # the last 30 never see it
        show(
            worker,
            f"u{user}",
            now + showing * STEP // 4,
            {"new": user % KINDS == 0 and random.random() < 0.9},
        )

    def place(user):
        ranking = worker.answer(f"u{user}", k=ITEMS + 1, exclude_seen=False, timestamp=now + 50 * STEP)
        return list(ranking.items).index("new")

    places = np.reshape([place(user) for user in range(USERS - 30, USERS)], (-1, KINDS))
    print(places.T)
    assert np.median(places[:, 0]) == 0
    assert places[:, 1:].min() >= 10

    for given, among in (("new", range(0, ITEMS, KINDS)), ("i0", ["new", *range(0, ITEMS, KINDS)])):
        similar = worker.answer(similar_to=[given], k=20 if given == "i0" else 5).items
        assert set(similar) <= {each if each == "new" else f"i{each}" for each in among}
        assert given == "new" or "new" in similar


@pytest.mark.slow
def test_the_served_audience_is_that_of_training_and_outlasts_a_restart_and_a_recount(
    site, start, store_url, tmp_path
):
    rows, worker, served = list(feed(120)), start(store_url), {}
    for first in range(0, len(rows), 4):
        (user_id, _, timestamp, _), clicks = rows[first], {row[1]: row[3] for row in rows[first : first + 4]}
        found = worker.signals(user_id, list(clicks), timestamp)[:, AUDIENCE]
        served |= {(timestamp, item_id): signals for item_id, signals in zip(clicks, found, strict=True)}
        show(worker, user_id, timestamp, clicks)

    log, card = (
        load_dataset(Sources(write_csv(tmp_path / "log.csv", rows, HEADER))),
        Model.load(site / "models/dien").manifest,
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
