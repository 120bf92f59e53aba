"""Rules and candidates' features over HTTP, and what a recorded page keeps of them."""

import pytest

from penchant import Model
from penchant.client import RequestRefused
from support.apps import client_of, make_app, running
from support.bundles import publish_click_rates
from support.stores import BlockingStore

ITEMS = [f"i{item}" for item in range(200)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return publish_click_rates(tmp_path_factory.mktemp("models"))


@pytest.fixture
def site(folder, store_url, tmp_path):
    with running(make_app(folder.parents[1], tmp_path, store=store_url, engine="onnx")) as server:
        yield client_of(server)


@pytest.fixture
def store(store_url):
    with BlockingStore(store_url) as store:
        yield store


def test_a_page_is_recorded_as_arranged_and_a_retry_gets_it_again(site, store, folder):
    asked = {
        "candidates": ITEMS[:60],
        "features": {"bid": [at % 9 + 0.5 for at in range(60)]},
        "weights": {"click": "bid"},
        "filter": {"category": {"not": ["c0"]}},
        "boost": [{"filter": {"category": "c2"}, "by": 3}],
        "pin": {"i199": 1},
        "cap": {"category": 3},
        "diversity": 0.2,
        "explore": 2,
        "timestamp": 5000,
    }
    first = site.rank("u1", record=True, first_position=10, **asked)
    expected = Model.load(folder).ask("u1", 10, **asked)
    assert (first.items, first.explored) == (expected.items, expected.items[-2:])
    assert first.values == pytest.approx(expected.values, rel=1e-4)

    site.add_event("u1", "i7", request_id=first.request_id, value=2.5, wait=True)
    again = site.rank("u1", record=True, first_position=10, **asked)
    assert (again.items, again.scores, again.explored) == (first.items, first.scores, first.explored)
    assert again.values == pytest.approx(first.values)
    [page] = store.impressions()
    assert (page.items, page.positions, page.scores) == (first.items, list(range(10, 20)), first.scores)
    assert page.explored == pytest.approx(expected.explored, rel=1e-4)
    assert page.features == {"bid": [None if i == "i199" else f"{int(i[1:]) % 9}.5" for i in page.items]}
    assert [event[-2:] for event in store.everything()] == [(first.request_id, 2.5)]


def test_most_draws_go_to_the_items_that_have_been_shown_least(site):
    pages = [{"user_id": f"visitor-{at}", "items": ITEMS[5:]} for at in range(50)]
    site.add_impressions(pages, wait=True)
    drawn = [site.rank(f"u{at}", 1, explore=1, timestamp=5000).explored[0] for at in range(50)]
    assert sum(item in ITEMS[:5] for item in drawn) >= 40


def test_a_wrong_rule_is_a_422_that_names_it_and_records_nothing(site, store):
    for wrong in (
        {"weights": {"buy": 1}},
        {"weights": {"click": "price"}},
        {"features": {"bm25": [1]}, "candidates": ["i1"]},
        {"features": {"bid": [1, 2]}, "candidates": ["i1"], "weights": {"click": "bid"}},
        {"pin": {"i1": 0, "i2": 0}},
        {"cap": {"colour": 1}},
        {"boost": [{"by": 2}]},
        {"first_position": -1},
    ):
        with pytest.raises(RequestRefused, match=f"^{next(iter(wrong))}") as caught:
            site.rank("u1", record=True, **wrong)
        assert caught.value.status == 422
    assert store.impressions() == []


def test_similar_items_are_recorded_for_a_user(site, store, folder):
    site.add_event("u1", "i9")
    page = site.similar(["i1"], 5, user_id="u1", cap={"category": 2}, record=True)
    expected = Model.load(folder).similar(["i1"], 5, user_id="u1", cap={"category": 2}, history=["i9"])
    assert page.items == expected[0] and page.scores == pytest.approx(expected[1], abs=1e-5)
    [stored] = store.impressions()
    assert (stored.user_id, stored.items, stored.scores) == ("u1", page.items, page.scores)
    with pytest.raises(RequestRefused, match=r"record: .*`user_id`"):
        site.similar(["i1"], record=True)
    site.delete_user("u1")
    assert site.similar(["i1"], user_id="u1", weights={"click": 2}).values


def test_a_posted_page_keeps_its_features_and_goals(site, store):
    page = {
        "user_id": "u1",
        "items": ["a", "b"],
        "features": {"BM25": [7.0, None]},
        "goals": {"Buy": [0.5, 0]},
    }
    for name in ("features", "goals"):
        with pytest.raises(RequestRefused, match=rf"impressions\[0\]\.{name}\.x: "):
            site.add_impressions([page | {name: {"x": [1]}}])
    site.add_impressions([page])
    [stored] = store.impressions()
    assert (stored.features, stored.goals) == ({"bm25": ["7", None]}, {"buy": [0.5, 0]})
