"""What counts as a click, late purchases, goals, and the candidates' features."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from penchant import Model, simulation
from penchant.errors import UserError
from penchant.records.feedback import DAY, HOUR
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.evaluation.replay import ServedModel, Visit, item_ids, requests
from penchant_train.training.pipeline import train
from support.datasets import write_csv

BEGAN, PLACES = 1_700_000_000_000, 5
TRAIN = "train --model lr --epochs 1 --out models --events shown.parquet --events events.parquet"


def site(folder, pages=6000, days=10, delay=DAY, click="click"):
    """Even items sell, odd ones are disliked, and a high `match` is clicked.

    Writes what had happened by the end, and returns the showings with all that came of them.
    """
    random, count = np.random.default_rng(0), pages * PLACES
    shown = {
        "user_id": random.integers(2000, size=pages).repeat(PLACES),
        "item_id": random.random((pages, 40)).argsort(1)[:, :PLACES].ravel(),
        "timestamp": BEGAN + np.sort(random.integers(days * DAY, size=pages)).repeat(PLACES),
        "match": random.normal(size=count).round(3),
    }
    clicked, even = random.random(count) < 1 / (1 + np.exp(1 - shown["match"])), shown["item_id"] % 2 == 0
    came = {
        click: (clicked, 5000),
        "buy": (
            clicked & (random.random(count) < np.where(even, 0.4, 0.1)),
            5001 + random.exponential(delay, count),
        ),
        "dislike": (~clicked & (random.random(count) < np.where(even, 0.02, 0.3)), 9000),
    }
    parts = []
    for behavior, (happens, wait) in came.items():
        events = shown | {
            "timestamp": (shown["timestamp"] + wait).astype(np.int64),
            "behavior": np.full(count, behavior),
        }
        parts.append(
            {
                name: column[happens & (events["timestamp"] <= BEGAN + days * DAY)]
                for name, column in events.items()
            }
        )
    names = "user_id", "item_id", "timestamp", "behavior"
    simulation.write(
        folder / "events.parquet", {name: np.concatenate([part[name] for part in parts]) for name in names}
    )
    simulation.write(folder / "shown.parquet", shown | {"label": np.zeros(count, int)})
    return shown | {behavior: happens for behavior, (happens, _) in came.items()}


def sources_in(folder, **fields):
    return Sources([folder / "shown.parquet", folder / "events.parquet"], **fields)


def newest_answers(model, log):
    """The last tenth's rows, and what a server would have answered, by outcome."""
    rows = np.flatnonzero(log.shown & (log.timestamp > np.quantile(log.timestamp[log.shown], 0.9)))
    served, ids, found = ServedModel(model, log), item_ids(log), np.empty((len(rows), len(model.outcomes)))
    for page in requests(log, rows):
        answer = model.answer(served.query(Visit.of(log, rows[page]), ids[log.item[rows[page]]].tolist()))
        found[page] = np.transpose([answer.scores, *answer.goals.values()])
    return rows, dict(zip(model.outcomes, found.T, strict=True))


def test_each_behaviour_is_an_outcome_of_its_own(tmp_path):
    truth = site(tmp_path, pages=300)
    log = load_dataset(sources_in(tmp_path, goals=["dislike"]))
    assert log.clicked.sum() == pytest.approx(truth["click"].sum(), abs=2)
    assert log.reached.sum() == pytest.approx(truth["dislike"].sum(), abs=2)
    both = load_dataset(sources_in(tmp_path, feedback={"clicks": ("click", "dislike")}))
    assert both.clicked.sum() == log.clicked.sum() + log.reached.sum()
    with pytest.raises(UserError, match=r"no impression .* led to a click"):
        load_dataset(sources_in(tmp_path, feedback={"attribution_minutes": 0.01}))


def test_clicks_of_another_name_must_be_named_once(penchant, tmp_path):
    site(tmp_path, pages=300, click="tap")
    done = penchant(TRAIN)
    assert done.code == 2 and "--clicks tap" in done.err and "'dislike' (" in done.err
    assert penchant(f"{TRAIN} --clicks tap --attribution-minutes 5").code == 0
    assert penchant("train --from models/lr --events shown.parquet --events events.parquet").code == 0
    rule = Model.load("models/lr").manifest.feedback
    assert (rule.clicks, rule.attribution_minutes) == (("tap",), 5)
    done = penchant(f"{TRAIN} --clicks tap,dislike")
    assert done.code == 3 and "it predicts" in done.err


@pytest.mark.parametrize("signals", [True, False])
def test_purchases_that_are_still_to_come_are_allowed_for(tmp_path, signals):
    truth, sources = site(tmp_path), sources_in(tmp_path, target="buy")
    model = Model.load(train(sources, "lr", tmp_path, epochs=2, signals=signals)["bundle"], threads=1)
    log = load_dataset(sources)
    rows, scores = newest_answers(model, log)
    assert log.clicked[rows].mean() < 0.5 * truth["buy"].mean()
    print(f"predicted over final purchases: {scores['buy'].mean() / truth['buy'].mean():.3f}")
    assert scores["buy"].mean() == pytest.approx(truth["buy"].mean(), rel=0.15)
    assert model.manifest.arrived_share("buy", DAY) == pytest.approx(1 - np.exp(-1), abs=0.05)


def test_a_log_that_is_too_short_for_its_delays_is_warned_of(tmp_path):
    for days, delay, warned in ((2, DAY, True), (2, HOUR, False)):
        site(tmp_path, pages=1000, days=days, delay=delay)
        said = []
        load_dataset(sources_in(tmp_path, target="buy"), said.append)
        assert any("too short" in line for line in said) == warned
    said = []
    load_dataset(sources_in(tmp_path, target="buy", feedback={"goal_days": 0}), said.append)
    assert any("buy events found no page" in line for line in said)


@pytest.fixture(scope="module")
def with_goals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("goals")
    truth, sources = site(folder), sources_in(folder, goals=["buy", "dislike"], candidate_features=["match"])
    return truth, sources, train(sources, "lr", folder / "models", epochs=1)


def test_each_goal_has_a_calibrated_chance_and_features_serve_as_they_trained(with_goals):
    truth, sources, made = with_goals
    log = load_dataset(sources)
    rows, scores = newest_answers(Model.load(made["bundle"], threads=1), log)
    even = item_ids(log)[log.item[rows]].astype(int) % 2 == 0
    for outcome in ("click", "buy", "dislike"):
        assert scores[outcome].mean() == pytest.approx(truth[outcome].mean(), rel=0.15)
    assert scores["buy"][even].mean() > 2 * scores["buy"][~even].mean()
    assert scores["dislike"][~even].mean() > 4 * scores["dislike"][even].mean()
    assert made["validation"]["auc"] > 0.72
    assert roc_auc_score(log.clicked[rows], scores["click"]) == pytest.approx(
        made["validation"]["auc"], abs=0.02
    )


def test_features_are_read_without_a_store_and_may_be_blank(with_goals):
    model = Model.load(with_goals[2]["bundle"])
    low, high, blank = model.score("1", ["2"] * 3, features={"match": [-2, "2", None]})
    assert low < blank < high and blank == pytest.approx(model.score("1", ["2"])[0])
    with pytest.raises(UserError, match=r"features\.match"):
        model.score("1", ["2"], features={"match": ["high"]})


def test_evaluate_and_the_gate_cover_each_goal(with_goals, penchant):
    sources, bundle = with_goals[1], Path(with_goals[2]["bundle"])
    log = " ".join(f"--events {path}" for path in sources.events)
    found = penchant(f"evaluate {bundle} {log} --test-from 2023-11-24T12:00Z --ranked-users 5 --json").json
    assert found["goals"]["dislike"]["overall"]["model"]["AUC"]["value"] > 0.7
    assert found["goals"]["buy"]["overall"]["model"]["predicted over real clicks"]["value"] == pytest.approx(
        1, abs=0.4
    )
    done = penchant(
        f"train --model lr --epochs 1 --out {bundle.parents[1]} {log} --candidate-feature match --goal buy"
    )
    assert done.code == 3 and "lost the goal dislike" in done.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--context match", "Use --candidate-feature match"),
        ("--goal click", "predict already"),
        ("--goal like", "--goal: no event is a 'like'"),
        ("--goal buy --no-signals", "--no-signals"),
        ("--items items.csv --item-feature brand", "brand is blank in every row"),
    ],
)
def test_a_mistake_is_named(penchant, tmp_path, flags, cause):
    site(tmp_path, pages=200)
    write_csv(tmp_path / "items.csv", [(item, "") for item in range(40)], ("item_id", "brand"))
    done = penchant(f"{TRAIN} {flags}")
    assert done.code == 2 and cause in done.err
    if "--context" in flags:
        assert penchant(f"{TRAIN} {flags} --allow-varying-context").code == 0
