import json

import numpy as np
import pytest
from pytest import approx
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

from penchant import Model, demo
from penchant.cli import build_app
from penchant.errors import UserError
from penchant.simulation import SPAN, Shop, write
from penchant_train.data.dataset import Sources
from penchant_train.evaluation.holdout import load_holdout
from penchant_train.evaluation.recommenders import ItemBased, Popularity, Served, UserBased
from penchant_train.evaluation.results import evaluate
from penchant_train.evaluation.trials import BY_POPULARITY, GIVEN, IMPRESSIONS, UNIFORM, draw_trials
from penchant_train.training.pipeline import train


def log_file(path, rows, columns="user_id,item_id,timestamp"):
    """Rows are parted by spaces. Their third cell is a second of one minute."""
    cells = [row.split(",") for row in rows.split()]
    lines = [
        ",".join([user, item, str(1_700_000_000 + int(time)), *rest]) for user, item, time, *rest in cells
    ]
    path.write_text("\n".join([columns, *lines]))
    return path


def trials_by_user(holdout):
    return {trial.start.user_id: trial for trial in draw_trials(holdout).asked}


@pytest.fixture(scope="module")
def dien():
    return Model.load(demo.MODELS / "dien", engine="onnx", threads=1)


def test_events_tied_for_last_are_held_out_together(tmp_path):
    events = log_file(tmp_path / "e.csv", "u,c,2 u,b,2 u,a,1 u,d,3 u,e,3 u,a,1 once,f,1 v,g,0 v,a,9")
    holdout = load_holdout(Sources(events))
    trials = trials_by_user(holdout)
    assert set(trials) == {"u", "v"}
    assert trials["u"].start.history(9) == ["a", "b", "c"]
    assert trials["u"].start.history(2) == ["b", "c"]
    assert trials["u"].wanted == {"d", "e"}
    assert list(map(holdout.past.items.vocabulary.id_at, holdout.past.item)) == list(
        "gfacb"
    )  # ties in their shuffled order
    assert (np.diff(holdout.past.first_seen[2:]) >= 0).all()


def test_a_history_has_only_earlier_clicks_of_the_models_behaviours(tmp_path):
    columns = "user_id,item_id,timestamp,behavior,label,slot"
    past = log_file(tmp_path / "past.csv", "u,a,1,buy,1,x u,b,2,cart,1,x u,c,3,,1,x u,d,4,buy,0,x", columns)
    test = log_file(tmp_path / "test.csv", "u,e,5,,1,top u,f,5,,0,side u,a,6,,1,top", columns)
    holdout = load_holdout(Sources(past, behaviors=("buy",), context=["slot"]), test)
    trial = trials_by_user(holdout)["u"]
    assert [(q.item_id, q.clicked, q.moment.history(9), q.moment.context) for q in trial.questions] == [
        ("f", False, ["a", "c"], {"slot": "side"}),
        ("e", True, ["a", "c"], {"slot": "top"}),
        ("a", True, ["a", "c", "e"], {"slot": "top"}),
    ]
    assert trial.wanted == {"e"}


def test_negatives_follow_popularity_and_are_never_picked_or_unborn(tmp_path):
    users = [f"u{n}" for n in range(400)]
    past = [f"{user},{'rare' if n % 10 == 0 else 'hit'},1" for n, user in enumerate(users)]
    events = log_file(tmp_path / "past.csv", " ".join([*past, "other,picked,1", "other,unborn,9"]))
    test = log_file(tmp_path / "test.csv", " ".join(f"{user},picked,5" for user in users))
    trials = draw_trials(load_holdout(Sources(events), test)).asked
    for way, share in {BY_POPULARITY: 0.9, UNIFORM: 0.5}.items():
        drawn = [trial.questions[0].negatives[way] for trial in trials]
        assert set(drawn) == {"hit", "rare"}
        assert drawn.count("hit") / len(drawn) == approx(share, abs=0.07)


def test_baselines_on_paper(tmp_path):
    past = log_file(tmp_path / "past.csv", "u,a,1 v,a,1 v,b,2 w,a,1 w,b,2 w,c,3 w,c,4 x,d,1 y,d,1 z,d,1")
    holdout = load_holdout(Sources(past), log_file(tmp_path / "test.csv", "u,c,9 u,new,9"))
    trial, items = trials_by_user(holdout)["u"], ["b", "c", "d", "new"]
    expected = {
        Popularity: ([2, 2, 3, 0], [3]),
        ItemBased: ([2 / (3 * 2) ** 0.5, 1 / 3**0.5, 0, 0], [2]),
        UserBased: ([1 / 2**0.5 + 1 / 3**0.5, 1 / 3**0.5, 0, 0], [2]),
    }
    for baseline, (scores, places) in expected.items():
        assert baseline(holdout.past).score(trial.start, items) == approx(scores)
        assert baseline(holdout.past).places(trial).tolist() == places


def test_places_are_those_of_the_served_ranking(dien):
    for trial in draw_trials(load_holdout(Sources(demo.EVENTS))).ranked[:5]:
        ranking, _ = dien.rank(trial.start.user_id, 1000, history=trial.seen)
        assert Served(dien).places(trial).tolist() == [ranking.index(*trial.wanted) + 1]


def test_pairs_get_the_scores_of_the_python_api(dien, tmp_path):
    holdout = load_holdout(Sources(demo.EVENTS), demo.EVENTS)
    seen = {user: trial.seen for user, trial in trials_by_user(holdout).items()}
    pairs = dict(zip(seen, np.reshape(dien.catalogue.vocabulary.ids[: 2 * len(seen)], (-1, 2)), strict=True))
    lines = [f"{user},{positive},{negative}" for user, (positive, negative) in pairs.items()]
    (tmp_path / "pairs.csv").write_text("\n".join(["user_id,positive,negative", *lines]))
    scores = np.concatenate([dien.score(user, pair, history=seen[user]) for user, pair in pairs.items()])

    found = evaluate(dien, Sources(demo.EVENTS), pairs=tmp_path / "pairs.csv").click[GIVEN].overall["model"]

    assert found["AUC"].value == approx(roc_auc_score([1, 0] * len(pairs), scores))
    assert found["log loss"].value == approx(log_loss([1, 0] * len(pairs), scores), rel=1e-5)


def test_the_command_prints_tables_or_json_and_warns_on_stderr():
    command = ["evaluate", str(demo.MODELS / "rtcn"), "--events", str(demo.EVENTS), "--users", "20"]
    tables, as_json = (CliRunner().invoke(build_app(), command + extra) for extra in ([], ["--json"]))
    found = json.loads(as_json.stdout)
    assert "overlap the period" in tables.stderr and "popularity prior" in tables.stderr
    assert set(found["click"]) == {BY_POPULARITY, UNIFORM}
    assert sum(group["users"] for group in found["click"][UNIFORM]["by_history_length"].values()) == 20
    ours, popular = (found["top_n"]["overall"][name]["MAP"] for name in ("model", "popularity"))
    assert popular["high"] < ours["low"] < ours["value"] < ours["high"]
    assert f"{ours['value']:.4f} ({ours['low']:.4f}-{ours['high']:.4f})" in tables.stdout


def test_later_impressions_are_scored_with_their_context_and_no_warning(tmp_path):
    log = Shop(users=150, items=36).impressions(6000)
    late = log["timestamp"] > log["timestamp"].min() + 0.8 * SPAN
    past, test = (
        write(tmp_path / f"{name}.parquet", {column: values[rows] for column, values in log.items()})
        for name, rows in {"past": ~late, "test": late}.items()
    )
    bundle = train(
        Sources(past, context=["placement"]), "lr", tmp_path, device="cpu", epochs=2, signals=False
    )["bundle"]
    model = Model.load(bundle, threads=1)
    scores = []
    for row in np.flatnonzero(late):
        earlier = (log["user_id"] == log["user_id"][row]) & (log["timestamp"] < log["timestamp"][row])
        history, context = log["item_id"][earlier & (log["label"] == 1)], {"placement": log["placement"][row]}
        scores += [*model.score(log["user_id"][row], [log["item_id"][row]], history=history, context=context)]

    found = evaluate(model, Sources(past), test)

    assert found.warnings == []
    overall = found.click[IMPRESSIONS].overall
    assert overall["model"]["log loss"].value == approx(log_loss(log["label"][late], scores), rel=1e-5)
    assert "log loss" in overall["popularity"] and "log loss" not in overall["item-based CF"]


def test_new_items_are_misses_until_an_items_file_adds_them(tmp_path):
    model = Model.load(demo.MODELS / "rtcn", threads=1)
    events = log_file(tmp_path / "e.csv", f"u,{model.catalogue.vocabulary.ids[0]},1 u,new,2")
    (tmp_path / "items.csv").write_text("item_id,category\nnew,Coffee")
    without, added = (evaluate(model, Sources(events, items)) for items in (None, tmp_path / "items.csv"))
    assert without.top_n.overall["model"]["MAP"].value == 0 < added.top_n.overall["model"]["MAP"].value
    assert "does not know" in without.warnings[-1] and "does not know" not in added.warnings[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user_id,item_id\nu,a", "needs the columns"),
        ("user_id,positive,negative\nu,a,b\nu,c,d", "one row for each user"),
        ("user_id,positive,negative\nu,a,", "no blank cell"),
    ],
)
def test_bad_pairs_are_refused(tmp_path, text, message):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        load_holdout(Sources(log_file(tmp_path / "e.csv", "u,a,1")), pairs=tmp_path / "pairs.csv")


def test_a_log_with_nothing_to_predict_is_refused(tmp_path):
    with pytest.raises(UserError, match="no click to predict"):
        load_holdout(Sources(log_file(tmp_path / "e.csv", "u,a,1 v,b,2")))
    with pytest.raises(UserError, match="nothing to ask"):
        draw_trials(load_holdout(Sources(log_file(tmp_path / "e.csv", "u,a,1 u,a,2"))))
