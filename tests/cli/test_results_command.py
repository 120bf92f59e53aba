"""`penchant results`: its counts, and how often its verdicts are right."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from penchant.cli.results import app
from penchant.records.history import Event, Impression
from penchant.reports.results.statistics import Arm, difference, rate_interval
from penchant.signals import DAY, HOUR
from support.stores import BlockingStore

NOON = 1_772_366_400_000


def simulated_arms(seed, lift=0.0, users=1000):
    """Users differ widely in how much they see and how readily they click. The true rate is 10%."""
    random = np.random.default_rng(seed)
    side = random.random(users) < 0.5
    shown = 10 * np.ceil(random.lognormal(1, 1, users)).astype(int)
    clicks = random.binomial(shown, np.minimum(random.beta(1, 9, users) * (1 + lift * side), 1))
    return [Arm(shown * own, clicks * own) for own in (side, ~side)]


@pytest.mark.parametrize("users", [60, 1000])
def test_two_equal_arms_seldom_get_a_winner(users):
    verdicts = [difference(*simulated_arms(seed, users=users))[2] for seed in range(200)]
    assert 0 < 200 - verdicts.count("not known yet") <= 16


def test_a_planted_lift_is_found():
    verdicts = [difference(*simulated_arms(seed, 0.2, 10_000))[2] for seed in range(50)]
    assert verdicts.count("better") >= 48 and "worse" not in verdicts


def test_an_interval_holds_the_true_rate():
    intervals = np.array([rate_interval(simulated_arms(seed)[0]) for seed in range(200)])
    assert 0.9 <= ((intervals[:, 0] < 0.1) & (intervals[:, 1] > 0.1)).mean() <= 0.99
    low, high = rate_interval(Arm(np.array([1000]), np.array([100])))
    assert low < 0.01 and high > 0.9  # one user says next to nothing


def results(url, *arguments):
    outcome = CliRunner().invoke(app, ["--store", url, *map(str, arguments)], catch_exceptions=False)
    assert outcome.exit_code == 0
    return json.loads(outcome.stdout) if "--json" in arguments else outcome.stdout


def add_traffic(url, model, users, clicked, start=NOON, share=0.5, version=1):
    """Each user sees four items scored 0.1, and the first `clicked` users click one and then buy it."""
    visits = [(f"{model}{start}{number}", start + number % 3 * HOUR) for number in range(users)]
    pages = [
        Impression(*visit, ["a", "b", "c", "d"], None, [0.1] * 4, None, None, model, version, share)
        for visit in visits
    ]
    events = [Event(user, at + 9, "b", kind) for user, at in visits[:clicked] for kind in ("click", "buy")]
    with BlockingStore(url) as store:
        store.add(events, pages)


def test_a_split_is_read_out(store_url, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["penchant", "results", "--store", "redis://:secret@host"])
    new = "<new>"
    add_traffic(store_url, "old", 100, 100, NOON - 9 * DAY, share=1.0)  # a sale, before the test began
    add_traffic(store_url, "old", 200, 40, version=2)
    add_traffic(store_url, new, 210, 105)
    readout = results(store_url, "--json")
    old, other = readout["models"]
    assert (old["model"], old["impressions"], old["clicks"], old["behaviors"]["buy"]) == (
        "old",
        1200,
        140,
        140,
    )
    assert [(each["version"], each["rate"]) for each in old["versions"]] == [(1, 0.25), (2, 0.05)]
    assert (other["predicted_rate"], other["predicted_over_real"]) == pytest.approx((0.1, 0.8))
    assert other["interval"][0] < other["rate"] == 0.125 < other["interval"][1]
    [comparison] = readout["comparisons"]
    assert (comparison["model"], comparison["verdict"], readout["warnings"]) == (new, "better", [])
    assert comparison["difference"] == pytest.approx(0.075)
    assert results(store_url, "--json", "--since", "2026-03-01")["models"][1]["impressions"] == 800

    text = results(store_url, "--split", f"old=90,{new}=10", "--out", tmp_path / "report")
    assert f"{new} is better than old" in text and "do not fit their weights" in text
    page = (tmp_path / "report" / "report.html").read_text()
    assert "<svg" in page and new not in page and "&lt;new&gt;" in page and "secret" not in page


def test_models_that_served_at_different_times_are_not_compared(store_url):
    add_traffic(store_url, "spring", 100, 90, share=None)
    add_traffic(store_url, "summer", 100, 10, NOON + 90 * DAY, share=None)
    add_traffic(store_url, None, 1, 0, share=None, version=None)
    readout = results(store_url, "--json")
    assert readout["comparisons"] == [] and "never served at the same time" in readout["warnings"][0]
    assert "(no model)" in results(store_url)
