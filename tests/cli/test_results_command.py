"""`penchant results`, on a store that a server has filled."""

import time
from itertools import count

import numpy as np
import pytest

from penchant.records.feedback import DAY, HOUR, MINUTE
from penchant.records.history import Event, Impression
from support.apps import make_app, running
from support.stores import BlockingStore

NOON = 1_772_366_400_000  # 2026-03-01
ITEMS = ["a", "b", "c", "d"]
UNKNOWN = "not known yet"


class Site:
    def __init__(self, server):
        self.server, self._numbers = server, count()

    def visits(self, model, users, test=None, start=NOON, hours=3, does=None, **fields):
        """New users each see one page. `does` gives each behaviour's share of them, spread evenly."""
        names = [f"u{next(self._numbers)}" for _ in range(users)]
        fields |= {"items": ITEMS, "model": model} | ({"test": test, "arm": model} if test else {})
        times = (start + hours * HOUR * np.arange(users) // users).tolist()
        pages = [{"user_id": user, "timestamp": at, **fields} for user, at in zip(names, times, strict=True)]
        events = [
            {"user_id": names[at], "item_id": "b", "timestamp": times[at] + 9, "behavior": behavior}
            for behavior, share in (does or {}).items()
            for at in np.linspace(0, users - 1, round(share * users), dtype=int)
        ]
        self.server.post("/v1/impressions", impressions=pages)
        self.server.post(
            "/v1/events", events=[e | {"value": 20} if e["behavior"] == "buy" else e for e in events]
        )
        return names

    def test(self, name, start, hours=3, users=300, **click_shares):
        for model, share in click_shares.items():
            self.visits(model, users, name, start, hours, {"click": share})


@pytest.fixture
def site(models, store_url, tmp_path):
    with running(make_app(models, tmp_path, store=store_url, store_timeout=20, queue_timeout=20)) as server:
        yield Site(server)


@pytest.fixture
def results(penchant, store_url):
    def run(flags="--json"):
        outcome = penchant(f"results --store {store_url} {flags}")
        assert outcome.code == 0, outcome.err
        return outcome.json if "--json" in flags else " ".join(outcome.out.split())

    return run


def verdicts(test):
    return [(each["model"], each["verdict"], each["baseline"]) for each in test["comparisons"]]


def test_a_split_is_read_out(site, results):
    scored = {"scores": [0.1] * 4}
    site.visits(
        "old", 100, None, NOON - 9 * DAY, does={"click": 1}, version=1, **scored
    )  # a sale, beforehand
    site.visits("old", 200, "first", does={"click": 0.2, "buy": 0.2}, version=2, **scored)
    site.visits("new", 210, "first", does={"click": 0.5}, version=7, **scored)
    readout = results()
    old, new = readout["models"]
    assert (old["model"], old["impressions"], old["clicks"], old["behaviors"]["buy"]) == (
        "old",
        1200,
        140,
        40,
    )
    assert [(each["version"], each["rate"]) for each in old["versions"]] == [(1, 0.25), (2, 0.05)]
    assert (new["predicted_rate"], new["predicted_over_real"]) == pytest.approx((0.1, 0.8))
    assert new["interval"][0] < new["rate"] == 0.125 < new["interval"][1]
    [test] = readout["tests"]
    assert (verdicts(readout), readout["warnings"]) == ([("new", "better", "old")], [])
    assert readout["comparisons"] == test["comparisons"]
    assert (test["comparisons"][0]["difference"], test["comparisons"][0]["lift"]) == pytest.approx(
        (0.075, 1.5)
    )
    assert (test["since"], test["until"]) == ("2026-03-01T12:00:00Z", "2026-03-01T14:59:08Z")
    assert [(arm["users"], arm["versions"]) for arm in test["arms"]] == [
        (200, {"old": [2]}),
        (210, {"new": [7]}),
    ]
    assert results("--json --since 2026-03-01")["models"][1]["impressions"] == 800
    assert results("").startswith("Test first: new is better than old in clicks: +150.0%")
    assert "do not fit their weights" in results("--split old=90,new=10")


def test_the_winner_of_one_test_is_the_baseline_of_the_next(site, results):
    site.test("a-b", NOON, a=0.1, b=0.8)
    site.test("b-c", NOON + 7 * DAY, b=0.8, c=0.4)
    readout = results()
    assert verdicts(readout) == [("c", "worse", "b")]
    assert [(test["test"], *verdicts(test)) for test in readout["tests"]][1] == ("a-b", ("b", "better", "a"))


def test_a_resumed_test_leaves_out_the_sale_between(site, results):
    for name, week, shares in (("a-b", 0, (0.2, 0.2)), ("a-c", 1, (0.9, 0.9)), ("a-b", 2, (0.2, 0.2))):
        site.test(name, NOON + 7 * week * DAY, 7 * 24, **dict(zip(name.split("-"), shares, strict=True)))
    tests = results()["tests"]
    assert [(test["test"], *verdicts(test)) for test in tests] == [
        ("a-b", ("b", UNKNOWN, "a")),
        ("a-c", ("c", UNKNOWN, "a")),
    ]
    assert [arm["users"] for arm in tests[0]["arms"]] == [600, 600]


def test_a_change_of_the_default_is_no_test(site, results):
    site.visits("a", 300, does={"click": 0.1})
    site.visits("b", 300, start=NOON + 3 * HOUR, does={"click": 0.9})
    site.visits(None, 1)
    assert (results()["tests"], results()["comparisons"]) == ([], [])
    assert results("").startswith("No test") and "(no model)" in results("")
    assert "never served at the same time" in results("--json --split a=1,b=1")["warnings"][0]


@pytest.mark.parametrize("stray", [1_577_836_800_000, NOON + 26 * HOUR])
def test_a_wrong_clock_moves_no_verdict_date_or_order(site, results, stray):
    site.visits("a", 300, start=NOON - DAY, does={"click": 1})
    site.test("equal", NOON, a=0.2, b=0.2)
    site.test("next", NOON + 4 * HOUR, a=0.2, b=0.6)

    def summary():
        return [(test["test"], test["since"], test["until"], *verdicts(test)) for test in results()["tests"]]

    before = summary()
    site.visits("b", 1, "equal", stray)
    assert summary() == before and [each[-1][1] for each in before] == ["better", UNKNOWN]


def test_a_caller_who_ramps_up_during_a_sale_gets_no_winner(site, results):
    for day, users, share in ((0, (900, 100), 0.1), (1, (500, 500), 0.7)):
        for model, many in zip("ab", users, strict=True):
            site.visits(model, many, "ramp", NOON + day * DAY, does={"click": share})
    [comparison] = results()["comparisons"]
    assert comparison["lift"] > 0.8 and comparison["verdict"] == UNKNOWN


def test_users_who_saw_both_arms_are_left_out_and_counted(site, results):
    site.test("t", NOON, a=0.2, b=0.2)
    sessions, accounts = site.visits("a", 150, "t", does={"click": 1}), site.visits("b", 150, "t", NOON + 1)
    for session, account in zip(sessions, accounts, strict=True):
        site.server.post(f"/v1/users/{account}/merge", **{"from": session})
    [test] = results()["tests"]
    assert (test["users_left_out"], [arm["users"] for arm in test["arms"]]) == (150, [300, 300])
    assert test["comparisons"][0]["difference"] == 0


def test_leaving_users_out_does_not_sink_the_smaller_arm(site, results):
    """Keen users log in. At 80/20, most of the small arm's are then in both, and few of the other's."""
    site.visits("a", 1600, "t", does={"click": 0.05})
    site.visits("b", 400, "t", does={"click": 0.05})
    pages = []
    for first, second, users in (("a", "a", 640), ("a", "b", 320), ("b", "b", 40)):
        keen = site.visits(first, users, "t", does={"click": 1})
        pages += [{"user_id": user, "items": ITEMS, "test": "t", "arm": second} for user in keen]
    site.server.post("/v1/impressions", impressions=[page | {"timestamp": NOON + 4 * HOUR} for page in pages])
    click = {"item_id": "a", "timestamp": NOON + 4 * HOUR}
    site.server.post("/v1/events", events=[click | {"user_id": page["user_id"]} for page in pages])
    [comparison] = results()["comparisons"]
    assert comparison["lift"] < -0.5 and comparison["verdict"] == UNKNOWN


def test_each_behaviour_and_the_value_have_their_own_verdicts(site, results, penchant, store_url):
    site.visits("click", 600, "t", does={"click": 0.7, "buy": 0.02})
    site.visits("sales", 600, "t", does={"click": 0.4, "buy": 0.35, "dislike": 0.6})
    [comparison] = results()["comparisons"]
    assert {name: each["verdict"] for name, each in comparison["outcomes"].items()} == {
        "click": "worse",
        **dict.fromkeys(("buy", "dislike", "value"), "better"),
    }
    assert verdicts(results()) == [("sales", "worse", "click")]
    assert verdicts(results("--json --target Buy")) == [("sales", "better", "click")]
    [test] = results("--json --target value")["tests"]
    value = test["arms"][1]["outcomes"]["value"]
    assert value["interval"][0] < value["rate"] == 7 < value["interval"][1]
    assert test["comparisons"][0]["difference"] == pytest.approx(6.6)
    refusal = penchant(f"results --store {store_url} --target bye")
    assert refusal.code == 2 and "'buy'" in refusal.err


def test_older_pages_need_the_split_and_hours_in_which_both_arms_served(results, store_url):
    pages, events = [], []
    weeks = [
        ("a", 0, 0.5, 5),
        ("b", 0, 0.5, 5),
        ("a", 1, 0.5, 1),
        ("c", 1, 0.5, 1),
        ("a", 2, 0.5, 5),
        ("b", 2, 0.5, 5),
    ]
    for model, week, share, every in [*weeks, ("a", 0, None, 1)]:  # the last one's requests named it
        for number in range(300):
            user, at = f"{model}{week}{share}{number}", NOON + 7 * week * DAY + number * MINUTE // 2
            pages.append(Impression(user, at, ITEMS, model=model, traffic_share=share))
            events += [Event(user, at + 9, "b")] * (number % every == 0)
    with BlockingStore(store_url) as store:
        store.add(events, [*pages, Impression("stray", NOON + 7 * DAY, ITEMS, model="b", traffic_share=0.5)])
    assert results()["tests"] == [] and "--split" in results()["warnings"][0]
    readout = results("--json --split a=1,b=1")
    [test] = readout["tests"]
    assert (test["test"], [arm["users"] for arm in test["arms"]]) == ("a=50,b=50", [600, 600])
    assert (verdicts(test), readout["warnings"]) == ([("b", UNKNOWN, "a")], [])


def test_a_prediction_is_set_against_its_own_outcome_with_what_is_still_to_come(results, store_url):
    """Visits grow, and purchases take a day on average, so many of them are yet to come."""
    random, now = np.random.default_rng(0), int(time.time() * 1000)
    pages, events = [], []
    for user, age in enumerate(random.triangular(0, 0, 6 * DAY, 4000).astype(int).tolist()):
        page = Impression(str(user), now - age, ["a"], scores=[0.5], model="sales", predicts="buy")
        pages.append(page._replace(goals={"like": [0.25]}))
        events += [
            Event(str(user), now - age, "a", name) for name in ("click", "like")[: 1 + (user % 4 == 0)]
        ]
        if user % 2 and (delay := int(random.exponential(DAY))) < age:
            events.append(Event(str(user), now - age + delay, "a", "buy"))
    with BlockingStore(store_url) as store:
        store.add(events, pages)
    [model] = results()["models"]
    assert (model["predicts"], model["predicted_rate"]) == ("buy", 0.5)
    assert model["predictions"]["buy"]["real_rate"] < 0.39
    assert model["predicted_over_real"] == pytest.approx(1, abs=0.06)
    assert model["predictions"]["like"]["predicted_over_real"] == pytest.approx(1)


def test_a_model_that_only_ranks_predicts_nothing(site, results):
    site.server.post("/v1/rank", user_id="u", record=True, timestamp=NOON)
    site.visits("dien", 30, does={"click": 0.5}, scores=[0.9] * 4)
    [model] = results()["models"]
    assert (model["predicted_rate"], model["predicted_over_real"], model["predictions"]) == (None, None, {})
