"""`penchant train --from`."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from penchant import Model
from penchant.bundles.bundle import Bundle
from penchant.records.history import Activity
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.models.scorer import Scorer
from penchant_train.training.growing import grown, with_earlier_entities
from penchant_train.training.pipeline import train
from support.bundles import publish_random
from support.datasets import SMALL, shop_sources, write_csv
from support.impression_logs import EPOCH, pages, write_log

OLD = pages(0, 1000)
NEW = pages(1000, 1800, items=range(20, 50), users=range(100, 200), devices=("phone", "watch"))
WARM = "train --from models/shop --events log.csv"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    brands = [(f"i{item}", f"b{item // 3}", f"Item {item}") for item in range(40)]
    items = write_csv(folder / "items.csv", brands, ("item_id", "brand", "title"))
    sources = Sources(write_log(folder / "log.csv", OLD), items, context=["device"], item_features=["brand"])
    train(sources, "dien", folder / "models", "shop", user_width=4, **SMALL)
    return folder / "models"


@pytest.fixture
def warm(penchant, first, tmp_path):
    shutil.copytree(first, tmp_path / "models")

    def warm(rows, flags=""):
        write_log(tmp_path / "log.csv", rows)
        return penchant(f"{WARM} {flags}")

    return warm


@pytest.mark.parametrize("rows", [OLD + NEW, NEW], ids=["whole", "newer-part"])
def test_it_learns_what_is_new_and_keeps_what_it_knew(warm, rows):
    done = warm(rows)
    assert (done.code, done.json["bundle"]) == (0, "models/shop/2"), done.err
    before, after = Model.load("models/shop/1"), Model.load("models/shop")
    assert after.rule == before.rule
    assert after.manifest.trained_on == (EPOCH * 1000, NEW[-1][2] * 1000)
    assert after.manifest.context_features[0].values == ("desk", "phone", "watch")
    assert after.catalogue.attributes("i3") == {"brand": "b1", "title": "Item 3"}  # without --items
    assert {"u0", "u199"} <= set(Scorer.load(Path(done.json["checkpoint"])).users.vocabulary.ids)

    def scores(items, device="phone"):
        return after.score("u120", [f"i{item}" for item in items], context={"device": device})

    for items in (range(10), range(40, 50)):  # only in the old rows, and only in the new
        assert scores(items)[::2].mean() > scores(items)[1::2].mean() + 0.05
    assert scores(range(20, 40), "watch").mean() > scores(range(20, 40), "never seen").mean()


def test_growing_changes_no_score(first, tmp_path):
    old = Scorer.load(first / "shop/checkpoints/1.pt")
    dataset = load_dataset(Sources(write_log(tmp_path / "log.csv", NEW), context=["device"]))
    new = grown(old, with_earlier_entities(dataset, old, None), old.recipe)
    assert new.items.vocabulary.ids[:40] != old.items.vocabulary.ids
    for user, device in (("u0", "desk"), ("u120", "phone"), ("u199", "watch")):
        asked = user, ["i0", "i25", "i45", "unknown"], ["i1", "i47", "i30"], {"device": device}
        np.testing.assert_allclose(new.score(*asked), old.score(*asked), atol=1e-6)


def test_a_new_behaviour_gets_weights_of_its_own(tmp_path):
    def log(name, behaviors, first):
        rows = [
            (*row[:3], behaviors[at % len(behaviors)]) for at, row in enumerate(pages(first, first + 300))
        ]
        path = write_csv(tmp_path / name, rows, ("user_id", "item_id", "timestamp", "behavior"))
        return Sources(path, feedback={"clicks": ("view",)})

    made = train(log("old.csv", ["view", "cart"], 0), "fm", tmp_path, epochs=1, signals=False)
    old, later = Scorer.load(Path(made["checkpoint"])), load_dataset(log("new.csv", ["buy", "view"], 300))
    new = grown(old, with_earlier_entities(later, old, None), old.recipe)
    assert new.card.step_behaviors == ("cart", "view", "buy")
    asked = "u1", ["i0", "i1"], ["i2", "i3", "i4"], None, Activity(["cart", "buy", "view"], [1, 2, 3])
    np.testing.assert_allclose(new.trace(*asked)["scores"], old.trace(*asked)["scores"], atol=1e-6)


@pytest.mark.parametrize("user", ["u0", OLD[0][0]], ids=["any", "with-the-earliest-row"])
def test_a_user_who_has_left_the_whole_log_leaves_the_model(warm, user):
    done = warm([row for row in OLD + NEW if row[0] != user])
    assert user not in Scorer.load(Path(done.json["checkpoint"])).users.vocabulary.ids
    assert user not in Bundle(Path(done.json["bundle"])).ids("users")


@pytest.mark.parametrize("rows", [OLD[-100:], OLD + NEW[:20]], ids=["none", "few"])
def test_too_few_new_rows_wait_for_a_later_run(warm, rows):
    assert warm(rows).code == 0
    before, after = Model.load("models/shop/1"), Model.load("models/shop/2")
    assert after.manifest.trained_on == before.manifest.trained_on
    np.testing.assert_allclose(after.score("u1", ["i1", "i2"]), before.score("u1", ["i1", "i2"]), atol=1e-6)


def test_another_kind_of_labels_starts_afresh_and_is_held(warm):
    done = warm([row for row in OLD if row[3]], "--epochs 1")
    assert done.code == 3 and "starts afresh" in done.err and "ranks only" in done.err


@pytest.mark.parametrize("signals", [True, False])
def test_a_log_of_clicks_keeps_the_popularity_and_neighbours_of_earlier_rows(tmp_path, signals):
    sources = shop_sources(tmp_path)
    header, *lines = sources.events.read_text().splitlines()
    lines.sort(key=lambda line: int(line.split(",")[header.split(",").index("timestamp")]))
    for name, part in (("old.csv", lines[:5500]), ("new.csv", lines[5500:])):
        (tmp_path / name).write_text("\n".join([header, *part]))
    old = train(replace(sources, events=tmp_path / "old.csv"), "rtcn", tmp_path, epochs=2, signals=signals)
    new = train(Sources(tmp_path / "new.csv"), None, None, start=tmp_path / "rtcn")
    assert new["bundle"] == str(tmp_path / "rtcn/2")
    before, after = (Scorer.load(Path(made["checkpoint"])) for made in (old, new))
    rows = after.items.vocabulary.rows(before.items.vocabulary.ids)
    assert 0.98 < np.corrcoef(before.prior[2:], after.prior[rows])[0, 1] < 1
    closest = [
        [scorer.items.vocabulary.id_at(row) for row in scorer.neighbours.rows[own, 0]]
        for scorer, own in ((before, slice(2, None)), (after, rows))
    ]
    assert np.mean(np.equal(*closest)) > 0.7


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model rtcn", "--model rtcn differs"),
        ("--history-length 7", "history_length differs"),
        ("--context weather", "--context weather differs"),
        ("--target buy", "--target differs"),
        ("--ignore-column device", "no such column"),
        ("--from models/none", "there is no model at models/none"),
        ("--from models/lr", "not trained by Penchant"),
        ("--from copied/shop", "copied/shop/checkpoints/1.pt"),
    ],
)
def test_a_mistake_is_named(warm, tmp_path, flags, cause):
    if "lr" in flags:
        publish_random(tmp_path / "models", "lr")
    shutil.copytree("models/shop/1", "copied/shop/1")
    done = warm(NEW, flags)
    assert done.code == 2 and cause in done.err
