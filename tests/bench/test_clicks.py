import json
import re

import numpy as np
import pytest
from pytest import approx
from typer.testing import CliRunner

from penchant.cli import build_app
from penchant.errors import UserError
from penchant.simulation import SPAN, START, Shop, write
from penchant_bench.peers.boosted_trees import HOUR, ITEM_HALF_LIVES, counters
from penchant_train.data.dataset import Sources, load_dataset

SHOP = Shop(users=20, items=24)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("clicks"), SHOP.impressions(5000)
    log["timestamp"] -= log["timestamp"] % int(24 * HOUR)  # so that pages form, and share their times
    late = log["timestamp"] > START + 0.9 * SPAN
    for name, rows in {"past": ~late, "test": late}.items():
        write(folder / f"{name}.csv", {column: values[rows] for column, values in log.items()})
    write(folder / "items.csv", SHOP.catalogue())
    (folder / "brief.toml").write_text("epochs = 1\nhistory_length = 4")
    return folder


def bench(folder, **named):
    flags = [f"--{flag}={folder / name}" for flag, name in named.items()]
    command = ["bench", "clicks", *flags, "--context", "placement", "--out", str(folder / "report")]
    return CliRunner().invoke(build_app(), command, catch_exceptions=False)


def test_the_peers_counters_hold_strictly_earlier_rows(files):
    log = load_dataset(Sources(files / "test.csv"))
    found = counters(log, 0.2)
    for row in range(0, len(log.item), 7):
        earlier = (log.item == log.item[row]) & (log.timestamp < log.timestamp[row])
        ages, expected = log.timestamp[row] - log.timestamp[earlier], []
        for half_life in ITEM_HALF_LIVES:
            kept = 0.5 ** (ages / half_life)
            shown, clicked = kept.sum(), kept @ log.clicked[earlier]
            expected += shown, clicked, (clicked + 1) / (shown + 5)
        expected += (ages.min(), ages.max()) if len(ages) else (np.nan, np.nan)
        assert found[row, : len(expected)] == approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)


def test_a_server_gives_the_scores_of_the_replay_and_both_sides_learn(files):
    result = bench(files, events="past.csv", test="test.csv", items="items.csv", config="brief.toml")
    sides, callers = json.loads((files / "report" / "report.json").read_text())["sections"][0]["parts"]
    aucs = {row[""]: row["AUC"] for row in sides["rows"]}
    assert list(aucs) == ["Penchant, over HTTP", "Penchant", "Penchant's signals alone", "LightGBM"]
    assert min(aucs.values()) > 0.6
    assert float(re.search(r"at most (\S+) from", result.stdout)[1]) < 1e-4
    assert len({row["AUC"] for row in callers["rows"] if row["model"] == "this"} - set(aucs.values())) >= 3


def test_a_test_file_that_is_not_later_is_refused(files):
    with pytest.raises(UserError, match="must begin after"):
        bench(files, events="test.csv", test="past.csv")
