"""The gate and `penchant promote`."""

import shutil
from pathlib import Path

import pytest
import torch

from penchant import Model
from penchant.bundles.bundle import Card, HeadToHead
from penchant.bundles.features import Feature
from penchant.records.history import HistoryRule
from penchant_train.data.loading import Sources
from penchant_train.export.gate import changes_of_meaning, lost_features, shortfalls
from penchant_train.importers.plain_model import PlainDien
from penchant_train.training.pipeline import train
from support.bundles import publish_random
from support.datasets import shop_sources
from support.impression_logs import pages, shuffled, write_log

OLD, NEW = pages(0, 1000), pages(1000, 1250)
TRAIN = "train --model lr --out models --epochs 2 --events log.csv --context device"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    train(Sources(write_log(folder / "log.csv", OLD), context=["device"]), "lr", folder / "models", epochs=2)
    return folder / "models"


@pytest.fixture
def retrain(penchant, first, tmp_path):
    shutil.copytree(first, tmp_path / "models")

    def retrain(rows, line=TRAIN):
        write_log(tmp_path / "log.csv", rows)
        return penchant(line)

    return retrain


def test_a_grown_log_is_compared_on_the_later_rows_alone(retrain):
    done = retrain(OLD + NEW[:500])
    verdict = Model.load("models/lr").manifest.verdict
    assert (done.code, verdict.outcome, verdict.against) == (0, "passed", 1)
    assert done.json["verdict"]["comparison"]["rows"] == verdict.comparison.rows == 500
    assert min(verdict.comparison.auc, verdict.comparison.serving_auc) > 0.72


def test_the_same_log_passes(retrain):
    assert retrain(OLD, TRAIN + " --seed 1").code == 0
    assert Model.load("models/lr").version == 2


@pytest.mark.parametrize(
    ("rows", "line", "reason"),
    [
        (OLD[:2400], TRAIN, "2,400 rows, under half of the 5,000"),
        (shuffled(OLD), TRAIN, "near chance"),
        (shuffled(OLD + NEW), TRAIN, "near chance"),
        (shuffled(OLD) + NEW[:880], TRAIN + " --no-signals", "later rows"),
        ([row for row in OLD if row[3]], TRAIN, "ranks only, where they were click rates"),
        (OLD, TRAIN.removesuffix(" --context device"), "lost the context feature device"),
        (OLD + shuffled(NEW), "train --from models/lr --events log.csv", "near chance"),
    ],
    ids=["truncated", "shuffled", "grown-shuffled", "worse", "meaning", "feature", "warm"],
)
def test_a_bad_version_is_held(retrain, rows, line, reason):
    done = retrain(rows, line)
    assert done.code == 3 and reason in done.err
    assert done.err.endswith("penchant promote models/lr/2\n")
    assert Model.load("models/lr").version == 1
    assert [path.name for path in Path("models/lr").glob("[0-9]*")] == ["1"]  # all that any release reads


def test_a_held_version_can_be_inspected_and_promoted(retrain, penchant):
    held = retrain(OLD[:2000]).json
    model = Model.load("models/lr/2")
    assert (model.name, model.version, model.manifest.verdict.outcome) == ("lr", 2, "held")
    assert penchant(f"export {held['checkpoint']} --out models").code == 3  # no way round the gate
    assert penchant("train --from models/lr/2 --events log.csv").code == 3
    assert (
        penchant(f"export {held['checkpoint']} --out models --force").json["verdict"]["outcome"] == "forced"
    )

    assert penchant("promote models/lr/2").json == {"bundle": "models/lr/6"}  # or 5 would serve on
    assert Model.load("models/lr").manifest.verdict.outcome == "held"
    assert Path("models/lr/checkpoints/6.pt").read_bytes() == Path(held["checkpoint"]).read_bytes()
    assert penchant("train --from models/lr --events log.csv").code == 0
    for line, cause in (
        ("models/lr/6", "published already"),
        ("models/lr/2", "has: models/lr/4, models/lr/3"),
        ("models/lr", "has: models/lr/4, models/lr/3"),
        ("nowhere/lr/1", "has: none"),
    ):
        done = penchant(f"promote {line}")
        assert done.code == 2 and cause in done.err


def test_the_pinned_version_is_the_one_to_match(penchant, first, tmp_path):
    shutil.copytree(first, "models")
    publish_random(tmp_path / "models", "lr")
    export = "export models/lr/checkpoints/1.pt --out models"
    assert penchant(export).code == 3
    Path("models/lr/pin").write_text("1")
    done = penchant("promote models/lr/3")
    assert done.json == {"bundle": "models/lr/3"} and "remove models/lr/pin" in done.err
    assert penchant(export).json["verdict"]["against"] == 1


def test_without_impressions_a_model_that_learned_nothing_is_held(penchant, tmp_path):
    sources = shop_sources(tmp_path)
    header, *lines = sources.events.read_text().splitlines()
    time = header.split(",").index("timestamp")
    lines.sort(key=lambda line: int(line.split(",")[time]))
    Path("early.csv").write_text("\n".join([header, *lines[:5000]]))
    Path("idle.toml").write_text("learning_rate = 1e-9\nembedding_rate = 1e-9")
    line = "train --model fm --out models --items items.csv --epochs 4 --no-signals --events "
    assert penchant(line + "early.csv").code == 0
    done = penchant(line + "events.csv --config idle.toml")
    assert done.code == 3 and "later rows" in done.err
    assert penchant(line + "events.csv").json["verdict"]["outcome"] == "passed"


def card(**fields):
    return Card(**{"kind": "dien", "history": HistoryRule(5), "labels": "sampled"} | fields)


@pytest.mark.parametrize(
    "change",
    [
        {"labels": "imported"},
        {"target": "buy"},
        {"popularity_prior": True},
        {"history": HistoryRule(5, ("buy",))},
    ],
)
def test_what_changes_the_meaning(change):
    assert any(changes_of_meaning(card(**change), card())) and any(changes_of_meaning(card(), card(**change)))
    assert not any(changes_of_meaning(card(**change), card(**change, kind="rtcn")))


def test_a_feature_that_has_become_blank_is_lost():
    full, blank = (card(item_features=[Feature("brand", "categorical", values)]) for values in (("a",), ()))
    assert list(lost_features(blank, full)) == ["it has lost the item feature brand"]
    assert not any(lost_features(blank, blank)) and not any(lost_features(full, card()))


def test_a_baseline_counts_only_if_the_serving_version_beat_it_and_no_comparison_decides():
    won, lost = (card(metrics={"auc": auc, "baseline_auc": 0.7}) for auc in (0.72, 0.66))
    even = HeadToHead(rows=9000, auc=0.66, serving_auc=0.66, standard_error=0.005)
    assert "loses to a simple baseline's 0.700" in next(shortfalls(lost, won, None, 0.005))
    assert not any(shortfalls(lost, lost, None, 0.005))
    assert not any(shortfalls(lost, won, even, 0.005))
    assert not any(shortfalls(lost, won, None, 0.02))


def test_an_import_is_gated_too(penchant, first, tmp_path):
    shutil.copytree(first, "models")
    torch.save(PlainDien(3, 9).state_dict(), "dien.pt")
    line = "import dien.pt --from plain --ids-are-rows --out models --name lr"
    done = penchant(line)
    assert done.code == 3 and "an imported model's, where they were click rates" in done.err
    assert penchant(line + " --force").code == penchant(line).code == 0
