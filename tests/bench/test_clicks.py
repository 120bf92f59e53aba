import json
import re

import numpy as np
import pytest
from pytest import approx
from typer.testing import CliRunner

from penchant.cli import build_app
from penchant.errors import UserError
from penchant.records.feedback import DAY
from penchant.simulation import SPAN, START, Shop, write
from penchant_bench.peers.boosted_trees import ITEM_HALF_LIVES, click_counts, counters
from penchant_bench.quality.split import split
from penchant_train.data.loading import Sources, load_dataset

SHOP = Shop(users=20, items=24)
CUT = START + 0.9 * SPAN
EVENTS = ("past.csv", "earlier.csv", "purchases.csv")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, log, earlier = tmp_path_factory.mktemp("clicks"), SHOP.impressions(5000), SHOP.events(500)
    log["timestamp"] -= log["timestamp"] % DAY - 1000 * log["user_id"]  # a page a day for each user
    log["device"] = log["user_id"] % 2
    for name, rows in {"past": log["timestamp"] <= CUT, "test": log["timestamp"] > CUT}.items():
        write(folder / f"{name}.csv", {column: values[rows] for column, values in log.items()})
    write(folder / "earlier.csv", earlier | {"timestamp": earlier["timestamp"] - SPAN - DAY})
    bought = (log["label"] == 1) & (log["item_id"] % 2 == 0)
    purchases = {name: log[name][bought] for name in ("user_id", "item_id", "timestamp")}
    write(folder / "purchases.csv", purchases | {"behavior": np.full(bought.sum(), "buy")})
    write(folder / "items.csv", SHOP.catalogue())
    (folder / "brief.toml").write_text("epochs = 1\nhistory_length = 4")
    return folder


def parts_of(files, folder, test="test.csv", validate=False):
    sources = Sources([files / name for name in EVENTS], files / "items.csv")
    return split(sources, test and files / test, validate, folder)


def bench(folder, *flags, events=EVENTS, test="test.csv"):
    named = [("events", name) for name in events] + [("test", test), ("items", "items.csv")]
    named += [("config", "brief.toml"), ("out", "report")]
    command = ["bench", "clicks", *(f"--{flag}={folder / name}" for flag, name in named), *flags]
    result = CliRunner().invoke(
        build_app(), [*command, "--context=device", "--candidate-feature=placement"], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return json.loads((folder / "report" / "report.json").read_text())["sections"][0]["parts"]


def test_the_peers_counters_hold_strictly_earlier_rows(files, tmp_path):
    parts = parts_of(files, tmp_path)
    log, clicks = parts.log, parts.log.is_click
    on_pages = clicks & (log.timestamp >= START - DAY)
    found, counts = counters(log, on_pages, 0.2), np.column_stack(click_counts(log, clicks))
    category = log.items.attributes["category"].codes[log.item]
    for row in parts.rows[::7]:
        ages = log.timestamp[row] - log.timestamp
        user, item, kind = (column == column[row] for column in (log.user, log.item, category))
        expected, shown = [], item & (ages > 0) & log.shown
        for half_life in ITEM_HALF_LIVES:
            kept = 0.5 ** (ages.clip(0) / half_life) * item * (ages > 0)
            expected += kept @ log.shown, kept @ on_pages, (kept @ on_pages + 1) / (kept @ log.shown + 5)
        expected += (ages[shown].min(), ages[shown].max()) if shown.any() else (np.nan, np.nan)
        assert found[row, : len(expected)] == approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)
        groups = user, item, user & item, user & kind
        expected = [
            np.sum(clicks & of & (ages > 0) & (ages <= span)) for of in groups for span in (DAY, np.inf)
        ]
        assert counts[row] == approx([*expected, expected[-1] / expected[1]])


@pytest.mark.parametrize(
    ("test", "validate", "shares"),
    [
        ("test.csv", False, (0.9, 1)),
        ("missing.csv", True, (0.72, 0.9)),
        (None, False, (0.63, 0.9)),
        (None, True, (0.5, 0.63)),
    ],
)
def test_training_gets_no_later_row_and_validation_no_row_of_the_test(
    files, tmp_path, test, validate, shares
):
    parts = parts_of(files, tmp_path, test, validate)
    judged, past = parts.log.timestamp[parts.rows], load_dataset(parts.past)
    assert (np.array([judged.min(), judged.max()]) - START) / SPAN == approx(shares, abs=0.03)
    assert past.timestamp.max() < judged.min() and "buy" in past.behavior.values
    assert not validate or parts.log.timestamp.max() == judged.max()
    assert (
        past.timestamp[past.shown].min() >= START - DAY > past.timestamp.min()
    )  # earlier clicks are no showings


def test_each_goal_has_its_own_trees(files):
    [sides] = bench(files, "--side=lightgbm", "--goal=buy")
    assert [(row["outcome"], row["side"]) for row in sides["rows"]] == [
        ("click", "LightGBM"),
        ("buy", "LightGBM"),
    ]
    assert sides["rows"][1]["AUC"] > sides["rows"][0]["AUC"] > 0.6  # only some items sell
    with pytest.raises(UserError, match="--goal: no event is a 'like'"):
        bench(files, "--side=lightgbm", "--goal=like")


def test_a_server_gives_the_scores_of_the_replay_and_both_sides_learn(files):
    [sides] = bench(files, "--goal=buy")
    assert [row["outcome"] for row in sides["rows"]] == ["click"] * 3 + ["buy"] * 3
    aucs = {row["side"]: row["AUC"] for row in sides["rows"][:3]}
    assert list(aucs) == ["Penchant, over HTTP", "Penchant", "LightGBM"]
    assert min(aucs.values()) > 0.6
    assert float(re.search(r"at most (\S+) from", sides["note"])[1]) < 1e-4

    model = files / "report" / "models" / "dien"
    given = f"--model={model}", f"--reference={model}"
    sides, callers = bench(files, "--side=penchant", "--no-http", "--callers", *given)
    assert sides["rows"][0]["AUC"] == aucs["Penchant"]
    assert len({row["AUC"] for row in callers["rows"]} - set(aucs.values())) >= 3


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_servers_that_are_not_waited_for_lose_little(files):
    served, in_process = bench(
        files, "--side=penchant", "--no-wait", "--callers", "--goal=buy", "--attribution-minutes=5"
    )[0]["rows"][:2]
    assert served["AUC"] == approx(in_process["AUC"], abs=0.05)


def test_a_test_file_that_is_not_later_is_refused(files):
    with pytest.raises(UserError, match="must begin after"):
        bench(files, events=["test.csv"], test="past.csv")
    with pytest.raises(UserError, match="--events must hold impressions"):
        bench(files, events=["earlier.csv"])
