"""What training gives a shop's pages: items that go together, and new items ranked by their vectors."""

import json

import duckdb
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from penchant import Model, simulation
from penchant.errors import UserError
from penchant.records.history import Item
from penchant_train.data.loading import Sources
from penchant_train.data.neighbours import neighbours_in
from penchant_train.export.publishing import export
from penchant_train.models.recipe import recipe_for
from penchant_train.models.scorer import Scorer
from penchant_train.training.pipeline import train
from penchant_train.training.trainer import untrained_scorer
from support.apps import make_app, running
from support.datasets import SMALL, dataset_of, write_csv

KINDS, ITEMS, DIMENSIONS = 12, 240, 384
HOUR = 3600


def embeddings(first, count):
    """As a text model's: a large common part, a part for the item's kind, and as much noise."""
    kinds = np.random.default_rng(0).normal(size=(KINDS + 1, DIMENSIONS))
    noise = np.random.default_rng(first + 1).normal(size=(count, DIMENSIONS))
    return ((3 * kinds[-1] + kinds[np.arange(first, first + count) % KINDS] + noise) / 60).round(5).tolist()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    events = simulation.write(folder / "events.csv", simulation.Shop(300, ITEMS).events(6000))
    lines = (json.dumps({"item_id": at, "text": each}) for at, each in enumerate(embeddings(0, ITEMS)))
    (folder / "items.jsonl").write_text("\n".join(lines))
    sources = Sources(events, folder / "items.jsonl", item_features=["text:vector"])
    return train(sources, "dien", folder / "models", device="cpu", epochs=3, batch_size=256, **SMALL)


@pytest.fixture
def model(trained):
    model = Model.load(trained["bundle"])
    model.update_items(Item(f"new{at}", {"text": each}) for at, each in enumerate(embeddings(ITEMS, 120)))
    return model


def test_items_that_were_never_trained_on_rank_by_their_vectors(model):
    new, aucs = [f"new{at}" for at in range(120)], []
    for kind in range(KINDS):
        scores = model.score("stranger", new, history=[kind + KINDS * place for place in range(4)])
        aucs.append(roc_auc_score(np.arange(120) % KINDS == kind, scores))
    assert np.mean(aucs) > 0.85


def test_a_vector_of_the_wrong_length_is_refused_and_nothing_is_stored(trained, tmp_path):
    right = {"item_id": "a", "text": embeddings(ITEMS, 1)[0]}
    with running(make_app(trained["bundle"].rsplit("dien", 1)[0], tmp_path)) as server:
        for wrong in ([0.1, 0.2], "words", ["a"] * DIMENSIONS):
            reply = server.http.post("/v1/items", json={"items": [right, {"item_id": "b", "text": wrong}]})
            assert reply.status_code == 422 and reply.json()["error"].startswith("items[1].text: ")
        assert server.http.get("/v1/items/a").status_code == 404
        server.post("/v1/items", items=[right])
        assert server.http.get("/v1/items/a").json() == right | {"available": True}


def fitted(folder, items):
    dataset = dataset_of(folder, [("u", "a", 1), ("u", "b", 2)], items=items, item_features=["v:vector"])
    return untrained_scorer(dataset, recipe_for("dien"), np.arange(2)).card.item_features[0]


@pytest.mark.parametrize("cell", ["[{}, {}]", "{},{}", "{} {}", "{}|{}", "parquet"])
def test_a_vector_is_read_as_files_write_it(tmp_path, cell):
    vectors = {"a": (1, -0.25), "b": (3, -0.25)}
    if cell == "parquet":
        items = tmp_path / "items.parquet"
        duckdb.sql(
            "FROM (VALUES ('a', [1, -0.25]::FLOAT[2]), ('b', [3, -0.25])) AS t(item_id, v)"
        ).to_parquet(str(items))
    else:
        rows = [(item, cell.format(*vector)) for item, vector in vectors.items()]
        items = write_csv(tmp_path / "items.csv", rows, ("item_id", "v"))
    assert fitted(tmp_path, items).centre == (2, -0.25)


@pytest.mark.parametrize(
    ("cell", "message"), [("1|2|3", "of 2 and of 3 numbers"), ("1|nan", "'1|nan' is not")]
)
def test_training_names_a_wrong_vector(tmp_path, cell, message):
    with pytest.raises(UserError, match=f"the column v .*{message}"):
        fitted(tmp_path, write_csv(tmp_path / "items.csv", [("a", "1|2"), ("b", cell)], ("item_id", "v")))


def test_an_items_companion_goes_best_with_it(model, trained, tmp_path):
    found = [str(item + KINDS) in model.similar([item], 3)[0] for item in range(60)]
    assert np.mean(found) > 0.8
    exported_again = Model.load(export(Scorer.load(trained["checkpoint"]), tmp_path))
    assert exported_again.similar([0, 1])[0] == model.similar([0, 1])[0]


def test_near_vectors_fill_the_list_and_serve_new_items(model):
    model.update_items([Item("24", {}, available=False), Item.deletion("36")])
    items, scores = model.similar([0, "never"], 999, exclude=[12])
    assert sorted(items) == sorted({*model.catalogue.vocabulary.ids} - {"0", "12", "24", "36"})
    assert (np.diff(scores) <= 0).all() and scores[0] > 0 > scores[-1]
    kinds = [int(item.removeprefix("new")) % KINDS for item in model.similar(["new5"])[0]]
    assert kinds.count(5) >= 8
    assert model.similar(["never", 36])[0] == model.similar([])[0] == []


def test_one_visit_counts_for_more_than_one_user(tmp_path):
    rows = [("u", "a", 0), ("u", "b", 60), ("u", "c", 5 * HOUR), ("v", "d", 0), ("v", "d", 9)]
    dataset = dataset_of(tmp_path, [(user, item, 1_700_000_000 + time) for user, item, time in rows])
    found, vocabulary = neighbours_in(dataset), dataset.items.vocabulary
    lists = {
        item: vocabulary.ids_at(found.rows[row][found.strengths[row] > 0])
        for item, row in zip("acd", vocabulary.rows("acd"), strict=True)
    }
    assert lists["a"] == ["b", "c"] and sorted(lists["c"]) == ["a", "b"] and lists["d"] == []
