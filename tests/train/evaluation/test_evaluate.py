import json
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

from penchant import Model, demo
from penchant.cli import build_app
from penchant.errors import UserError
from penchant.simulation import SPAN, Shop, write
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.evaluation import baselines
from penchant_train.evaluation.baselines import BuyAgain, Ease, ItemBased, Popularity, RecentClicks, UserBased
from penchant_train.evaluation.cases import BY_POPULARITY, GIVEN, IMPRESSIONS, UNIFORM, draw_cases
from penchant_train.evaluation.evaluate import evaluate
from penchant_train.evaluation.holdout import Holdout, load_holdout
from penchant_train.evaluation.measuring import measure_lists
from penchant_train.evaluation.replay import ServedModel, Visit
from penchant_train.training.pipeline import train
from support.datasets import shop_sources

DAY = 86_400


def log_file(path, rows, columns="user_id,item_id,timestamp"):
    """Rows are parted by spaces. Their third cell is in seconds."""
    cells = [row.split(",") for row in rows.split()]
    lines = [
        ",".join([user, item, str(1_700_000_000 + int(time)), *rest]) for user, item, time, *rest in cells
    ]
    path.write_text("\n".join([columns, *lines]))
    return path


def cases_by_user(holdout):
    return {case.visit.user_id: case for case in draw_cases(holdout).asked}


def run(*arguments):
    return CliRunner().invoke(build_app(), ["evaluate", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """A log of clicks alone, and an R-TCN without signals that was trained on all of it."""
    folder = tmp_path_factory.mktemp("clicks")
    sources = shop_sources(folder)
    choices = {"epochs": 6, "history_length": 10, "horizon": 1, "reach": 0, "signals": False}
    bundle = train(sources, "rtcn", folder, device="cpu", **choices)["bundle"]
    return SimpleNamespace(events=sources.events, bundle=bundle, model=Model.load(bundle, threads=1))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A log of impressions, its last fifth, and two models that were trained on the rest."""
    folder, log = tmp_path_factory.mktemp("shop"), Shop(users=150, items=36).impressions(6000)
    late = log["timestamp"] > log["timestamp"].min() + 0.8 * SPAN
    for name, rows in {"past": ~late, "test": late, "all": late | ~late}.items():
        write(folder / f"{name}.parquet", {column: values[rows] for column, values in log.items()})
    for name, context in {"placed": ["placement"], "blind": []}.items():
        sources = Sources(folder / "past.parquet", context=context)
        train(sources, "lr", folder, name, device="cpu", epochs=2, signals=False)
    return folder, log, late


def test_events_tied_for_last_are_held_out_together(tmp_path):
    events = log_file(tmp_path / "e.csv", "u,c,2 u,b,2 u,a,1 u,d,3 u,e,3 u,a,1 once,f,1 v,g,0 v,a,9")
    holdout = load_holdout(Sources(events))
    cases = cases_by_user(holdout)
    assert set(cases) == {"u", "v"}
    assert cases["u"].seen == ["a", "c", "b"]  # ties in their shuffled order
    assert set(cases["u"].wanted) == {"d", "e"}
    assert list(map(holdout.past.items.vocabulary.id_at, holdout.past.item)) == list("gfacb")
    assert (np.diff(holdout.past.first_seen[2:]) >= 0).all()


def test_two_files_make_the_log_that_one_would(tmp_path):
    columns = "user_id,item_id,timestamp,behavior,label,slot"
    past, test = "u,a,1,buy,1,x v,b,7,,0,y u,c,6,,0,x", "w,e,5,cart,1,top u,f,6,,0,x u,a,1,buy,1,x u,b,2,,1,y"
    files = [log_file(tmp_path / f"{n}.csv", rows, columns) for n, rows in enumerate((past, test))]
    holdout = load_holdout(Sources(files[0], context=["slot"]), files[1])

    def rows(log):
        return sorted(
            (*Visit.of(log, row)[:2], row - log.user.searchsorted(log.user[row]), *described(log, row))
            for row in range(len(log.user))
        )

    def described(log, row):
        item, behavior = (
            log.items.vocabulary.id_at(log.item[row]),
            log.behavior.values[log.behavior.codes[row]],
        )
        return item, behavior, Visit.of(log, row).context, log.clicked[row], log.in_history[row]

    assert rows(holdout.log) == rows(load_dataset(Sources(files, context=["slot"])))
    held = [described(holdout.log, row)[0] for row in np.flatnonzero(holdout.held & holdout.log.shown)]
    assert sorted(held) == list("abef")


def test_only_the_target_is_wanted_and_other_behaviours_are_history(tmp_path):
    columns = "user_id,item_id,timestamp,behavior"
    past = log_file(tmp_path / "past.csv", "u,a,1,buy u,b,2,cart v,z,1,view v,y,2,buy", columns)
    test = log_file(tmp_path / "test.csv", "u,c,5,view u,d,6,buy u,e,7,view u,a,8,buy v,a,5,view", columns)
    [case] = draw_cases(load_holdout(Sources(past, behaviors=("buy", "view"), target="buy"), test)).asked
    assert (case.seen, case.wanted, case.new, case.positive) == (["a", "c"], ["d", "a"], ["d"], "d")


def test_a_log_of_baskets_asks_returning_customers_for_the_next_one(tmp_path):
    past = log_file(tmp_path / "past.csv", "u,a,1 u,b,1 v,c,1 v,d,1")
    test = log_file(tmp_path / "test.csv", "u,a,5 u,c,5 u,b,6 u,d,6 stranger,a,5 stranger,b,5")
    holdout = load_holdout(Sources(past), test)
    [case] = draw_cases(holdout).ranked
    assert (set(case.wanted), case.new) == ({"a", "c"}, ["c"])
    new, with_repeats = (metrics(np.ones(1)) for metrics in measure_lists(BuyAgain(holdout), [case]))
    assert (new["MAP"], with_repeats["MAP"]) == approx((1, (1 + 2 / 3) / 2))  # the list is a, b, c, d


def test_negatives_follow_popularity_and_are_never_picked_or_unborn(tmp_path):
    users = [f"u{n}" for n in range(400)]
    past = [f"{user},{'rare' if n % 10 == 0 else 'hit'},1" for n, user in enumerate(users)]
    events = log_file(tmp_path / "past.csv", " ".join([*past, "other,picked,1", "other,unborn,9"]))
    test = log_file(tmp_path / "test.csv", " ".join(f"{user},picked,5" for user in users))
    cases = draw_cases(load_holdout(Sources(events), test)).asked
    for way, share in {BY_POPULARITY: 0.9, UNIFORM: 0.5}.items():
        drawn = [case.negatives[way] for case in cases]
        assert set(drawn) == {"hit", "rare"}
        assert drawn.count("hit") / len(drawn) == approx(share, abs=0.07)


def test_baselines_on_paper(tmp_path):
    past = log_file(tmp_path / "past.csv", "u,a,1 v,a,1 v,b,2 w,a,1 w,b,2 w,c,3 w,c,4 x,d,1 y,d,1 z,d,1")
    holdout = load_holdout(Sources(past), log_file(tmp_path / "test.csv", "u,c,9 u,new,9"))
    visit, items = cases_by_user(holdout)["u"].visit, ["b", "c", "d", "new"]
    expected = {
        Popularity: ([2, 2, 3, 0], 4),
        ItemBased: ([2 / (3 * 2) ** 0.5, 1 / 3**0.5, 0, 0], 3),
        UserBased: ([1 / 2**0.5 + 1 / 3**0.5, 1 / 3**0.5, 0, 0], 3),
    }
    for baseline, (scores, place) in expected.items():
        assert baseline(holdout).score(visit, items) == approx(scores)
        assert baseline(holdout).places(visit, ["c", "new"]).tolist() == [place, np.inf]


def test_buy_again_halves_in_sixty_days(tmp_path):
    past = log_file(tmp_path / "past.csv", f"u,a,0 u,a,{60 * DAY} u,b,{60 * DAY} v,c,0")
    holdout = load_holdout(Sources(past), log_file(tmp_path / "test.csv", f"u,d,{120 * DAY}"))
    scores = BuyAgain(holdout).score(cases_by_user(holdout)["u"].visit, list("abcd"))
    assert scores == approx([0.75, 0.5, 0, 0], abs=0.002) and scores[2] > scores[3]


def test_ease_is_a_ridge_regression_among_the_most_popular_items(tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "EASE_ITEMS", 8)
    has = np.random.default_rng(0).random((400, 9)) < [*[0.5] * 8, 0.1]
    past = log_file(tmp_path / "past.csv", " ".join(f"{user},{item},1" for user, item in np.argwhere(has)))
    holdout = load_holdout(Sources(past), log_file(tmp_path / "test.csv", "0,0,5"))
    expected = Ridge(300, fit_intercept=False).fit(has[:, 1:8] * 1.0, has[:, 0]).predict(has[:1, 1:8])
    visit = Visit.of(holdout.log, np.flatnonzero(holdout.held)[0])
    assert Ease(holdout).score(visit, ["0", "8"]) == approx([*expected, 0], abs=1e-5)


def test_the_recent_click_rate_follows_the_future_but_not_the_page_itself(tmp_path):
    def pages(start, liked):
        rows = (f"u{n},{item},{n},{int(item == liked)}" for n in range(start, start + 50) for item in "ab")
        return log_file(tmp_path / f"{liked}.csv", " ".join(rows), "user_id,item_id,timestamp,label")

    holdout = load_holdout(Sources(pages(0, "a")), pages(DAY, "b"))
    recent, cases = RecentClicks(holdout), draw_cases(holdout).asked
    last, first = (recent.score(cases[at].visit, ["a", "b"]) for at in (-1, 0))
    assert first[0] > 0.8 > 0.2 > first[1] and last[1] > 0.8 > 0.2 > last[0]


def test_baselines_count_a_click_that_came_after_its_impression(tmp_path):
    rows = " ".join(f"u{n},a,{n},,0 u{n},b,{n},,0 u{n},a,{n + 5},click," for n in range(50))
    log = load_dataset(
        Sources(log_file(tmp_path / "e.csv", rows, "user_id,item_id,timestamp,behavior,label"))
    )
    holdout = Holdout(log, log.user == log.users.vocabulary.row("u49"), "as in a dump")
    visit = Visit("u49", int(log.timestamp.max()) + 1, {})
    for baseline in (RecentClicks, BuyAgain):
        clicked, skipped = baseline(holdout).score(visit, ["a", "b"])
        assert clicked > 0.8 > 0.2 > skipped


def test_top_n_is_that_of_the_served_ranking(clicks):
    holdout = load_holdout(Sources(clicks.events))
    for case in draw_cases(holdout).wanting_new[:5]:
        ranking, _ = clicks.model.rank(case.visit.user_id, 1000, history=case.seen)
        found = measure_lists(ServedModel(clicks.model, holdout.log), [case]).new(np.ones(1))
        assert found["MAP"] == approx(1 / (ranking.index(*case.new) + 1))


def test_pairs_get_the_scores_of_the_python_api(clicks, tmp_path):
    log = load_dataset(Sources(clicks.events))
    users, items = log.users.vocabulary, log.items.vocabulary
    seen = {user: list(map(items.id_at, log.item[log.user == users.row(user)])) for user in users.ids[:24]}
    pairs = dict(
        zip(seen, np.reshape(clicks.model.catalogue.vocabulary.ids[: 2 * len(seen)], (-1, 2)), strict=True)
    )
    lines = [f"{user},{positive},{negative}" for user, (positive, negative) in pairs.items()]
    (tmp_path / "pairs.csv").write_text("\n".join(["user_id,positive,negative", *lines]))
    scores = np.concatenate(
        [clicks.model.score(user, pair, history=seen[user]) for user, pair in pairs.items()]
    )

    found = (
        evaluate([clicks.model], Sources(clicks.events), pairs=tmp_path / "pairs.csv")
        .click[GIVEN]
        .overall["model"]
    )

    assert found["AUC"].value == approx(roc_auc_score([1, 0] * len(pairs), scores))
    assert found["log loss"].value == approx(log_loss([1, 0] * len(pairs), scores), rel=1e-5)


def test_the_command_prints_tables_or_json_and_warns_on_stderr(clicks):
    start = int(np.quantile(load_dataset(Sources(clicks.events)).timestamp, 0.9))
    command = [clicks.bundle, "--events", clicks.events, "--users", 100, "--test-from", start]
    tables, as_json = run(*command), run(*command, "--json")
    found = json.loads(as_json.stdout)
    assert "overlap the period" in tables.stderr and "popularity prior" in tables.stderr
    assert set(found["click"]) == {BY_POPULARITY, UNIFORM}
    assert sum(group["users"] for group in found["click"][UNIFORM]["by_history_length"].values()) == 100
    ours, popular = (found["top_n"]["overall"][name]["MAP"] for name in ("model", "popularity"))
    assert popular["high"] < ours["low"] < ours["value"] < ours["high"]
    assert f"{ours['value']:.4f} ({ours['low']:.4f}-{ours['high']:.4f})" in tables.stdout
    assert tables.stdout.endswith(found["verdict"] + "\n") and "NDCG@10" in found["verdict"]


def test_with_no_later_event_the_validation_figures_are_shown(shop):
    folder, *_ = shop
    result = run(folder / "placed", "--events", folder / "past.parquet")
    assert result.exit_code == 0 and "these are the validation figures" in result.stdout
    assert f"{Model.load(folder / 'placed').manifest.metrics['auc']:.4f}" in result.stdout
    assert "popularity" not in result.stdout


@pytest.mark.parametrize(("events", "test"), [("past", "test"), ("all", None)])
def test_later_impressions_are_scored_with_their_context_and_no_warning(shop, events, test):
    folder, log, late = shop
    model = Model.load(folder / "placed", threads=1)
    scores = []
    for row in np.flatnonzero(late):
        earlier = (log["user_id"] == log["user_id"][row]) & (log["timestamp"] < log["timestamp"][row])
        history, context = log["item_id"][earlier & (log["label"] == 1)], {"placement": log["placement"][row]}
        scores += [*model.score(log["user_id"][row], [log["item_id"][row]], history=history, context=context)]

    found = evaluate([model], Sources(folder / f"{events}.parquet"), test and folder / f"{test}.parquet")

    assert found.warnings == []
    overall = found.click[IMPRESSIONS].overall
    assert overall["model"]["log loss"].value == approx(log_loss(log["label"][late], scores), rel=1e-5)
    assert "log loss" in overall["popularity"] and "log loss" not in overall["item-based CF"]


def test_two_models_are_compared_on_the_same_rows(shop):
    folder, *_ = shop
    blind, placed = (Model.load(folder / name, threads=1) for name in ("blind", "placed"))
    found = evaluate([blind, placed], Sources(folder / "all.parquet"))
    gap = found.click[IMPRESSIONS].gaps["second model"]["model"]
    assert 0 < gap.low < gap.value < gap.high and "The second model beats the first model" in found.verdict
    same = evaluate([placed, placed], Sources(folder / "all.parquet"))
    gap = same.click[IMPRESSIONS].gaps["second model"]["model"]
    assert gap.low == gap.high == 0 and "The second model cannot be told from the first" in same.verdict

    placed.manifest.target = "buy"
    with pytest.raises(UserError, match="predict different things: clicks and buy"):
        evaluate([blind, placed], Sources(folder / "all.parquet"))


def test_a_log_that_begins_after_the_training_is_judged_whole(shop):
    folder, *_ = shop
    found = evaluate([Model.load(folder / "placed", threads=1)], Sources(folder / "test.parquet"))
    assert "Give the earlier events too" in found.warnings[-1] and "baselines" in found.verdict


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--test-from", "soon"], "--test-from: expected ISO 8601"),
        (["--test-from", "2099-01-01"], "leaves no click to predict"),
        (["--test-from", "2025-01-01", "--test", demo.EVENTS], "Give one of them"),
    ],
)
def test_a_bad_start_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        run(demo.MODELS / "rtcn", "--events", demo.EVENTS, *flags)


def test_new_items_are_misses_until_an_items_file_adds_them(clicks, tmp_path):
    model = Model.load(clicks.bundle, threads=1)
    events = log_file(tmp_path / "e.csv", f"u,{model.catalogue.vocabulary.ids[0]},1 u,new,2")
    (tmp_path / "items.csv").write_text("item_id,category\nnew,Coffee")
    without, added = (
        evaluate([model], Sources(events, items), test_from=1_700_000_002_000)
        for items in (None, tmp_path / "items.csv")
    )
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
        draw_cases(load_holdout(Sources(log_file(tmp_path / "e.csv", "u,a,1 u,a,2"))))
