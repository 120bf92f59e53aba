import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from penchant import Model
from penchant.bundles.blend import Blend
from penchant.bundles.bundle import FORMAT, MANIFEST, Bundle
from penchant.bundles.repository import versions
from penchant.bundles.repository.publishing import model_folder, publish
from penchant.errors import BundleError, UserError
from support.bundles import publish_random


def rewrite(file, change):
    content = change(file.read_bytes())
    file.unlink()
    file.write_bytes(content)


def edit_manifest(bundle, **fields):
    rewrite(bundle / MANIFEST, lambda text: json.dumps(json.loads(text) | fields).encode())


@pytest.fixture
def bundle(models, tmp_path):
    return shutil.copytree(models / "rtcn" / "1", tmp_path / "rtcn" / "1")


def test_a_version_is_never_used_twice(tmp_path):
    shutil.rmtree(publish_random(tmp_path, "lr"))
    assert publish_random(tmp_path, "lr") == tmp_path / "lr" / "2"


def test_runs_that_publish_at_once_get_versions_of_their_own(bundle):
    manifest, folder = Bundle(bundle).manifest, model_folder(bundle.parents[1], "rtcn")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: publish(folder, lambda draft: manifest, lambda draft: None), range(10)))
    assert versions(folder) == list(range(11, 0, -1))


def test_an_interrupted_export_leaves_nothing(tmp_path):
    def write(draft):
        (draft / "half.npy").write_bytes(b"half")
        raise KeyboardInterrupt

    folder = model_folder(tmp_path, "dien")
    with pytest.raises(KeyboardInterrupt):
        publish(folder, write, lambda draft: None)
    assert [path.name for path in folder.rglob("*")] == [".claimed"]


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", "", "x" * 65])
def test_a_name_cannot_leave_the_models_folder(tmp_path, name):
    with pytest.raises(UserError, match="name"):
        model_folder(tmp_path, name)


def test_damage_to_any_file_is_named(bundle):
    for file in sorted(bundle.iterdir()):
        whole = file.read_bytes()
        rewrite(file, lambda content: content[:-1])
        with pytest.raises(BundleError, match=f"damaged: {file.name}"):
            Model.load(bundle.parent)
        file.unlink()
        with pytest.raises(BundleError, match=f"damaged: {file.name}"):
            Model.load(bundle.parent)
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"blend": Blend.of_sequence(1, 0.01).model_dump()}, "misses a probe"),
        ({"history": {"length": 3, "version": 1}}, "misses a probe"),
        ({"format": FORMAT + 1}, "newer Penchant"),
        ({"history": {"length": 3, "version": 3}}, "newer Penchant"),
        ({"cost": None}, "not a manifest"),
        ({"checksums": {}}, "not a manifest"),
        ({"probes": []}, "not a manifest"),
    ],
)
def test_an_edited_manifest_is_refused(bundle, fields, message):
    edit_manifest(bundle, **fields)
    with pytest.raises(BundleError, match=message):
        Model.load(bundle)


def test_the_newest_sound_version_is_loaded(bundle, caplog):
    for version in ("2", "10", "11"):
        newest = shutil.copytree(bundle, bundle.with_name(version))
    edit_manifest(newest, blend=Blend.of_sequence(1, 1).model_dump())
    assert Model.load(bundle.parent).version == 10
    assert "version 11" in caplog.text


def test_a_loaded_model_outlives_its_folder(bundle):
    model = Model.load(bundle)
    before = model.score("u1", ["i1"])
    shutil.rmtree(bundle)
    np.testing.assert_array_equal(model.score("u1", ["i1"]), before)
    assert model.catalogue.attributes("i1") == {"category": "c1"}


def test_a_wrong_path_says_what_is_there(models, tmp_path):
    with pytest.raises(BundleError, match=r"Name one of .*dien"):
        Model.load(models)
    with pytest.raises(BundleError, match="penchant train"):
        Model.load(tmp_path / "nowhere")
