"""How the signals reach a score: they fade with the traffic, and probes check their network."""

import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from penchant import Model
from penchant.bundles.blend import Blend, Terms
from penchant.bundles.bundle import MANIFEST, Card, seal
from penchant.errors import BundleError
from penchant.records.feedback import MINUTE
from penchant.records.history import Activity, HistoryRule
from penchant.scoring.query import Query
from penchant.signals.counters import EMPTY, FIRST, NEWEST, OVERALL, SHOWN, SPANS, ItemCounters
from penchant.system.hashing import keys_of
from penchant_train.export.publishing import export
from penchant_train.models.random_weights import random_scorer

ITEMS = [f"i{n}" for n in range(20)]
FLOOR = 100.0


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """As for click rates: with no counters and plain ids, the signals' network has no weight."""
    scorer = random_scorer(items=len(ITEMS), signals=True)
    card = scorer.card
    card.history = HistoryRule(card.history.length, window=card.history.window, impressions=256)
    card.signals.base_rate, card.signals.floors = 0.1, [[FLOOR] + [1.0] * (SPANS - 1)] * 3
    rows = {"complete": Terms(1, 0.3, 0, -1), "stale": Terms(0.3, 0.3, 0, -2), "no_store": Terms(0, 1, 0, -1)}
    card.blend = Blend(rows={name: (terms, terms) for name, terms in rows.items()})
    return export(scorer, tmp_path_factory.mktemp("models"))


def fill_counters(model, now):
    """With four times the floor's traffic."""
    records = np.tile(EMPTY, (len(ITEMS) + 1, 1))
    records[:, NEWEST], records[:, FIRST], records[:, SHOWN:] = now, now - 1e7, 4 * FLOOR / len(ITEMS)
    records[-1, SHOWN:] = 4 * FLOOR
    model.signals.reader.counters = ItemCounters()
    model.signals.reader.counters.add(keys_of([*ITEMS, OVERALL]), records)


def test_scores_move_gradually_after_traffic_stops(bundle):
    model, activity = Model.load(bundle), Activity([], [], [], [])
    fill_counters(model, 0)
    queries = (Query("u1", ITEMS, activity=activity, timestamp=minute * MINUTE) for minute in range(100))
    means = np.array([model.answer(query).scores.mean() for query in queries])
    fall = means[0] - means[-1]
    assert fall > 0.3 * means[0]
    assert np.abs(np.diff(means)).max() < fall / 15
    assert means[29] == pytest.approx(means[0], rel=0.05)  # still above the floor


@pytest.mark.parametrize(("quiet_minutes", "readable"), [(29, 1), (52.5, 0.5), (76, 0)])
def test_a_model_tells_how_much_of_the_counters_it_reads(bundle, quiet_minutes, readable):
    model = Model.load(bundle)
    fill_counters(model, time.time() * 1000 - quiet_minutes * MINUTE)
    assert model.signals.reader.readable() == pytest.approx(readable, abs=0.02)


@pytest.mark.parametrize("quiet_minutes", [0, 52, 100])
def test_a_sequence_model_without_weight_changes_no_score_by_being_left_out(bundle, quiet_minutes):
    model = Model.load(bundle)
    model.manifest.blend.rows["complete"] = (Terms(1, 0, 0, -1), Terms(1, 0, 0, -1))
    fill_counters(model, 0)
    activity = Activity([], [], [], [])
    query = Query("u1", ITEMS, activity=activity, timestamp=quiet_minutes * MINUTE)
    always_run = model.answer(replace(query, explain=True))
    assert model.answer(query).scores == pytest.approx(always_run.scores, abs=1e-6)


def test_the_probes_check_the_signals_network(bundle, tmp_path):
    manifest, copy = Model.load(bundle).manifest, shutil.copytree(bundle, tmp_path / "dien" / "1")
    tensors = load_file(copy / "signals.safetensors")
    tensors["curves"][-1] += 1
    for name in ("signals.safetensors", MANIFEST):
        (copy / name).unlink()
    save_file(tensors, copy / "signals.safetensors")
    seal(copy, manifest)
    with pytest.raises(BundleError, match="misses a probe"):
        Model.load(copy)


def test_a_released_cards_scale_and_shift_are_folded_into_its_rows():
    row = {"new": [1, 2, 3, 4], "repeat": [5, 6, 7, 8]}
    signals = {"base_rate": 0.1, "floors": []} | dict.fromkeys(
        ["complete", "clicks_only", "plain_ids", "stale"], row
    )
    card = Card(kind="dien", history=HistoryRule(5), labels="sampled", signals=signals, scale=2, shift=-1)
    assert card.blend.rows["no_store"] == ((2, 4, 6, 7), (10, 12, 14, 15))
