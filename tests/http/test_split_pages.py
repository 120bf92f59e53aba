"""What a page records of its A/B test, its places, its context and its scores."""

import pytest

from support.apps import client_of, make_app, running
from support.stores import BlockingStore

NOON = 1_772_366_400_000
USERS = [f"u{number}" for number in range(12)]


@pytest.fixture
def server(models, store_url, tmp_path):
    settings = {"store": store_url, "store_timeout": 20, "queue_timeout": 20, "split": "rtcn=1,dien=3"}
    with running(make_app(models, tmp_path, **settings)) as server:
        yield server


@pytest.fixture
def stored(store_url):
    with BlockingStore(store_url) as store:
        yield lambda: {page.user_id: page for page in store.impressions()}


def test_a_page_is_in_the_test_only_if_the_split_chose_its_model(server, stored):
    client = client_of(server)
    replies = {user: client.rank(user, 2, record=True) for user in USERS}
    assert {(each.test, each.arm, each.model) for each in replies.values()} == {
        ("dien=75,rtcn=25", name, name) for name in ("dien", "rtcn")
    }
    assert client.score("u0", ["1"]).arm == replies["u0"].arm
    assert {user: (page.test, page.arm) for user, page in stored().items()} == {
        user: (each.test, each.arm) for user, each in replies.items()
    }
    assert "test" not in server.post("/v1/rank", user_id="named", model="dien", record=True)
    own = client.rank("own", model="dien", test="layout", arm="grid", record=True)
    assert (own.test, own.arm) == ("layout", "grid")
    found = [(page.test, page.arm, page.traffic_share) for page in map(stored().get, ("named", "own"))]
    assert found == [(None, None, None), ("layout", "grid", None)]


def test_a_posted_page_joins_the_test_only_with_the_model_that_the_split_gives(server, stored):
    arms = {user: server.post("/v1/rank", user_id=user)["arm"] for user in USERS}
    pages = [{"user_id": user, "items": ["a"], "model": "rtcn"} for user in USERS]
    late = {"user_id": "late", "items": ["a"], "model": "rtcn", "test": "earlier", "arm": "rtcn"}
    server.post("/v1/impressions", impressions=[*pages, late])
    assert {user: (page.test, page.arm, page.traffic_share) for user, page in stored().items()} == {
        user: ("dien=75,rtcn=25", "rtcn", 0.25) if arm == "rtcn" else (None, None, None)
        for user, arm in arms.items()
    } | {"late": ("earlier", "rtcn", None)}


@pytest.mark.parametrize(
    ("split", "test"),
    [("dien=9,rtcn=1", "dien=90,rtcn=10"), ("rtcn=.1,dien=.9", "dien=90,rtcn=10"), ("dien=1,rtcn=0", None)],
)
def test_the_same_shares_are_the_same_test(models, tmp_path, split, test):
    with running(make_app(models, tmp_path, split=split)) as server:
        assert server.post("/v1/rank", user_id="u").get("test") == test


def test_a_retry_names_the_page_that_was_recorded(server, stored):
    first, again = (server.post("/v1/rank", user_id="u", record=True, timestamp=NOON) for _ in range(2))
    assert again["request_id"] == first["request_id"] == stored()["u"].request_id


def test_a_retry_that_another_model_answers_names_the_one_that_chose_the_page(models, store_url, tmp_path):
    replies = []
    for name in ("dien", "rtcn"):
        with running(make_app(models, tmp_path, store=store_url, default_model=name)) as server:
            replies.append(server.post("/v1/rank", user_id="u", record=True, timestamp=NOON))
    assert replies[1] == replies[0] and replies[0]["model"] == "dien"


def test_positions_are_kept_and_wrong_fields_are_named(server, stored):
    page = {"user_id": "u", "items": ["a", "b"]}
    for change, field in (
        ({"positions": [3]}, "impressions[0].positions"),
        ({"positions": [3, -1]}, "impressions[0].positions"),
        ({"test": "t"}, "test and arm"),
    ):
        reply = server.http.post("/v1/impressions", json={"impressions": [page | change]})
        assert (reply.status_code, field in reply.json()["error"]) == (422, True), reply.text
    assert server.http.post("/v1/rank", json={"user_id": "u", "arm": "a", "record": True}).status_code == 422
    assert stored() == {}
    client_of(server).add_impressions([page | {"positions": [10, 12]}])
    assert list(stored()["u"].positions) == [10, 12]


def test_a_context_that_no_model_reads_is_recorded_for_the_next(server, stored):
    before = server.metric("penchant_unknown_context_total")
    reply = client_of(server).rank("u", context={"widget": "top"}, record=True)
    assert (reply.unknown_context, stored()["u"].context) == (["widget"], {"widget": "top"})
    assert server.metric("penchant_unknown_context_total") == before + 1
    assert (
        server.http.post("/v1/rank", json={"user_id": "u", "context": {"widget": "top"}}).status_code == 422
    )
