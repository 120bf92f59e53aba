"""`penchant.Model`: ranking, ids and the live catalogue."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from penchant import Model
from penchant.catalogue.vocabulary import Vocabulary
from penchant.errors import BundleError, UserError
from penchant.records.history import Item
from penchant.scoring.query import Query
from penchant.system.cpus import available_cpus
from penchant.system.hashing import keys_of
from penchant_train.export.publishing import export
from penchant_train.models.random_weights import random_scorer
from support.bundles import publish_random

ITEMS = [f"i{item}" for item in range(200)]
HISTORY = ITEMS[:7]


@pytest.fixture(params=["dien", "rtcn"])
def model(request, models):
    return Model.load(models / request.param)


@pytest.mark.parametrize("kind", ["dien", "din", "rtcn", "lr", "fm", "widedeep", "deepfm"])
def test_ranking_gives_the_order_of_the_scores(tmp_path, kind):
    model = Model.load(publish_random(tmp_path, kind, items=1500))
    unseen = [f"i{item}" for item in range(7, 1500)]
    score_of = dict(zip(unseen, model.score("u1", unseen, history=HISTORY), strict=True))
    for candidates in (None, unseen[::-1]):
        for k in (1, 25, 5000):
            items, scores = model.rank("u1", k, candidates=candidates, history=HISTORY)
            np.testing.assert_allclose(scores, sorted(score_of.values(), reverse=True)[:k], atol=1e-6)
            np.testing.assert_allclose(scores, [score_of[item] for item in items], atol=1e-6)
            assert len(set(items)) == len(items)


def test_ranking_drops_repeats_and_exclusions_and_names_unknown_items(model):
    answer = model.answer(Query("u1", ["i1", "x", "i2", "i1", "x"], k=9, exclude=["i2"]))
    assert sorted(answer.items) == ["i1", "x"] and answer.unknown_items == ["x"]
    assert model.rank("u1", 3, exclude=ITEMS)[0] == []


def test_threads_change_no_score(models):
    one, many = (Model.load(models / "dien", threads=threads) for threads in (1, 3))
    request = {"user_id": "u1", "candidates": ITEMS * 20, "history": ITEMS}
    np.testing.assert_allclose(many.score(**request), one.score(**request), atol=1e-6)


def test_ids_are_strings_or_integers(model):
    model.update_items([Item("12", {"category": "c1"})])
    expected = model.score("5", ["12"], history=["12"])
    assert expected != model.score("5", ["13"], history=["13"])
    for ids in ([12], np.array([12]), (np.int32(12),), np.array(["12"])):
        assert model.score(5, ids, history=ids) == expected
    for bad in ([12.0], [True], [None], "12"):
        with pytest.raises(UserError, match="id"):
            model.score("u1", bad)
    assert model.score("u1", []).shape == (0,)


@pytest.mark.parametrize("kind", ["dien", "rtcn"])
def test_changed_and_new_items_score_as_if_exported_that_way(tmp_path, kind):
    scorer = random_scorer(kind)
    model = Model.load(export(scorer, tmp_path))
    model.update_items([Item("i0", {"Category": "c3"}), Item("new", {"category": "c1", "title": "New"})])
    rows, codes = scorer.items.vocabulary.rows(["i0", "i3", "i1"]), scorer.items.attributes["category"].codes
    codes[rows[0]] = codes[rows[1]]
    # i1 is in c1: without its id and its prior, it is the new item.
    scorer.prior[rows[2]] = scorer.prior[1]
    for embedding in filter(None, (scorer.history, scorer.candidate)):
        embedding.trained[rows[2]] = False
    np.testing.assert_allclose(
        model.score("u1", ["i0", "new", "i9"], history=["new", "i0"]),
        scorer.score("u1", ["i0", "i1", "i9"], ["i1", "i0"]),
        atol=1e-5,
    )


def test_loading_the_whole_catalogue_again_copies_no_vector(model):
    model.update_items(
        Item(item, {"category": f"c{at % 5}", "brand": "unused"}) for at, item in enumerate(ITEMS)
    )
    assert model.catalogue.candidate.own_rows == 0
    assert model.catalogue.attributes("i1") == {"category": "c1", "brand": "unused"}


def test_a_large_vocabulary_finds_every_id_as_a_small_one_does():
    ids = [f"item-{number}" for number in range(30_000)]
    vocabulary = Vocabulary(ids)
    asked = [*ids[::-1], "late", "never", ""]
    assert vocabulary.rows(asked).tolist() == [*range(30_001, 1, -1), 1, 1, 1]
    vocabulary.append("late")
    assert vocabulary.rows(asked).tolist() == [vocabulary.row(id_) for id_ in asked]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab0é\ud800", max_size=3), min_size=1, unique=True),
    st.lists(st.text("ab0é\0", max_size=3)),
)
def test_a_large_vocabulary_agrees_with_a_dict_on_any_text(ids, others):
    for asked in (ids, others, ids + others):
        assert Vocabulary(ids).rows_of_keys(keys_of(asked)).tolist() == Vocabulary(ids).rows(asked).tolist()


CHANGES = st.builds(
    Item,
    st.sampled_from(["i0", "i199", "a", "b", "c"]),
    st.fixed_dictionaries({}, optional={"category": st.sampled_from(["c0", "c4", "odd", None])}),
    st.sampled_from([True, False, None]),
)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(CHANGES, max_size=12))
def test_a_run_of_changes_equals_its_outcome(models, changes):
    stepwise, at_once = Model.load(models / "rtcn"), Model.load(models / "rtcn")
    outcome = {}
    for change in changes:
        stepwise.update_items([change])
        _, attributes, available = outcome.get(change.item_id, Item("", {}, True))
        available = available if change.available is None else change.available
        outcome[change.item_id] = Item(change.item_id, attributes | change.attributes, available)
    at_once.update_items(outcome.values())
    on_sale = {*ITEMS, *outcome} - {item.item_id for item in outcome.values() if not item.available}
    items, scores = stepwise.rank("u1", 999)
    assert set(items) == on_sale == set(stepwise.rank("u1", 999, candidates=[*ITEMS, *outcome])[0])
    np.testing.assert_allclose(scores, at_once.score("u1", items), atol=1e-6)


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "150000 100000\n"}, 1),
        ({"cpu.max": "20000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_threads_follow_the_containers_quota(tmp_path, monkeypatch, files, most):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path) == (most or 64)


def test_load_follows_the_pin_as_a_server_does(tmp_path):
    for _ in range(2):
        publish_random(tmp_path, "rtcn")
    pin = tmp_path / "rtcn" / "pin"
    pin.write_text("1\n")
    assert Model.load(pin.parent).version == 1
    assert Model.load(pin.parent / "2").version == 2
    for wrong in ("7", "newest"):
        pin.write_text(wrong)
        with pytest.raises(BundleError, match="Pin a version that exists"):
            Model.load(pin.parent)
