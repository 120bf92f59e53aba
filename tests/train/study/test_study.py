import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from typer.testing import CliRunner

import penchant
import penchant_train
from penchant.cli import build_app
from penchant.simulation import Shop, write
from penchant_bench.deepctr_race import TrainingResult, race, verdict
from penchant_bench.peers import deepctr_dien
from penchant_train.data.loading import Sources
from penchant_train.evaluation.cases import draw_cases
from penchant_train.evaluation.holdout import load_holdout
from penchant_train.evaluation.measuring import measure_clicks
from penchant_train.evaluation.replay import ServedModel
from penchant_train.study import interest, ladder, models
from penchant_train.study.costs import Expense
from penchant_train.study.runs import Measurement, Runs, Unfinished
from penchant_train.study.standings import Standings

SHOP = Shop(users=100, items=48)
SMALL = {"epochs": 1, "history_length": 4, "batch_size": 128}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    write(folder / "events.parquet", SHOP.events(1500))
    write(folder / "items.parquet", SHOP.catalogue())
    (folder / "small.toml").write_text("\n".join(f"{name} = {value}" for name, value in SMALL.items()))
    return folder


@pytest.fixture
def runs(files):
    holdout = load_holdout(Sources(files / "events.parquet", files / "items.parquet"))
    return Runs(files / "runs", holdout, draw_cases(holdout), SMALL, 2, "cpu", print)


def study(files, out, *flags):
    named = {"--events": "events.parquet", "--items": "items.parquet", "--config": "small.toml"}
    inputs = [part for flag, name in named.items() for part in (flag, str(files / name))]
    command = ["study", *inputs, "--out", str(out), "--device", "cpu", "--seeds", "1", *flags]
    result = CliRunner().invoke(build_app(), command, catch_exceptions=False)
    sections = json.loads((out / "report.json").read_text())["sections"]
    return {section["title"]: section["parts"] for section in sections}, re.findall(
        "Training (.*):", result.stderr
    )


def test_a_study_grows_part_by_part_and_trains_nothing_twice(files, tmp_path):
    first, trained_first = study(files, tmp_path, "--only", "ladder")
    whole, trained_later = study(files, tmp_path, "--only", "models")

    assert "Every model" not in first
    assert whole["The ablation ladder"][:2] == first["The ablation ladder"][:2]
    assert [row["model"] for row in first["The ablation ladder"][2]["rows"]] == list(ladder.RUNGS)
    trained = trained_first + trained_later
    assert len(set(trained)) == len(trained) == len(ladder.RUNGS) + len(models.KINDS) - 1  # DIEN is in both
    assert len({row["AUC"] for row in whole["The ablation ladder"][0]["rows"]}) > 4
    clicks, lists, _, recall, cost, _ = whole["Every model"]
    assert len(clicks["rows"]) == len(lists["rows"]) == len(models.KINDS) + 3
    assert all(points[-1] == [50, 1] for points in recall["series"].values())  # there are only 48 items
    [fm, lr] = (
        json.loads(next(tmp_path.rglob(f"{kind}-*/training.json")).read_text()) for kind in ("fm", "lr")
    )
    multiples = {row["model"]: row["training, times LR's"] for row in cost["rows"]}
    assert multiples["FM"] == approx(fm["cpu_seconds"] / lr["cpu_seconds"])
    starts = [path[0] for path in whole[interest.TITLE][0]["series"].values()]
    assert starts == [approx(starts[0], abs=1e-6)] * 3
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 2 * 5  # each plot wide and narrow
    assert page.index("The best rung is") < page.index("the best model is") < page.index("<h2")


def test_the_ladder_names_the_best_rung_and_the_quickest_that_is_level_with_it():
    users = np.random.default_rng(0).normal(0, 0.05, 200)  # shared, so it cancels in every gap
    noise = np.linspace(-0.002, 0.002, 200)
    aucs = {"GRU": (0.70, 0), "AUGRU": (0.711, 1), "Scan": (0.71, -1)}
    standings = Standings(
        "AUC",
        {rung: [Measurement({"AUC": auc}, auc + users + sign * noise)] for rung, (auc, sign) in aucs.items()},
    )
    spent = {rung: Expense(60.0, "CPU seconds", ms) for rung, ms in zip(aucs, (0.1, 2.0, 0.3), strict=True)}
    assert ladder.conclusion(standings, spent) == (
        "The best rung is AUGRU, with AUC 0.7110. It takes 60.0 CPU seconds to train, and 2.00 ms to score "
        "100 candidates. Its gain over the plain GRU is +0.0110 (+0.0091 to +0.0129), which is clear. "
        "Of the rungs that cannot be told from it, the quickest to serve is Scan, at 0.300 ms."
    )


def test_seeds_that_disagree_widen_an_interval():
    steady, lucky = (
        [Measurement({"AUC": auc}, np.full(200, auc)) for auc in aucs] for aucs in ((0.7,), (0.69, 0.73))
    )
    gap = Standings("AUC", {"steady": steady, "lucky": lucky}).gap("lucky", "steady")
    assert (gap.value, gap.low, gap.high) == approx((0.01, -0.01, 0.03)) and not gap.is_clear


def test_two_workers_share_one_training_and_other_data_does_not(runs, files, capsys):
    recipe = runs.recipes("lr")[1]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(runs.training, [recipe, recipe])
    assert first == second
    assert capsys.readouterr().out.count("Training lr") == 1
    assert len(runs.holdout.past.item) == 1500 - runs.cases.population

    without_items = load_holdout(Sources(files / "events.parquet"))
    other = Runs(runs.folder, without_items, runs.cases, SMALL, 2, "cpu", print, may_work=False)
    with pytest.raises(Unfinished):
        other.training(recipe)


@pytest.mark.parametrize(
    ("package", "module"), [(penchant_train, "models/dien.py"), (penchant, "scoring/model.py")]
)
def test_a_change_to_the_source_makes_new_runs(runs, tmp_path, monkeypatch, package, module):
    recipe = runs.recipes("lr")[0]
    earlier = runs.training(recipe)
    copy = shutil.copytree(package.__path__[0], tmp_path / "copy")
    monkeypatch.setattr(package, "__path__", [str(copy)])
    assert replace(runs, may_work=False).training(recipe) == earlier

    (copy / module).write_text((copy / module).read_text() + "WIDTH = 2")
    with pytest.raises(Unfinished):
        replace(runs, may_work=False).training(recipe)


def test_click_figures_are_those_of_a_model_trained_without_the_prior(runs):
    without = ServedModel(runs.model(runs.recipes("fm", popularity_prior=False)[0]), runs.holdout.log)
    metrics = measure_clicks(without, runs.holdout, runs.cases.asked)
    expected = metrics[runs.protocol](np.ones(len(runs.cases.asked)))
    assert runs.clicks(runs.recipes("fm")[0]).figures["AUC"] == approx(expected["AUC"], abs=1e-3)


def test_the_pictures_paths_end_at_the_interest_that_is_scored(runs):
    scorer, visit = runs.scorer(runs.recipes("dien")[0]), runs.cases.asked[0].visit
    history = runs.cases.asked[0].seen[-4:]
    attention, states = interest.evolving_states(scorer, visit, history, ["1", "2"])
    assert attention[:, 0] == approx(1 / len(history))
    assert states[1:, -1] == approx(scorer.trace(visit.user_id, ["1", "2"], history)["interest"][0].numpy())


def test_the_race_trains_both_libraries(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(deepctr_dien, "STEPS", 3)
    monkeypatch.setattr(deepctr_dien, "BATCH", 128)  # or so small a log gives too few steps to learn from
    log = Shop(users=300, items=48).events(3000)
    last = np.diff(log["user_id"], append=-1) != 0
    events = write(tmp_path / "events.csv", {name: column[~last] for name, column in log.items()})
    positive = log["item_id"][last]
    pairs = {"user_id": log["user_id"][last], "positive": positive, "negative": np.roll(positive, 1)}
    items = write(tmp_path / "items.csv", SHOP.catalogue())
    race(events, write(tmp_path / "pairs.csv", pairs), items, peer_epochs=3, epochs=1)
    aucs = dict(re.findall(r"^(\S+) +\d +(0\.\d+)", capsys.readouterr().out, re.MULTILINE))
    assert float(aucs["DeepCTR-Torch"]) > 0.6 and float(aucs["Penchant"]) > 0.6


def test_the_race_charges_the_peer_only_up_to_its_best_epoch():
    theirs = [
        TrainingResult(1, 0.7, 50),
        TrainingResult(2, 0.8, 100),
        TrainingResult(3, 0.79, 150),
        TrainingResult(4, 0.78, 200),
    ]
    won = verdict(theirs, [TrainingResult(1, 0.75, 5), TrainingResult(2, 0.81, 20)])
    assert "Ratio: 5.0" in won and "too: 4.0" in won and "still" not in won
    lost = verdict(theirs[:2], [TrainingResult(1, 0.8, 5)])
    assert "did not pass" in lost and "still have been improving" in lost
