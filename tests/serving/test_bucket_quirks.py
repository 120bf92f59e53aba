"""Storage that differs from Amazon's, narrow rights, and other people's keys."""

from pathlib import Path

import pytest

from penchant import Model
from penchant.bundles.repository import model_names, pinned_version, publishing, versions
from penchant.errors import BucketRefusal
from support.apps import make_app, running
from support.bundles import publish_random

MODELS = Path("s3://shop/models")


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    return [publish_random(folder, "lr", seed=seed) for seed in range(2)]


def put(s3, bundle, place):
    s3.objects |= {f"models/{place}/{file.name}": file.read_bytes() for file in bundle.iterdir()}


@pytest.mark.parametrize("may_delete", [True, False])
@pytest.mark.parametrize(("serving", "promoted"), [(1, 2), (3, 4)])
def test_promote_publishes_once(quirky_s3, bundles, penchant, may_delete, serving, promoted):
    put(quirky_s3, bundles[0], f"lr/{serving}")
    put(quirky_s3, bundles[1], "lr/_held/2")
    quirky_s3.denies = lambda method, _: method == "DELETE" and not may_delete
    quirky_s3.missing_status = 403
    first, again = (penchant("promote s3://shop/models/lr/2") for _ in range(2))
    assert (first.code, first.json) == (0, {"bundle": f"s3://shop/models/lr/{promoted}"})
    assert again.code == 2 if may_delete else again.json == first.json
    assert versions(MODELS / "lr") == [promoted, serving]
    assert versions(MODELS / "lr/_held") == ([] if may_delete else [2])


def test_storage_that_ignores_conditional_writes_is_refused_before_training(quirky_s3, penchant):
    quirky_s3.conditional_writes = False
    for _ in range(2):
        done = penchant("train --model lr --events absent.csv --out s3://shop/models")
        assert done.code == 2 and "ignores conditional writes" in done.err


@pytest.mark.parametrize(
    "keys",
    [["/a"], ["lr//a"], ["lr/1//a"], ["lr/../a"], ["notes//a"], ["notes//a", "notes/b//c"], ["notes/a\r"]],
)
def test_an_odd_key_stops_no_model(quirky_s3, bundles, tmp_path, keys):
    put(quirky_s3, bundles[0], "lr/1")
    quirky_s3.objects |= {f"models/{key}": b"" for key in keys}
    assert model_names(MODELS) == ["lr"]
    with running(make_app(MODELS, tmp_path, engine="onnx")) as server:
        assert server.post("/v1/score", user_id="u", candidates=["i1"])["version"] == 1


def test_a_403_means_missing_only_for_what_is_not_listed(quirky_s3, bundles):
    quirky_s3.missing_status = 403
    put(quirky_s3, bundles[0], "lr/1")
    quirky_s3.objects["models/lr/2/half-uploaded"] = b""
    assert Model.load(MODELS / "lr", engine="onnx").version == 1
    quirky_s3.objects["models/lr/pin"] = b"1"
    quirky_s3.denies = lambda _, key: key.endswith("pin")
    with pytest.raises(BucketRefusal, match="pin was refused"):
        pinned_version(MODELS / "lr")


def test_a_failed_upload_names_only_a_checkpoint_that_lasts(quirky_s3, tmp_path, monkeypatch):
    (checkpoint := tmp_path / "unpublished.pt").write_bytes(b"weights")
    advice = publishing.rescue(checkpoint, MODELS / "lr")
    assert "export s3://shop/models/lr/checkpoints/unpublished.pt --out s3://shop/models --name lr" in advice
    assert quirky_s3.objects == {"models/lr/checkpoints/unpublished.pt": b"weights"}
    quirky_s3.denies = lambda *_: True
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert str(checkpoint) in publishing.rescue(checkpoint, MODELS / "lr")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert "unpublished" not in publishing.rescue(checkpoint, MODELS / "lr")
