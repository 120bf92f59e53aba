"""`penchant train` and `penchant export`, as a user meets them."""

import json
import resource
import subprocess
import sys

import pytest
import torch

from penchant import Model
from support.datasets import shop_sources, write_csv
from support.impression_logs import HEADER, pages, write_log

EPOCH = 1_700_000_000


@pytest.fixture
def run(penchant, tmp_path):
    shop_sources(tmp_path, events=1500, users=100)
    return penchant


TRAIN = "train --model dien --out models --epochs 1 --events "


def test_train_reports_and_publishes_and_export_publishes_again(run, tmp_path):
    (tmp_path / "recipe.toml").write_text("\ufeffwidth = 8\r\nhistory_length = 3\r\n", encoding="utf-8")
    code, out, err = run(TRAIN + "events.csv --items items.csv --config recipe.toml --history-length 4")
    assert code == 0
    assert "Features: category (item, categorical, 12 values)." in err and "Ignored columns: none." in err
    assert "click loss" in err and "auxiliary loss" in err and "not click rates" in err
    result = json.loads(out)
    assert 0 < result["validation"]["auc"] < 1
    model = Model.load(result["bundle"])
    assert (model.rule.length, model.catalogue.history.base.shape[1]) == (4, 8)
    assert model.catalogue.attributes("0") == {"category": "Camping", "title": "Classic Tent"}

    code, out, _ = run(f"export {result['checkpoint']} --out models")
    assert (code, json.loads(out)["bundle"]) == (0, "models/dien/2")


def test_an_item_that_is_not_available_is_never_ranked(run, tmp_path):
    write_csv(
        tmp_path / "stock.csv", [(item, int(item >= 10)) for item in range(120)], ("item_id", "available")
    )
    assert run(TRAIN + "events.csv --items stock.csv")[0] == 0
    assert sorted(map(int, Model.load("models/dien").rank("u", 999)[0])) == list(range(10, 120))


def test_a_full_disk_exits_2(run):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoint = json.loads(run(TRAIN + "events.csv")[1])["checkpoint"]
    for line in (TRAIN + "events.csv", f"export {checkpoint} --out models"):
        done = subprocess.run(
            [sys.executable, "-m", "penchant", *line.split()],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1])),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert Model.load("models/dien").version == 1


def test_labels_that_are_all_one_mean_sampled_negatives(run, tmp_path):
    rows = [(at % 9, at % 7, EPOCH + at, 1) for at in range(200)]
    write_csv(tmp_path / "ones.csv", rows, ("user_id", "item_id", "timestamp", "label"))
    assert run(TRAIN + "ones.csv")[0] == 0
    assert Model.load("models/dien").manifest.labels == "sampled"


def test_it_sets_the_order_within_a_page_beside_a_counter(penchant, tmp_path):
    write_log(tmp_path / "log.csv", pages(0, 300))
    done = penchant(TRAIN + "log.csv")
    figures = done.json["validation"]
    assert f"within a page is {figures['page_auc']:.3f}" in done.err
    assert f"click rate alone gives {figures['baseline_page_auc']:.3f}" in done.err
    assert ("no better" in done.err) == (figures["page_auc"] <= figures["baseline_page_auc"])


@pytest.mark.parametrize(("items", "advised"), [(7, True), (97, False)])
def test_it_says_to_keep_seen_items_where_repeats_are_common(penchant, tmp_path, items, advised):
    write_csv(tmp_path / "log.csv", [(at % 9, at % items, EPOCH + at) for at in range(200)])
    done = penchant(TRAIN + "log.csv --no-signals")
    assert done.code == 0 and ('"exclude_seen": false' in done.err) == advised


@pytest.mark.parametrize("spell", [lambda label, at: "ny"[label], lambda label, at: label * (1.5 + at)])
def test_a_column_that_gives_the_label_away_stops_training(penchant, tmp_path, spell):
    rows = [(*row, spell(row[3], at)) for at, row in enumerate(pages(0, 200))]
    write_csv(tmp_path / "log.csv", rows, (*HEADER, "dwell"))
    line = TRAIN + "log.csv --no-signals --context device --context dwell"
    stopped = penchant(line)
    assert stopped.code == 2 and "the column dwell" in stopped.err and "--allow-leak" in stopped.err
    assert penchant(line + " --allow-leak").code == 0


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        pytest.param(lambda at: (0, at % 17, EPOCH + at, 1), None, id="one user"),
        pytest.param(lambda at: (at // 10, at % 17, at % 10, 1), None, id="positions as times"),
        pytest.param(lambda at: (at, at, EPOCH + at, at % 2), None, id="nothing comes twice"),
        pytest.param(lambda at: (at % 9, 0, EPOCH + at, 1), "three different items", id="one item"),
        pytest.param(lambda at: (at % 9, at % 17, EPOCH, 1), "one timestamp", id="events of one time"),
        pytest.param(lambda at: (at % 9, at, EPOCH, at % 2), "the same time", id="impressions of one time"),
    ],
)
def test_an_odd_log_trains_or_is_refused_with_its_cause(penchant, tmp_path, row, cause):
    write_csv(tmp_path / "log.csv", map(row, range(100)), HEADER[:4])
    done = penchant(TRAIN + "log.csv")
    if cause:
        assert done.code == 2 and cause in done.err
    else:
        assert all(
            0 < score < 1 for score in Model.load(done.json["bundle"]).score(0, [1, "new"], history=[2])
        )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (TRAIN + "missing.csv", "missing.csv"),
        (TRAIN + "items.csv", "user_id"),
        (TRAIN + "zeros.csv", "every label"),
        (TRAIN + "few.csv", "too little data"),
        (TRAIN + "empty.csv", "too little data"),
        (TRAIN + "events.csv --context weather", "--context weather"),
        (TRAIN + "events.csv --items items.csv --item-feature title:numeric", "no number"),
        (TRAIN + "events.csv --items strangers.csv", "lists no item of the log"),
        (TRAIN + "events.csv --behaviors buy", "'buy'"),
        (TRAIN + "events.csv --target buy", "--target"),
        ("train --model dine --out models --events events.csv", "dien, rtcn"),
        (TRAIN + "events.csv --history-length 0", "history_length"),
        (TRAIN + "events.csv --name ../up", "name"),
        (TRAIN + "events.csv --config typo.toml", "widht"),
        (TRAIN + "events.csv --config idle.toml", "click_weight"),
        (TRAIN + "events.csv --config events.csv", "TOML"),
        ("export events.csv --out models", "damaged"),
        ("export missing.pt --out models", "missing.pt"),
        ("export foreign.pt --out models", "penchant import"),
        ("export newer.pt --out models", "newer Penchant"),
        ("export hollow.pt --out models", "damaged"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(run, tmp_path, line, cause):
    rows = [(at % 9, at % 7, EPOCH + at, 0) for at in range(200)]
    write_csv(tmp_path / "zeros.csv", rows, ("user_id", "item_id", "timestamp", "label"))
    write_csv(tmp_path / "few.csv", [row[:3] for row in rows[:20]])
    write_csv(tmp_path / "empty.csv", [])
    write_csv(tmp_path / "strangers.csv", [("007",)], ("item_id",))
    (tmp_path / "typo.toml").write_text("widht = 8")
    (tmp_path / "idle.toml").write_text("click_weight = 0")
    torch.save({"weight": torch.ones(1)}, tmp_path / "foreign.pt")
    torch.save({"penchant_checkpoint": 99}, tmp_path / "newer.pt")
    torch.save({"penchant_checkpoint": 1, "description": "{}"}, tmp_path / "hollow.pt")
    code, out, err = run(line)
    assert (code, out) == (2, "")
    assert cause in err.splitlines()[-1]
    assert not list(tmp_path.glob("models/*/1"))
