"""Files that a release wrote must open in every later one. Add a folder for a new format; change none."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from penchant import Model
from penchant.history import Event, Item
from penchant_train.export.publishing import export
from penchant_train.models.scorer import Scorer
from support.stores import BlockingStore

FOLDERS = sorted((Path(__file__).parent / "stored").iterdir())
REQUEST = {
    "user_id": "u1",
    "candidates": ["i3", "i4", "new"],
    "history": ["i1", "i2", "i7"],
    "context": {"device": "phone", "hour": 7},
}

pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@pytest.mark.parametrize("kind", ["dien", "rtcn", "deepfm"])
def test_bundles_and_checkpoints_give_the_scores_that_they_gave(folder, kind, tmp_path):
    expected = json.loads((folder / "scores.json").read_text())[kind]
    for bundle in (folder / kind, export(Scorer.load(folder / f"{kind}.pt"), tmp_path)):
        for engine in ("fused", "onnx"):
            np.testing.assert_allclose(
                Model.load(bundle, engine=engine).score(**REQUEST), expected, atol=1e-5
            )


def test_a_sqlite_store_opens_whole(folder, tmp_path):
    with BlockingStore(f"sqlite:///{shutil.copy(folder / 'store.sqlite', tmp_path)}") as store:
        assert store.everything() == [
            Event("u1", 1700000000000, "i1", "view"),
            Event("u1", 1700000001000, "i2"),
        ]
        assert store.catch_up()[0] == {"i1": Item("i1", {"category": "c2"}, False)}
