import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from penchant import Model
from penchant.bundles.features import BLANK, UNSEEN, Feature
from penchant.errors import UserError
from penchant.records.history import Item
from penchant_train.data.columns import fit_feature
from penchant_train.data.entities import Column
from penchant_train.data.loading import Sources
from penchant_train.models.scorer import Scorer
from penchant_train.training.pipeline import train
from support.datasets import write_csv

SIZE = Feature("size", "categorical", ("3", "true", "007"))
GENRES = Feature("genres", "multi", ("drama", "war"))
PRICE = Feature("price", "numeric", knots=(0, 10, 30))


@pytest.mark.parametrize(
    ("feature", "values", "bag"),
    [
        (SIZE, [3, 3.0, "3", " 3.0 "], [(2, 1)]),
        (SIZE, [True, "True", "TRUE"], [(3, 1)]),
        (SIZE, ["007"], [(4, 1)]),
        (SIZE, [7, "other"], [(UNSEEN, 1)]),
        (GENRES, [None, "", " ", [], "|"], [(BLANK, 1)]),
        (GENRES, ["drama|war", ["drama", "war"], "drama | war|drama"], [(2, 0.5), (3, 0.5)]),
        (PRICE, [15, "15", "1.5e1"], [(3, 0.75), (4, 0.25)]),
        (PRICE, [-5], [(2, 1)]),
        (PRICE, [30, 1e300], [(4, 1)]),
        (PRICE, ["n/a", "nan", float("inf")], [(UNSEEN, 1)]),
    ],
)
def test_every_spelling_of_a_value_gives_one_bag(feature, values, bag):
    assert [feature.bag(value) for value in values] == [bag] * len(values)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from([SIZE, GENRES, PRICE]), st.text() | st.floats() | st.integers() | st.lists(st.text()))
def test_any_value_is_a_weighted_mean_of_rows_of_the_table(feature, value):
    rows, weights = zip(*feature.bag(value), strict=True)
    assert all(0 <= row < feature.size for row in rows)
    assert min(weights) >= 0 and sum(weights) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "texts", "kind"),
    [
        ("hour", [str(hour) for hour in range(24)], "categorical"),
        ("price", ["1.5", "2", "9.99"], "numeric"),
        ("price", [*map(str, range(100)), "n/a"], "numeric"),
        ("category", [str(code) for code in range(100)], "categorical"),
        ("brand_id", [str(code) for code in range(100)], "categorical"),
        ("genres", ["war", "drama|war"], "multi"),
    ],
)
def test_a_columns_kind_follows_its_values(name, texts, kind):
    assert fit_feature(name, None, Column.of(texts), np.arange(len(texts))).kind == kind


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Clicks follow the item's price and genres, the user's plan and the request's hour, and nothing else."""
    folder, random = tmp_path_factory.mktemp("features"), np.random.default_rng(0)
    items = [
        (item, round(random.uniform(1, 99), 2), ["war|drama", "drama", ""][item % 3]) for item in range(300)
    ]
    events = []
    for at in range(12_000):
        user, (item, price, genres), hour = (
            at % 400,
            items[random.integers(300)],
            round(random.uniform(0, 24), 1),
        )
        logit = (50 - price) / 25 + 2 * ("war" in genres) + 2 * (user % 2) + (hour - 12) / 6 - 2
        events.append((user, item, 1_700_000_000 + at, int(random.logistic() < logit), hour, "leak"))
    sources = Sources(
        write_csv(
            folder / "log.csv", events, ("user_id", "item_id", "timestamp", "label", "Local Hour", "dwell")
        ),
        write_csv(folder / "items.csv", items, ("item_id", "price", "genres")),
        write_csv(
            folder / "users.csv", [(u, ["free", "paid"][u % 2]) for u in range(402)], ("user_id", "plan")
        ),
        context=["Local Hour"],
        item_features=["price", "genres"],
        user_features=["plan"],
    )
    return train(sources, "dien", folder, history_length=3)


def test_features_of_every_kind_reach_the_score(trained):
    model = Model.load(trained["bundle"])
    new = {"cheap": (5, ["drama"]), "dear": (95, ["drama"]), "war": (95, ["drama", "war"])}
    model.update_items(
        Item(name, {"price": price, "genres": genres}) for name, (price, genres) in new.items()
    )

    def score(user="400", item="dear", hour=12):
        return model.score(user, [item], context={"local_hour": hour})[0]

    for better in (score(item="cheap"), score(item="war"), score(user="401"), score(hour=23)):
        assert better > 2 * score()


def test_serving_transforms_features_as_training_did(trained):
    model, scorer = Model.load(trained["bundle"]), Scorer.load(trained["checkpoint"])
    for context in ({"local_hour": 7.25}, {"local_hour": "30"}, {"local_hour": None}, {}):
        request = {
            "user_id": "7",
            "candidates": ["0", "1", "2", "?"],
            "history": ["5", "?"],
            "context": context,
        }
        np.testing.assert_allclose(model.score(**request), scorer.score(**request), atol=1e-5)


@pytest.mark.parametrize(
    ("context", "message"),
    [({"local_huor": 3}, "no 'local_huor'.*local_hour"), ({"local_hour": "noon"}, "number")],
)
def test_bad_context_is_refused(trained, context, message):
    with pytest.raises(UserError, match=message):
        Model.load(trained["bundle"]).score("1", ["1"], context=context)


@pytest.mark.parametrize("kind", ["categorical", "multi"])
def test_a_new_feature_has_one_value_across_case_and_unicode_forms(kind):
    column = Column.of(["free", "FREE", "caf\u00e9", "cafe\u0301"])
    plan, sku = (fit_feature(name, kind, column, np.arange(4)) for name in ("plan", "sku_code"))
    assert (len(plan.values), len(sku.values)) == (2, 4)
    assert plan.bag("Free") == plan.bag("FREE") != plan.bag("other")
    assert plan.bag("CAF\u00c9") == plan.bag("cafe\u0301") != plan.bag("other")
    assert sku.bag("Free") == sku.bag("other")
    released = Feature("plan", kind, ("FREE", "free"))
    assert released.bag("FREE") != released.bag("free") != released.bag("Free")
