"""Ranking a catalogue: filters, the shortlist, and items that have gone."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from penchant import Model
from penchant.errors import TooMuchWork, UserError
from penchant.records.history import DELETED, Item
from penchant.scoring.query import Query
from support.bundles import publish_random

ITEMS = [f"i{item}" for item in range(200)]
HISTORY = ITEMS[:7]
STOCK = {
    item: {"category": f"c{at % 5}", "tags": [f"t{at % 2}", f"t{at % 7}"], "price": f"${at / 4:.2f}"}
    for at, item in enumerate([*ITEMS, "new-1", "new-2"])
}


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "signals"])
def bundle(request, tmp_path_factory):
    return publish_random(tmp_path_factory.mktemp("models"), signals=request.param)


@pytest.fixture(scope="module")
def stocked(bundle):
    model = Model.load(bundle)
    model.update_items(Item(item, attributes) for item, attributes in STOCK.items())
    return model


FILTERS = st.fixed_dictionaries(
    {},
    optional={
        "category": st.lists(st.sampled_from(["c0", "c1", "c4", "none"]), min_size=1),
        "tags": st.lists(st.sampled_from(["t0", "t1", "t6"]), min_size=1),
        "price": st.fixed_dictionaries({"min": st.integers(0, 25)}, optional={"max": st.integers(25, 60)}),
    },
)


def matches(attributes, filter):
    price, bounds = float(attributes["price"][1:]), filter.get("price", {})
    return (
        attributes["category"] in filter.get("category", [attributes["category"]])
        and set(attributes["tags"]) & set(filter.get("tags", attributes["tags"]))
        and bounds.get("min", price) <= price <= bounds.get("max", price)
    )


@settings(derandomize=True, max_examples=40, deadline=None)
@given(FILTERS, st.sampled_from([None, [*STOCK, "unknown"]]))
def test_a_filtered_ranking_is_the_whole_one_with_the_rest_struck_out(stocked, filter, candidates):
    whole = zip(*stocked.rank("u1", 999, candidates=candidates, history=HISTORY), strict=True)
    kept = [
        (item, score)
        for item, score in whole
        if not filter or (item in STOCK and matches(STOCK[item], filter))
    ]
    items, scores = stocked.rank("u1", 10, candidates=candidates, history=HISTORY, filter=filter)
    assert items == [item for item, _ in kept[:10]]
    np.testing.assert_allclose(scores, [score for _, score in kept[:10]], atol=1e-6)


def test_a_filter_follows_changes_and_reads_values_as_features_do(bundle):
    model = Model.load(bundle)

    def found(**filter):
        return set(model.rank("u1", 999, filter=filter)[0])

    assert len(found(category="c1")) == 40
    model.update_items([Item("i1", {"category": None, "Sale": True, "size": "42.0", "price": "5.50"})])
    model.update_items([Item("new", {"category": "c1", "size": "007"})])
    assert found(Category="c1") == {*ITEMS[6::5], "new"}
    assert found(sale=True) == found(size=42) == found(size="42") == found(price=5.5) == {"i1"}
    assert found(size=7) == set()
    model.update_items([Item.deletion("i1")])
    assert found(sale=True) == found(price={"max": 9}) == set()
    restarted = Model.load(bundle)
    restarted.update_items([Item("i1", {"sale": None})])
    assert restarted.rank("u1", filter={"sale": True})[0] == []


def test_a_filter_reads_any_case_and_unicode_form_but_of_an_identifier(bundle):
    model = Model.load(bundle)
    model.update_items([Item("i1", dict.fromkeys(["shop", "shop_id", "postcode"], "Caf\u00e9"))])
    for name, expected in (("shop", ["i1"]), ("shop_id", []), ("postcode", [])):
        assert model.rank("u1", filter={name: ["caf\u00e9", "CAFE\u0301"]})[0] == expected
        assert model.rank("u1", filter={name: "Caf\u00e9"})[0] == ["i1"]


@pytest.mark.parametrize(
    "filter",
    [
        {"colour": "red"},
        *({"category": wrong} for wrong in (None, [], "", [["c1"]], "x" * 300, {"min": 1})),
        *(
            {"price": wrong}
            for wrong in ({}, {"least": 1}, {"min": "1"}, {"min": 2, "max": 1}, {"max": 10**400})
        ),
    ],
)
def test_a_wrong_filter_is_refused_by_name(stocked, filter):
    with pytest.raises(UserError, match=rf"filter\.{min(filter)}: "):
        stocked.rank("u1", filter=filter)


@pytest.mark.parametrize("signals", [False, True])
def test_a_shortlist_holds_the_best_products_and_scores_them_in_full(tmp_path, signals):
    model = Model.load(publish_random(tmp_path, items=6000, signals=signals), threads=1)
    model.update_items([Item("new", {"category": "c1"}), Item("i9", {"category": "c0"})])
    query = Query("u1", None, HISTORY, k=10, exclude=HISTORY)
    short = model.answer(query)
    assert short.shortlist == 1000 and not set(short.items) & set(HISTORY)
    np.testing.assert_allclose(short.scores, model.score("u1", short.items, history=HISTORY), atol=1e-6)
    assert len(model.answer(Query("u1", None, HISTORY, k=1100)).items) == 1100
    model.shortlister.size = 0
    exact = model.answer(query)
    assert exact.shortlist is None and len(set(exact.items) & set(short.items)) >= 9


def test_a_shortlist_takes_the_favoured_items_whatever_their_products(tmp_path):
    model = Model.load(publish_random(tmp_path, items=6000))
    rows, taste = model.catalogue.on_sale, np.ones(model.catalogue.candidate.base.shape[1], np.float32)
    usual, _ = model.shortlister.choose(Query(k=10), rows, taste, rows[:0])
    favoured = np.setdiff1d(rows, usual)[:3]
    assert set(model.shortlister.choose(Query(k=10), rows, taste, favoured)[0]) == {*usual, *favoured}


def test_a_model_that_is_one_product_stays_exact_on_a_large_catalogue(tmp_path):
    model = Model.load(publish_random(tmp_path, "rtcn", items=6000))
    model.update_items([Item(f"i{at}", {"category": "c0"}, at % 2 == 0) for at in range(0, 900, 3)])
    model.update_items([Item(f"new{at}", {"category": f"c{at}"}) for at in range(5)])
    everything = model.catalogue.vocabulary.ids
    for history in (HISTORY, ["new1"], ["i300", "i600"]):
        answer = model.answer(Query("u1", None, history, k=200))
        assert answer.shortlist is None
        assert answer.items == model.rank("u1", 200, candidates=everything, history=history)[0]


def test_a_work_limit_shortens_the_shortlist_before_it_refuses(bundle):
    model = Model.load(bundle)
    exact = model.work(model.rule.length, None)
    assert model.answer(Query("u1", None, k=5, most_work=exact)).shortlist is None
    assert 100 <= model.answer(Query("u1", None, k=5, most_work=exact - 1)).shortlist < 200
    with pytest.raises(TooMuchWork, match="200 items"):
        model.answer(Query("u1", None, k=5, most_work=exact // 4))


def test_retired_items_cost_no_work_and_deleted_ones_no_vector(bundle):
    model = Model.load(bundle)
    work, before = model.work(20, None), model.rank("u1", 20, history=HISTORY)[0]
    old = [f"old{at}" for at in range(3000)]
    model.update_items(Item(item, {"category": "c1"}, available=False) for item in old)
    assert model.work(20, None) == work and model.catalogue.candidate.own_rows == 3000
    model.update_items(map(Item.deletion, old))
    assert model.catalogue.candidate.own_rows == 0 and len(model.catalogue) == 200
    assert model.rank("u1", 20, history=HISTORY)[0] == before


def memory_of(change):
    tracemalloc.start()
    try:
        change()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_filter_forgets_the_values_that_no_item_has_any_more(models):
    model = Model.load(models / "rtcn")

    def reprice(*days):
        for day in days:
            model.update_items(Item(item, {"price": day * 1000 + at}) for at, item in enumerate(ITEMS))
            assert model.rank("u1", filter={"price": {"max": day * 1000}})[0] == ["i0"]

    reprice(0)
    assert memory_of(lambda: reprice(*range(1, 50))) < 500_000  # all 10,000 values take 2 MB


def test_a_deleted_item_that_no_model_knows_keeps_only_its_id(models):
    model = Model.load(models / "rtcn")
    deletions = (Item.deletion(f"gone-{at}") for at in range(100_000))
    assert memory_of(lambda: model.update_items(deletions)) < 30 * 100_000
    candidates = ["gone-7", "gone-77", "gone"]
    model.update_items([Item("gone-77", {"price": 3})])
    assert model.rank("u1", candidates=candidates)[0] == ["gone"]
    model.update_items([Item("gone-7", {}, available=True), Item("gone", {}), Item.deletion("gone")])
    assert model.rank("u1", candidates=candidates)[0] == ["gone-7"]


def test_a_deleted_item_is_unknown_until_it_is_made_available(bundle):
    model = Model.load(bundle)
    before = model.score("u1", ["i8"], history=HISTORY)
    model.update_items([Item("i8", {"category": "c0", "brand": "b"}), Item.deletion("i8")])
    model.update_items([Item("i8", {"price": 3})])
    answer = model.answer(Query("u1", ["i8", "never"], HISTORY))
    assert answer.unknown_items == ["i8", "never"] and answer.scores[0] == answer.scores[1]
    assert model.catalogue.attributes("i8") == {}
    assert "i8" not in [*model.rank("u1", 999)[0], *model.rank("u1", candidates=["i8"])[0]]
    missed_the_deletion = Model.load(bundle)
    missed_the_deletion.update_items([Item("i8", {"category": "c0", "brand": "b"})])
    for each in (model, missed_the_deletion):
        each.update_items([Item("i8", {DELETED: False}, available=True)])
        assert each.score("u1", ["i8"], history=HISTORY) == before
        assert each.catalogue.attributes("i8") == {"category": "c3"} and "i8" in each.rank("u1", 999)[0]
