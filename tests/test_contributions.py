"""`explain`'s contributions are what leaving a thing out really does to a score."""

from itertools import groupby

import numpy as np
import pytest
from scipy.special import logit

from penchant import Model, demo
from penchant.records.history import Activity, Item
from penchant.scoring import contributions
from penchant.scoring.query import Query
from penchant.simulation import Shop, write
from penchant_train.data.loading import Sources
from penchant_train.evaluation.evaluate import evaluate
from support.bundles import publish_random

NOW = 1_750_000_000_000
CANDIDATES = ["i3", "i40", "i77"]
# More than the model reads, with a repeat, and with a basket, whose events the model reorders.
HISTORY = [
    {"item_id": f"i{item}", "timestamp": NOW - 60_000 * age}
    for item, age in [(1, 9), (2, 8), (3, 7), (10, 5), (11, 5), (12, 5), (13, 5), (3, 2)]
]


@pytest.fixture(scope="module", params=["dien", "rtcn"])
def bundle(request, tmp_path_factory):
    return publish_random(
        tmp_path_factory.mktemp("models"), request.param, context=True, history_length=6, signals=True
    )


def log_odds(model, **changes):
    return logit(
        model.score("u1", CANDIDATES, **{"history": HISTORY, "timestamp": NOW} | changes).astype(float)
    )


def explained(model, k=None, **more):
    return model.ask("u1", k, candidates=CANDIDATES, history=HISTORY, timestamp=NOW, explain=True, **more)


def test_an_events_contribution_is_the_fall_without_it(bundle):
    model = Model.load(bundle, device="cpu")
    answer = explained(model)
    assert list(answer.history) != [event["item_id"] for event in HISTORY[2:]]
    for step, item in enumerate(answer.history):
        place = 2 if step == 0 else max(at for at, event in enumerate(HISTORY) if event["item_id"] == item)
        fall = log_odds(model) - log_odds(model, history=HISTORY[:place] + HISTORY[place + 1 :])
        assert answer.contributions.history[:, step] == pytest.approx(fall, abs=1e-4)
    assert np.abs(answer.contributions.history).max() > 0.05


def test_a_features_contribution_is_the_fall_when_it_is_blank(bundle):
    model = Model.load(bundle, device="cpu")
    [feature, *_] = model.manifest.context_features
    context = {feature.name: feature.values[0]}
    parts = model.ask("u1", candidates=CANDIDATES, context=context, explain=True).contributions.parts
    whole = log_odds(model, history=[], context=context)
    assert parts[feature.name] == pytest.approx(whole - log_odds(model, history=[]), abs=1e-4)
    model.update_items([Item(item, {"category": None}) for item in CANDIDATES])
    assert parts["category"] == pytest.approx(whole - log_odds(model, history=[], context=context), abs=1e-4)
    assert np.abs(parts["category"]).max() > 0.01 and not parts["sequence"].any()


def test_a_ranking_has_those_of_its_own_items(bundle):
    model = Model.load(bundle, device="cpu")
    scored, ranked = explained(model), explained(model, 2)
    places = [CANDIDATES.index(item) for item in ranked.items]
    assert ranked.contributions.history == pytest.approx(scored.contributions.history[places], abs=1e-4)
    assert np.flatnonzero(scored.contributions.parts["pair"]).tolist() == [0]  # the one that the user has had
    assert explained(model, 2, exclude=CANDIDATES).contributions.by_item() == []


def test_past_the_work_limit_runs_of_events_share_their_fall(bundle, monkeypatch):
    monkeypatch.setattr(contributions, "MOST_WORK", 0)
    model = Model.load(bundle, device="cpu")
    oldest_two = explained(model).contributions.history[:, :2]
    assert (oldest_two[:, 0] == oldest_two[:, 1]).all() and oldest_two.any()


def test_evaluate_says_how_much_auc_each_part_earns(tmp_path):
    """Clicks here follow the category, and have nothing to do with the price."""
    shop, model = Shop(users=60), Model.load(demo.MODELS / "dien", device="cpu")
    ids = {model.catalogue.attributes(item)["title"]: item for item in model.catalogue.vocabulary.ids}
    log = shop.pages(400)
    log["item_id"] = np.array([ids[title] for title in shop.catalogue()["title"]])[log["item_id"]]
    sources, start = Sources(write(tmp_path / "log.csv", log)), int(log["timestamp"].min())
    found = evaluate([model], sources, test_from=start + 86_400_000, ranked_users=5)
    earned = {part: figures["AUC"].value for part, figures in found.earnings.parts.items()}
    assert earned["category"] > 0.02 > abs(earned["price"])
    assert "What each part earns" in found.text() and '"earnings"' in found.json()


# R-TCN weighs an event by its place, so leaving out several at once also moves all the older ones.
@pytest.mark.parametrize(("kind", "share"), [("dien", 0.9), ("rtcn", 0.8)])
def test_the_events_that_are_named_for_the_demos_shoppers_matter_more_than_others(kind, share):
    model, random, truthful = Model.load(demo.MODELS / kind, device="cpu"), np.random.default_rng(0), []

    def ask(events, **fields):
        """As a server would, which knows that the shopper was shown nothing."""
        users, times, items, behaviors, *_ = zip(*events, strict=True)
        query = Query(users[0], timestamp=NOW, **fields)
        query.take_past((list(items), Activity(behaviors, times, [])), model.rule)
        return model.answer(query)

    def score_without(steps, events, top):
        places = contributions.places_of(top.history, [event.item_id for event in events])[steps]
        return ask(
            [event for at, event in enumerate(events) if at not in places], candidates=top.items
        ).scores[0]

    for _, rows in groupby(sorted(demo.events()), lambda event: event.user_id):
        top = ask(events := list(rows), k=1, explain=True)
        [weights] = top.contributions.history
        named = [step for step in np.argsort(-weights)[:3] if weights[step] >= 0.005]  # as the console does
        others = np.setdiff1d(np.arange(len(weights)), named)
        drawn = [
            score_without(random.choice(others, len(named), replace=False), events, top) for _ in range(5)
        ]
        if named:  # in a history of one interest, no single event may matter
            truthful.append(score_without(named, events, top) < np.mean(drawn))
    assert len(truthful) >= 20 and np.mean(truthful) >= share
