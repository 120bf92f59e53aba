"""`import_model`, against DeepCTR-Torch itself."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from penchant import Model
from penchant.bundles.repository import versions
from penchant.errors import UserError
from penchant.records.history import Item
from penchant_train import import_model
from support.deepctr import (
    CONTEXT,
    DIEN,
    DIN,
    ITEMS,
    PAIRED,
    STEPS,
    USERS,
    DeepFM,
    DenseFeat,
    SparseFeat,
    enlarged,
    every_column,
    histories,
    inputs,
    item_columns,
    library_scores,
    sequence,
    write_table,
)

HISTORY = [7, 0, 19, 3, 3, 12, 8]
CANDIDATES = list(ITEMS)


@pytest.fixture
def publish(tmp_path):
    """Imports with the usual files and names, unless told otherwise."""
    files = {
        "items": write_table(tmp_path / "items.csv", ITEMS.values()),
        "users": write_table(tmp_path / "users.csv", USERS.values()),
    }

    def run(model, **options):
        user = "user_id" if "user_id" in model.feature_index else None
        return import_model(model, tmp_path / "models", **{"item": "item_id", "user": user} | files | options)

    return run


def assert_same_scores(bundle, source, context=CONTEXT, further=None):
    models = [Model.load(bundle, engine=engine, device="cpu") for engine in ("onnx", "auto")]
    for length in (0, 1, 2, STEPS - 1, STEPS, STEPS + 1):
        user, history = length % len(USERS), HISTORY[:length]
        expected = library_scores(source, user, CANDIDATES, history, further or context)
        assert np.ptp(expected) > 0.01
        for model in models:
            scores = model.score(user, CANDIDATES, history=history, context=context)
            np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)
    return models[-1]


@pytest.mark.parametrize(
    ("kind", "options", "fused"),
    [
        (DIEN, {}, {"attend"}),
        (DIEN, {"gru_type": "AIGRU", "att_activation": "prelu", "use_bn": True}, {"attend", "evolve"}),
        (DIEN, {"gru_type": "AGRU", "att_activation": "sigmoid", "dnn_activation": "prelu"}, {"evolve"}),
        (DIEN, {"gru_type": "AUGRU", "att_weight_normalization": False}, {"attend", "evolve"}),
        (DIN, {}, set()),
        (
            DIN,
            {"att_weight_normalization": True, "att_activation": "relu", "att_hidden_size": [9]},
            {"attend"},
        ),
        (DIN, {"dnn_use_bn": True, "dnn_activation": torch.nn.Tanh, "att_activation": "linear"}, {"attend"}),
    ],
)
def test_the_bundle_gives_the_librarys_scores(publish, kind, options, fused):
    source = enlarged(kind(every_column(), PAIRED, **options))
    model = assert_same_scores(publish(source), source)
    assert (model.name, model.manifest.labels) == (kind.__name__.lower(), "imported")
    assert model.manifest.kernel.keys() - {"encode", "head"} == fused
    assert model.engine.name == ("fused" if fused else "onnx")


def test_a_trained_dien_keeps_its_scores_and_can_train_on(publish):
    random = np.random.default_rng(0)
    requests = [
        (row % 5, random.integers(20), random.integers(20, size=1 + row % STEPS).tolist(), CONTEXT)
        for row in range(512)
    ]
    labels = np.array([candidate % 4 == history[-1] % 4 for _, candidate, history, _ in requests], float)
    columns = every_column() + histories("neg_hist")
    source = DIEN(columns, PAIRED, gru_type="AUGRU", use_negsampling=True, init_std=0.2, dnn_dropout=0.1)
    source.compile(torch.optim.Adam(source.parameters(), 0.01), "binary_crossentropy")
    source.fit(inputs(source, requests), labels, batch_size=128, epochs=4, verbose=0)
    source.train()
    numbers = torch.get_rng_state()

    bundle = publish(source)

    assert source.training
    assert all(weight.requires_grad for weight in source.parameters())
    assert torch.equal(torch.get_rng_state(), numbers)
    assert_same_scores(bundle, source)


@pytest.mark.parametrize(
    "columns",
    [
        pytest.param([*item_columns(), sequence("hist_item_id", 20, 5), histories()[1]], id="own table"),
        pytest.param([*item_columns(), *reversed(histories())], id="another order"),
        pytest.param(
            [
                SparseFeat("cate_id", 4, 3, group_name="b"),
                SparseFeat("user_id", 5, 6),
                SparseFeat("item_id", 20, 5),
                SparseFeat("gender", 2, 2, group_name="b"),
                *histories(),
            ],
            id="groups",
        ),
    ],
)
def test_columns_are_read_as_the_library_arranges_them(publish, columns):
    source = enlarged(DIN(columns, PAIRED, att_weight_normalization=True))
    assert_same_scores(publish(source), source, context={})


def test_lists_and_vectors_are_context(publish):
    further = [
        sequence("tags", 6, 2, length=None),
        DenseFeat("place", 2),
        sequence("ads", 3, 2, length="count"),
    ]
    source = enlarged(DIN([*item_columns(), *histories(), *further], PAIRED))
    bundle = publish(source)
    sent = {"tags": ["5", "2"], "ads": "0|1", "place_0": -1.5, "place_1": 2}
    assert_same_scores(bundle, source, sent, {"tags": [5, 2], "ads": [0, 1], "count": 2, "place": [-1.5, 2]})
    assert_same_scores(bundle, source, context={})


@pytest.mark.parametrize("name", ["Device", "Device Type", "device-type", "_device", "GERÄT", "größe"])
def test_a_context_column_may_be_spelt_in_any_way(publish, name):
    further = [SparseFeat(name, 3, 4), DenseFeat("Hour"), DenseFeat("Geo Point", 2)]
    source = enlarged(DIN([*item_columns(), *histories(), *further], PAIRED))
    sent = {name: 2, "hour": 0.4, "Geo Point_0": -1.5, "geo_point_1": 2}
    assert_same_scores(publish(source), source, sent, {name: 2, "Hour": 0.4, "Geo Point": [-1.5, 2]})


@pytest.mark.parametrize("names", [("Device", "device"), ("Brand", "brand")])
def test_columns_that_differ_only_in_spelling_are_refused(publish, names):
    source = DIN([*item_columns(), *histories(), *(SparseFeat(name, 3, 2) for name in names)], PAIRED)
    with pytest.raises(UserError, match=f"'{names[0]}' and '{names[1]}' are both"):
        publish(source)


def test_vocabularies_give_the_rows_their_names(publish, tmp_path):
    source = enlarged(DIEN(every_column(), PAIRED, gru_type="AUGRU"))
    kinds = np.array(["hat", "bag", "shoe", "coat"])
    catalogue = [
        item | {"item_id": f"sku-{row}", "cate_id": kinds[row % 4], "Title": f"Thing {row}"}
        for row, item in ITEMS.items()
        if row
    ]
    newer = catalogue[4] | {"item_id": "sku-new"}
    bundle = publish(
        source,
        items=write_table(tmp_path / "named.csv", [newer, *catalogue]),
        users=write_table(tmp_path / "people.csv", [USERS[3] | {"user_id": "ann"}]),
        vocabularies={
            "item_id": [None, *(f"sku-{row}" for row in range(1, 20))],
            "cate_id": kinds,
            "user_id": {"ann": 3},
            "device": {"phone": np.int64(2), "tablet": 2, "laptop": 0},
        },
        behaviors=["buy"],
        name="shop",
    )
    model = Model.load(bundle, engine="onnx")

    def score(*candidates):
        return model.score(
            "ann", candidates, history=["sku-9", "sku-2"], context=CONTEXT | {"device": "tablet"}
        )

    np.testing.assert_allclose(score("sku-5", "sku-6"), library_scores(source, 3, [5, 6], [9, 2]), atol=1e-5)
    assert (model.name, model.rule.behaviors) == ("shop", ("buy",))
    assert model.catalogue.attributes("sku-5")["title"] == "Thing 5"

    with torch.no_grad():  # an item without a row is the mean of the real ones, with its own attributes
        table = source.embedding_dict["item_id"].weight
        table[5] = table[1:].mean(0)
    model.update_items([Item("sku-newest", {"cate_id": "bag", "brand": "2", "price": 0.25})])
    expected = library_scores(source, 3, [5, 5], [9, 2])
    np.testing.assert_allclose(score("sku-new", "sku-newest"), expected, atol=1e-5)


def test_a_blank_that_was_encoded_keeps_its_row(publish):
    source = enlarged(DIN(every_column(), PAIRED))
    bundle = publish(source, vocabularies={"device": ["phone", "laptop", np.nan]})
    assert_same_scores(bundle, source, context={}, further={"device": 2, "hour": 0})


def test_spare_rows_are_not_ranked(publish, tmp_path):
    source = enlarged(DIN([SparseFeat("item_id", 20, 5), histories()[0]], ["item_id"]))
    listed = write_table(tmp_path / "listed.csv", [{"item_id": row} for row in (4, 2, 9)])
    assert sorted(Model.load(publish(source, items=listed)).rank("u", 30)[0]) == ["2", "4", "9"]
    assert len(Model.load(publish(source, items=None, users=None)).rank("u", 30)[0]) == 20


def test_a_model_that_computes_something_else_is_not_published(publish, tmp_path):
    class Cooler(DIN):
        def forward(self, rows):
            return super().forward(rows) * 0.9999

    with pytest.raises(UserError, match="misses its source's scores"):
        publish(enlarged(Cooler(every_column(), PAIRED)))
    assert versions(tmp_path / "models" / "din") == []


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DeepFM(item_columns(), item_columns()), "not a DeepFM"),
        (lambda: DIEN(every_column(), PAIRED, task="regression"), "task='regression'"),
        (lambda: DIEN(every_column(), PAIRED, dnn_activation=torch.nn.Softmax), "dnn_activation=Softmax"),
        (
            lambda: DIN([*every_column(), sequence("tags", 6, 2, length=None, combiner="max")], PAIRED),
            "'max'",
        ),
        (lambda: DIN([*every_column(), sequence("tags", 6, 2, length=None, maxlen=33)], PAIRED), "maxlen=33"),
        (lambda: DIN([*every_column(), sequence("dwell", 6, 2)], PAIRED), "dwell follows the history"),
        (lambda: DIEN([sequence("tags", 6, 2, length="count"), *every_column()], PAIRED), "length_name"),
        (lambda: DIEN(every_column(), [*PAIRED, "brand"]), "history_feature_list"),
        (lambda: DIN(every_column(), [*PAIRED, "brand"]), "history_feature_list"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(publish, build, message):
    with pytest.raises(UserError, match=message):
        publish(build())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"item": "sku"}, "item='sku'.*item_id, cate_id"),
        ({"user": "item_id"}, "user='item_id'.*gender"),
        ({"items": None}, "each item's cate_id"),
        ({"items": [{"item_id": 1}]}, "cate_id, which .* lacks"),
        ({"items": "nowhere.csv"}, "nowhere.csv"),
        ({"items": ITEMS}, "paths, not a dict"),
        ({"items": [ITEMS[1] | {"item_id": "sku-1"}]}, "'sku-1' is none of the model's row numbers"),
        ({"items": [ITEMS[1], ITEMS[2] | {"cate_id": 4}]}, "cate_id '4' is none .* 0 to 3"),
        ({"items": [ITEMS[1] | {"price": "free"}]}, "'free' is no number"),
        ({"items": [ITEMS[1] | {"cate_id": ""}]}, "no item has a value"),
        ({"items": [ITEMS[1] | {"age": 3}]}, "age is a column of both"),
        ({"vocabularies": {"cate_id": {"hat": 0}}}, "no cate_id is in vocabularies"),
        ({"vocabularies": {"cate_id": ["a", "b", "c"]}}, "3 values for 4 rows"),
        ({"vocabularies": {"cate_id": ["a", "b", "c", "a"]}}, "'a' at rows 0 and 3"),
        ({"vocabularies": {"cate_id": {"a": 4}}}, "the rows are 0 to 3"),
        ({"vocabularies": {"cate_id": {}}}, "names no row"),
        ({"vocabularies": {"cate_id": "ids.txt"}}, "is a str"),
        ({"vocabularies": {"colour": []}}, "'colour' is none of"),
        ({"behaviors": "buy"}, "is a list"),
    ],
)
def test_a_mistake_in_the_call_is_explained(publish, tmp_path, options, message):
    if isinstance(options.get("items"), list):
        options = {"items": write_table(tmp_path / "other.csv", options["items"])}
    with pytest.raises(UserError, match=message):
        publish(DIN(every_column(), PAIRED), **options)
    assert versions(tmp_path / "models" / "din") == []


def test_importing_the_package_loads_no_torch():
    check = "import sys, penchant_train, penchant_train.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
