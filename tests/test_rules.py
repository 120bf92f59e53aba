"""The rules that arrange a page: weights, boosts, pins, caps, diversity and exploration."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from penchant import Model
from penchant.errors import UserError
from penchant.records.history import Item
from support.bundles import publish_click_rates

ITEMS = [f"i{item}" for item in range(200)]
HISTORY = ITEMS[:7]
SOLD_OUT = ITEMS[10::20]
STOCK = {
    item: {"category": f"c{at % 5}", "tags": [f"t{at % 2}", f"t{at % 7}"]}
    | ({"brand": f"b{at % 4}"} if at % 3 else {})
    | ({"price": 1 + at % 37} if at % 11 else {})
    for at, item in enumerate(ITEMS)
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return publish_click_rates(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def model(folder):
    model = Model.load(folder)
    model.update_items(Item(item, attributes, item not in SOLD_OUT) for item, attributes in STOCK.items())
    return model


def values_in(item, name):
    value = STOCK.get(item, {}).get(name, [])
    return set(value) if isinstance(value, list) else {value}


@st.composite
def requests(draw):
    k = draw(st.integers(1, 25))
    some_items = st.sampled_from([*ITEMS[:40], "stranger"])
    pins = st.lists(st.tuples(some_items, st.integers(0, k - 1)), unique_by=(lambda p: p[0], lambda p: p[1]))
    brands = st.lists(st.sampled_from(["b0", "b1", "b2"]), min_size=1)
    boost = st.fixed_dictionaries({"filter": st.fixed_dictionaries({"brand": brands}), "by": st.floats(0, 9)})
    optional = {
        "candidates": st.lists(some_items, max_size=60),
        "exclude": st.lists(some_items, max_size=4),
        "filter": st.fixed_dictionaries({"brand": st.fixed_dictionaries({"not": brands})}),
        "weights": st.fixed_dictionaries({"click": st.sampled_from([1, -2, "price"])}),
        "boost": st.lists(boost, max_size=2),
        "pin": pins.map(dict),
        "cap": st.dictionaries(st.sampled_from(["category", "brand", "tags"]), st.integers(1, 6)),
        "diversity": st.floats(0, 1),
        "explore": st.integers(0, k),
    }
    return draw(st.fixed_dictionaries({"k": st.just(k)}, optional=optional))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(requests())
def test_the_rules_hold_together(model, request):
    answer = model.ask("u1", history=HISTORY, timestamp=5000, **request)
    page, pins, caps = answer.items, request.get("pin", {}), request.get("cap", {})
    barred = set(request.get("filter", {"brand": {"not": []}})["brand"]["not"])
    allowed = {
        item
        for item in [*request.get("candidates", ITEMS[7:]), *pins]
        if item not in [*SOLD_OUT, *request.get("exclude", ())] and not values_in(item, "brand") & barred
    }
    assert len(set(page)) == len(page) <= request["k"] and set(page) <= allowed
    np.testing.assert_allclose(answer.scores, model.score("u1", page, history=HISTORY), atol=1e-6)

    pinned = sorted(allowed.intersection(pins), key=pins.get)
    assert [item for item in page if item in pins] == pinned
    for item in pinned:  # it moves up only where no item is left to fill the places above it
        assert page.index(item) == pins[item] or set(page[page.index(item) :]) <= set(pinned)
    counts = Counter((name, value) for item in page for name in caps for value in values_in(item, name))

    def room_for(item):
        return min((caps[name] - counts[name, v] for name in caps for v in values_in(item, name)), default=1)

    assert all(room_for(item) >= 0 for item in page if item not in pins)
    assert len(page) == request["k"] or all(room_for(item) <= 0 for item in allowed.difference(page))

    free = [item for item in page if item not in pins]
    drawn = list(answer.explored)
    assert drawn == free[len(free) - len(drawn) :] and len(drawn) <= request.get("explore", 0)
    assert len(page) < request["k"] or len(drawn) == min(len(free), request.get("explore", 0))
    if answer.values is not None and not request.get("diversity"):
        ranked = [answer.values[page.index(item)] for item in free if item not in drawn]
        assert ranked == sorted(ranked, reverse=True)
    assert model.ask("u1", history=HISTORY, timestamp=5000, **request).items == page


@pytest.mark.parametrize("candidates", [None, ["new-1", *ITEMS[::-2], "new-2"]])
def test_rules_that_ask_for_nothing_change_nothing(model, candidates):
    asked = {"k": 150, "candidates": candidates, "history": HISTORY}
    idle = {
        "weights": {"click": 1},
        "boost": [],
        "pin": {},
        "cap": {"brand": 999},
        "diversity": 0,
        "explore": 0,
    }
    plain, ruled = model.ask("u1", **asked), model.ask("u1", **asked, **idle)
    assert ruled.items == plain.items and (ruled.scores == plain.scores).all()
    np.testing.assert_allclose(ruled.values, plain.scores, rtol=1e-5)


def test_a_value_is_the_chance_times_the_weight_and_then_boosted(model):
    boost = [{"filter": {"brand": "b1"}, "by": 1.5}]
    priced = model.ask("u1", 999, weights={"Click": "Price"}, boost=boost)
    boosted = np.array([STOCK[item].get("brand") == "b1" for item in priced.items])
    prices = np.array([STOCK[item].get("price", 0) for item in priced.items])
    np.testing.assert_allclose(priced.values, priced.scores * prices * np.where(boosted, 1.5, 1), rtol=1e-5)
    harmful = model.ask("u1", 1, candidates=["i1"], weights={"click": -4}, boost=boost)
    assert harmful.values == pytest.approx(harmful.scores * -2)  # a boost helps it too


def test_a_feature_stays_with_its_candidate_through_repeats_filters_and_pins(model):
    bids = {"i10": 9.0, "i1": 1.0, "i2": None, "i3": 300.0, "i4": 40.0}
    answer = model.ask(
        "u1",
        candidates=[*bids, "i1"],
        k=5,
        features={"Bid": [*bids.values(), 77]},
        weights={"click": "bid"},
        exclude=["i4"],
        pin={"i5": 0},
    )
    assert sorted(answer.items) == ["i1", "i2", "i3", "i5"]
    np.testing.assert_allclose(
        answer.values / answer.scores, [bids.get(i) or 0 for i in answer.items], rtol=1e-5
    )


def test_diversity_is_maximal_marginal_relevance(model):
    whole = model.ask("u1", 999, history=HISTORY, diversity=0)
    vectors = model.catalogue.history.take(model.catalogue.vocabulary.rows(whole.items))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    page = [0]
    while len(page) < 10:
        gains = 0.3 * whole.values / np.ptp(whole.values) - 0.7 * (vectors @ vectors[page].T).max(1).clip(0)
        gains[page] = -np.inf
        page.append(gains.argmax())
    assert page != list(range(10))
    assert model.rank("u1", history=HISTORY, diversity=0.7)[0] == [whole.items[at] for at in page]


def test_items_are_drawn_as_often_as_their_stated_chances_and_by_their_values(model):
    asked = {"candidates": ITEMS[:5], "weights": {"click": "price"}, "explore": 1}
    answers = [model.ask("u1", 2, timestamp=time, **asked) for time in range(1000, 2500)]
    chances = {item: chance for answer in answers for item, chance in answer.explored.items()}
    counts = Counter(answer.items[1] for answer in answers)
    assert sum(chances.values()) == pytest.approx(1)
    assert {item: count / len(answers) for item, count in counts.items()} == pytest.approx(chances, abs=0.04)
    by_value = model.rank("u1", **asked | {"explore": 0})[0]
    assert sorted(chances, key=chances.get, reverse=True) == by_value[1:]


def test_a_page_that_a_cap_shortens_still_has_its_draws(model):
    answer = model.ask("u1", 20, history=HISTORY, cap={"category": 2}, explore=2)
    assert len(answer.items) == 10 and list(answer.explored) == answer.items[-2:]


def test_similar_items_reach_further_for_a_cap_and_name_an_unknown_pin(folder):
    model = Model.load(folder)
    near = model.similar(["i1"], 120)[0]
    model.update_items(Item(item, {"aisle": "near" if item in near else item}) for item in ITEMS)
    assert len(model.similar(["i1"], 5, cap={"aisle": 1})[0]) == 5
    assert model.ask("", 3, similar_to=["i1"], pin={"typo": 0}).unknown_items == ["typo"]


@pytest.mark.parametrize("kind", ["dien", "rtcn"])
def test_a_shortlist_keeps_the_items_that_rules_want(tmp_path, kind):
    model = Model.load(publish_click_rates(tmp_path, kind, items=6000), threads=1)
    everything = list(model.catalogue.vocabulary.ids)
    unlikely = model.rank("u1", 6000, candidates=everything, history=HISTORY)[0][-1500:]
    unlikely = [item for item in unlikely if item not in HISTORY]
    model.update_items(Item(item, {"price": 1, "aisle": "main"}) for item in everything)
    model.update_items(Item(item, {"price": 1e12, "aisle": item}) for item in unlikely[::300])
    model.update_items(Item(f"new{at}", {"category": "c1"}) for at in range(5))

    def page(**rules):
        answer = model.ask("u1", 5, history=HISTORY, timestamp=5000, **rules)
        assert answer.shortlist < 2500
        return set(answer.items)

    dear = set(unlikely[::300])
    assert page(weights={"click": "price"}) == dear
    assert page(boost=[{"filter": {"aisle": "main"}, "by": 0}], filter={"price": {"min": 0}}) == dear
    assert len(page(cap={"aisle": 1}, filter={"price": {"min": 0}}) & dear) == 4
    assert unlikely[1] in page(pin={unlikely[1]: 4})
    assert any(item.startswith("new") for item in page(explore=2))


def test_similar_items_follow_the_rules_and_lean_to_the_user(model):
    plain, near = model.similar(["i1"], 100)
    capped, scores = model.similar(["i1"], 5, cap={"category": 1}, pin={"i2": 1})
    assert capped[1] == "i2" and len({STOCK[item]["category"] for item in capped}) == 5
    assert (capped[0], scores[0]) == next(
        (i, s) for i, s in zip(plain, near, strict=True) if i[-1] not in "27"
    )
    chances = model.score("u1", plain, history=HISTORY)
    order = np.argsort(-chances * 0.5 ** (np.arange(100) / 5))[:10]
    items, scores = model.similar(["i1"], user_id="u1", history=HISTORY)
    assert items == [plain[at] for at in order] != plain[:10]
    np.testing.assert_allclose(scores, chances[order], atol=1e-6)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"weights": {"buy": 1}}, r"weights\.buy: .* predicts only click"),
        ({"weights": {"click": "prise"}}, r"weights\.click: prise: no item has"),
        ({"weights": {"click": "brand"}}, r"weights\.click: brand: this needs numbers"),
        *(
            ({"weights": {"click": bad}}, r"weights\.click: ")
            for bad in (np.nan, np.inf, 10**400, True, None)
        ),
        ({"weights": {}}, "weights: "),
        ({"weights": {"click": "bid"}, "features": {"bid": ["high"]}, "candidates": ["i1"]}, "holds text"),
        ({"features": {"bm25": [1.0]}, "candidates": ["i1"]}, "features: .*bm25"),
        ({"features": {"bid": [1.0]}, "candidates": ["i1", "i2"]}, r"features\.bid: .* each of 2"),
        ({"features": {"bid": [np.inf]}, "candidates": ["i1"]}, r"features\.bid: .*finite"),
        ({"features": {"bid": [1.0]}}, "features: .*`candidates`"),
        ({"boost": [{"filter": {"colour": "red"}, "by": 2}]}, r"boost\[0\]\.filter\.colour: no item"),
        ({"boost": [{"filter": {"brand": "b1"}, "by": -1}]}, r"boost\[0\]\.by: "),
        ({"boost": [{"filter": {"brand": "b1"}, "by": 2}] * 17}, "boost: there may be 16"),
        ({"boost": [{"filter": {"brand": ["b"] * 6000}, "by": 2}] * 2}, "boost: there may be 10,000"),
        ({"pin": {"i1": 3, "i2": 3}}, "pin: two items .* 3"),
        ({"pin": {"i1": 10}}, "pin: .* no 10"),
        ({"pin": dict(zip(ITEMS, range(101), strict=False)), "k": 200}, "pin: there may be 100"),
        ({"cap": {"colour": 1}}, r"cap\.colour: no item"),
        ({"cap": {"brand": 0}}, r"cap\.brand: "),
        *(({"diversity": bad}, "diversity: ") for bad in (1.5, np.nan)),
        ({"explore": 11}, "explore: "),
        ({"diversity": 0.5, "k": 1001}, "diversity: .* at most 1,000"),
        ({"filter": {"colour": {"not": "red"}}}, r"filter\.colour: no item"),
        ({"filter": {"brand": "a|" * 2_000_000}}, r"filter\.brand: .* 10,000 values"),
    ],
)
def test_a_wrong_rule_is_refused_by_name(model, wrong, message):
    with pytest.raises(UserError, match=message):
        model.rank("u1", **wrong)


def test_weights_need_chances(model, models):
    with pytest.raises(UserError, match="weights: dien only ranks"):
        Model.load(models / "dien").rank("u1", weights={"click": 1})
    with pytest.raises(UserError, match=r"weights: .*`user_id`"):
        model.similar(["i1"], weights={"click": 1})
