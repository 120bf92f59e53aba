"""`--keep-versions`, on a disk and in a bucket."""

from pathlib import Path

import pytest

from penchant.bundles.repository import versions
from penchant.bundles.repository.pruning import prune
from penchant.bundles.repository.storage import storage_of
from support.apps import make_app, running
from support.bundles import publish_random
from support.impression_logs import pages, write_log


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return publish_random(tmp_path_factory.mktemp("bundles"), "lr")


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    if request.param == "disk":
        return tmp_path / "models/lr"
    request.getfixturevalue("quirky_s3")
    return Path("s3://shop/models/lr")


@pytest.fixture
def fill(folder, bundle):
    def put(*places):
        for place in map(str, places):
            for file in bundle.iterdir():
                storage_of(folder).put_file(file, folder / place / file.name)
            storage_of(folder).put_file(file, folder / "checkpoints" / f"{Path(place).name}.pt")

    return put


def write(file, text, tmp_path):
    (tmp_path / "source").write_text(text)
    storage_of(file).put_file(tmp_path / "source", file)


def left(folder):
    checkpoints = sorted(int(name[:-3]) for name in storage_of(folder).files(folder / "checkpoints"))
    assert checkpoints == sorted(versions(folder) + versions(folder / "_held"))
    return checkpoints


def test_old_versions_go_but_not_the_pinned_ones(folder, fill, tmp_path):
    fill(1, 2, 3, "_held/4", 5, 6, "_held/7", "_held/8", "_held/9")
    write(folder / "pin", "2", tmp_path)
    assert prune(folder, 2, servers_pin=3) == [1, 4, 7]
    assert left(folder) == [2, 3, 5, 6, 8, 9]
    assert prune(folder, 2, servers_pin=3) == []


def test_the_version_that_serves_in_place_of_damaged_ones_stays(folder, fill, tmp_path):
    fill(1, 2, 3, 4)
    for version in (3, 4):
        write(folder / f"{version}/items.json", "rotten", tmp_path)
    prune(folder, 1)
    assert left(folder) == [2, 4]


@pytest.mark.parametrize("folder", ["disk"], indirect=True)
def test_a_version_stays_for_as_long_as_a_server_has_it(folder, fill, tmp_path):
    fill(1, 2, 3)
    with running(make_app(folder.parent, tmp_path, engine="onnx", pin="lr=1")):
        assert prune(folder, 1) == [2]


@pytest.mark.parametrize("folder", ["bucket"], indirect=True)
def test_commands_prune_and_only_warn_if_they_cannot(
    folder, fill, quirky_s3, penchant, tmp_path, monkeypatch
):
    fill(1, 2, "_held/3")
    write_log(tmp_path / "log.csv", pages(0, 200))
    monkeypatch.setenv("PENCHANT_PIN", "lr=1")
    options = "--out s3://shop/models --force --keep-versions 1"
    made = penchant(f"train --model lr --epochs 1 --no-signals --events log.csv {options}")
    assert made.code == 0 and "Removed old versions: 2, 3." in made.err
    assert left(folder) == [1, 4]

    quirky_s3.denies = lambda method, _: method == "DELETE"
    done = penchant(f"export {made.json['checkpoint']} {options}")
    assert done.code == 0 and "cannot remove old versions" in done.err
    quirky_s3.denies = lambda *_: False
    write(folder / "pin", "four", tmp_path)
    assert "holds no version number" in penchant(f"export {made.json['checkpoint']} {options}").err
    assert left(folder) == [1, 4, 5, 6]

    write(folder / "pin", "4", tmp_path)
    fill("_held/7")
    assert penchant("promote s3://shop/models/lr/7 --keep-versions 1").code == 0
    assert left(folder) == [1, 4, 7]
