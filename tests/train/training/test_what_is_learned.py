"""Each made-up log holds one pattern, or one trap, that training must get right."""

import numpy as np
import pytest
from scipy.special import logit

from penchant import Model
from penchant.records.history import Activity
from penchant.scoring.query import Query
from penchant_train.data.labels import labels_of
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.evaluation.replay import ServedModel, Visit
from penchant_train.models.scorer import Scorer
from penchant_train.training.pipeline import train
from support.apps import make_app, running
from support.datasets import SMALL, dataset_of, write_csv

HOUR = 3_600_000
EPOCH = 1_700_000_000_000
EVENTS = ("user_id", "item_id", "timestamp")
ITEMS = [f"i{item}" for item in range(40)]
RATE_BY_PLACE = 0.7 * 0.5 ** np.arange(4)


class Trained:
    def __init__(self, folder, rows, header=EVENTS, kind="dien", target=None, **choices):
        sources = Sources(write_csv(folder / "log.csv", rows, header), target=target)
        self.result = train(sources, kind, folder, "model", "cpu", force=True, **SMALL | choices)
        self.folder, self.log = folder, load_dataset(sources)
        self.now = int(self.log.timestamp.max()) + 1

    def model(self, live=True):
        """live: with the counters that a server would have at the end of the log"""
        model = Model.load(self.result["bundle"], threads=1)
        if live:
            ServedModel(model, self.log).query(Visit("", self.now, {}), [])
        return model


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A viewed item is bought within the hour, or never. Nobody buys the first ten, which all view."""
    random, rows = np.random.default_rng(0), []
    for user in range(300):
        for time in EPOCH + random.integers(0, 500 * HOUR, 6):
            dud, (wanted, other, dropped) = random.choice(ITEMS[:10]), random.choice(ITEMS[10:], 3, False)
            rows += [(user, dud, time - 2, "view"), (user, other, time - 1, "return")]
            rows += [(user, wanted, time, "view"), (user, wanted, time + random.integers(1, HOUR), "Buy")]
            rows += [(user, dropped, time + 2 * HOUR, "view")]
    return Trained(tmp_path_factory.mktemp("shop"), rows, (*EVENTS, "behavior"), target="buy")


def score_after(trained, model, behavior, age):
    """The mean score of an item, for a user whose one event was on that item."""
    entry = {"behavior": behavior, "timestamp": trained.now - age}
    return np.mean(
        [
            model.score("new", [item], history=[entry | {"item_id": item}], timestamp=trained.now)
            for item in ITEMS[10:]
        ]
    )


def test_a_steps_behaviour_and_age_matter(shop):
    model = shop.model()
    view, buy, returned = (score_after(shop, model, name, HOUR // 6) for name in ("view", "buy", "return"))
    old = score_after(shop, model, "view", 200 * HOUR)
    assert logit(view) - 0.5 > max(logit([buy, returned, old]))
    assert abs(logit(buy) - logit(returned)) > 0.1


@pytest.mark.parametrize("live", [True, False])
def test_with_a_target_what_is_only_viewed_ranks_last(shop, live):
    items, _ = shop.model(live).rank("new", 40, timestamp=shop.now)
    assert set(items[-10:]) == set(ITEMS[:10])


def test_with_a_target_a_server_scores_as_evaluation_does(shop, penchant, tmp_path):
    assert penchant(f"ingest {shop.folder}/log.csv --store sqlite:///penchant.db").code == 0
    expected = ServedModel(shop.model(), shop.log).score(Visit("7", shop.now, {}), ITEMS)
    with running(make_app(shop.folder, tmp_path, store_timeout=20, queue_timeout=20)) as server:
        reply = server.post("/v1/score", user_id=7, candidates=ITEMS, timestamp=shop.now)
    np.testing.assert_allclose(reply["scores"], expected, atol=1e-4)


def trained_on_pages(folder, fatigue):
    """Items differ only in where they tend to stand. fatigue: what a showing without a click leaves."""
    random, rows = np.random.default_rng(0), []
    skipped = np.zeros((100, len(ITEMS)))
    for page in range(3000):
        user, items = random.integers(100), random.choice(len(ITEMS), 4, replace=False)
        for position, item in enumerate(items[np.argsort(items + random.normal(0, 12, 4))]):
            clicked = random.random() < RATE_BY_PLACE[position] * fatigue ** skipped[user, item]
            skipped[user, item] = 0 if clicked else skipped[user, item] + 1
            rows.append((user, ITEMS[item], EPOCH + page * 60_000, int(clicked), position))
    return Trained(folder, rows, (*EVENTS, "label", "position"))


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return trained_on_pages(tmp_path_factory.mktemp("pages"), fatigue=0.5)


def test_a_place_on_the_page_is_learned_and_averaged_out(tmp_path):
    trained = trained_on_pages(tmp_path, fatigue=1)
    log, served = trained.log, ServedModel(trained.model(), trained.log)
    scores = np.mean([served.score(Visit(str(user), trained.now, {}), ITEMS) for user in range(100)], axis=0)
    first, last = (np.isin(log.item, log.items.vocabulary.rows(ids)) for ids in (ITEMS[:10], ITEMS[-10:]))
    logged = log.clicked[first & log.shown].mean() / log.clicked[last & log.shown].mean()
    assert logged > 2.5
    assert scores[:10].mean() / scores[-10:].mean() < logged**0.25  # most of the lead is gone
    assert scores.mean() == pytest.approx(np.mean(RATE_BY_PLACE), rel=0.05)


def test_a_clicked_impression_leads_to_its_own_item_in_the_history(pages):
    log = pages.log
    rows = np.flatnonzero(log.shown & log.clicked)
    places = log.click_place[rows]
    assert (log.history[places] == log.item[rows]).all()
    assert (log.timestamp[log.in_history][places] == log.timestamp[rows]).all()


def test_an_item_that_is_shown_again_and_again_falls(pages):
    model, means = pages.model(), []
    for times in (0, 1, 3):
        shown = ITEMS[:10] * times
        activity = Activity([], [], shown, np.linspace(pages.now - 9 * HOUR, pages.now - HOUR, len(shown)))
        query = Query("new", ITEMS[:10], activity=activity, timestamp=pages.now)
        means.append(model.answer(query).scores.mean())
    assert means[0] > 1.1 * means[1] > 1.1**2 * means[2]


@pytest.mark.parametrize("name", ["shop", "pages"])
def test_torch_and_the_runtime_agree_on_an_activity(request, name):
    trained, random = request.getfixturevalue(name), np.random.default_rng(0)
    scorer, model = Scorer.load(trained.result["checkpoint"]), trained.model(live=False)
    candidates = [*ITEMS, "unknown"]
    for length in (0, 1, 7, 300):
        history, shown = random.choice(candidates, (2, length)).tolist()
        times = np.sort(trained.now - HOUR * random.integers(1, 100, length)).tolist()
        behaviors = random.choice(["", "view", "buy", "return", "share"], length).tolist()
        history, activity = model.rule.select(history, Activity(behaviors, times, shown, times))
        query = Query("7", candidates, history, activity=activity, timestamp=trained.now)
        expected = scorer.trace("7", candidates, history, None, activity, trained.now)["scores"][0]
        np.testing.assert_allclose(model.answer(query).scores, expected, atol=2e-5)


def baskets(names):
    """Each user buys three items at a time from a shelf of their own."""
    random = np.random.default_rng(0)
    return [
        (user, names[10 * (user % 4) + item], time)
        for user in range(200)
        for time in EPOCH + random.integers(0, 500 * HOUR, 5)
        for item in random.choice(10, 3, replace=False)
    ]


@pytest.mark.parametrize("by_time", [True, False])
def test_validation_never_splits_a_basket(tmp_path, by_time):
    log = dataset_of(tmp_path, baskets(ITEMS))
    training, held = labels_of(log).split(by_time, np.random.default_rng(0))
    basket = log.pages(np.arange(len(log.user)))
    assert len(held) and not np.intersect1d(basket[training], basket[held]).size


def test_renaming_the_items_moves_no_metric(tmp_path):
    aucs = [
        Trained(tmp_path, baskets(names), signals=False).result["validation"]["auc"]
        for names in (ITEMS, np.random.default_rng(1).permutation(ITEMS).tolist())
    ]
    assert min(aucs) > 0.8 and aucs[0] == pytest.approx(aucs[1], abs=0.02)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_bots_items_do_not_lead_a_strangers_list(tmp_path, labelled):
    random, liking = np.random.default_rng(0), np.linspace(0.5, 0.05, len(ITEMS))
    items, times = random.integers(0, len(ITEMS), 12_000), EPOCH + random.integers(0, 100 * HOUR, 12_000)
    rows = [
        (random.integers(300), ITEMS[item], time, int(random.random() < liking[item]))
        for item, time in zip(items, times, strict=True)
    ]
    rows += [("bot", ITEMS[-1 - at % 3], EPOCH + at * 60_000, 1) for at in range(6000)]
    trained = Trained(tmp_path, [row for row in rows if labelled or row[3]], (*EVENTS, "label"))
    for live in (True, False):
        best, _ = trained.model(live).rank("stranger", 40, timestamp=trained.now)
        assert not set(best[:5]) & set(ITEMS[-3:])
