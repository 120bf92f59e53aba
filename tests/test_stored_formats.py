"""Files that a release wrote must open in every later one. Add a folder for a new format; change none."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from penchant import Model
from penchant.records.history import Activity, Event, Item
from penchant.scoring.query import Query
from penchant.signals.counters import sums_of
from penchant.signals.units import AT
from penchant_train.export.publishing import export
from penchant_train.models.scorer import Scorer
from support.counting import credits_for
from support.stores import BlockingStore

STORED = Path(__file__).parent / "stored"
MODELS = sorted(path.with_suffix("") for path in STORED.glob("*/*.pt"))
NOW = 1_700_000_000_000
REQUEST = {
    "user_id": "u1",
    "candidates": ["i3", "i4", "new"],
    "history": ["i1", "i2", "i7"],
    "context": {"device": "phone", "hour": 7},
}


@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.parent.name}-{model.name}")
def test_bundles_and_checkpoints_give_the_scores_that_they_gave(model, tmp_path):
    expected = json.loads((model.parent / "scores.json").read_text())[model.name]
    for bundle in (model, export(Scorer.load(model.with_suffix(".pt")), tmp_path)):
        for engine in ("fused", "onnx"):
            np.testing.assert_allclose(
                Model.load(bundle, engine=engine).score(**REQUEST), expected, atol=1e-5
            )


def live_answer(model):
    """Every signal has a value here, so a change in the meaning of any would show."""
    pairs, is_event = np.arange(600) // 3, np.arange(600) % 3 == 2
    credits = credits_for(pairs, [f"i{n}" for n in pairs % 5], NOW - 9000.0 * np.arange(600)[::-1], is_event)
    model.signals.reader.counters.add(*sums_of(credits))
    times = [NOW - 5_000_000, NOW - 70_000, NOW - 70_000]
    activity = Activity(["view", "buy", "view"], times, ["i3", "i4", "i2"], [NOW - 5_001_000, *times[1:]])
    query = Query(
        "u1", REQUEST["candidates"], ["i3", "i2", "i7"], activity=activity, timestamp=NOW, explain=True
    )
    query.features = {name: [0.5, None, -1] for name in model.feature_names}
    answer = model.answer(query)
    assert not np.isnan(answer.signals[0, : AT.audience_lift]).any()
    return answer


@pytest.mark.parametrize("folder", ["format-2", "format-3"])
def test_live_signals_mean_what_they_meant(folder):
    expected = json.loads((STORED / folder / "scores.json").read_text())
    answer = live_answer(Model.load(STORED / folder / "dien"))
    np.testing.assert_allclose(answer.scores, expected["dien, live"], atol=1e-5)
    for goal, chances in expected.get("dien, live goals", {}).items():
        np.testing.assert_allclose(answer.goals[goal], chances, atol=1e-5)


def test_a_sqlite_store_opens_whole(tmp_path):
    with BlockingStore(f"sqlite:///{shutil.copy(STORED / 'format-1' / 'store.sqlite', tmp_path)}") as store:
        assert store.everything() == [
            Event("u1", 1700000000000, "i1", "view"),
            Event("u1", 1700000001000, "i2"),
        ]
        assert store.catch_up()[0] == {"i1": Item("i1", {"category": "c2"}, False)}
