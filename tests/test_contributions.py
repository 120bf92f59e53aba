"""`explain`'s contributions are what leaving a thing out really does to a score."""

import numpy as np
import pytest
from scipy.special import logit

from penchant import Model, demo
from penchant.records.history import Item
from penchant.scoring import contributions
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


@pytest.mark.parametrize("kind", ["dien", "rtcn"])
def test_the_events_that_are_named_for_the_demos_shoppers_matter_more_than_others(kind):
    model, random, truthful = Model.load(demo.MODELS / kind, device="cpu"), np.random.default_rng(0), []
    for user in sorted({event.user_id for event in demo.events()}):
        events = [
            {"item_id": e.item_id, "timestamp": e.timestamp} for e in demo.events() if e.user_id == user
        ]
        events.sort(key=lambda event: (event["timestamp"], event["item_id"]))
        top = model.ask(user, 1, history=events, explain=True)
        named = np.argsort(-top.contributions.history[0])[:3]

        def score_without(steps, user=user, events=events, top=top):
            places = contributions.places_of(top.history, [event["item_id"] for event in events])[steps]
            return model.score(user, top.items, history=np.delete(events, places).tolist())[0]

        others = np.setdiff1d(np.arange(len(top.history)), named)
        drawn = [score_without(random.choice(others, 3, replace=False)) for _ in range(5)]
        truthful.append(score_without(named) < np.mean(drawn))
    assert np.mean(truthful) >= 0.9
