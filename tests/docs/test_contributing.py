"""docs/contributing.md, followed as a newcomer would."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.servers import environment

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("section", ["Follow a request", "Follow a click"])
def test_a_way_through_the_code_names_what_is_there(section):
    places = re.findall(r"`([\w.]+)` in `([\w/]+\.py)`", PAGE.split(f"## {section}")[1].split("## ")[0])
    assert places
    for names, file in places:
        source = (ROOT / "service" / "penchant" / file).read_text(encoding="utf-8")
        assert all(re.search(rf"(class|def) {name}\b", source) for name in names.split(".")), names


def test_a_new_kind_of_model_takes_two_files(tmp_path):
    shutil.copytree(ROOT / "model_export", tmp_path / "model_export")
    (tmp_path / "service").symlink_to(ROOT / "service")
    models = tmp_path / "model_export" / "penchant_train" / "models"
    network, entry = blocks("python")
    (models / "newest.py").write_text(network)
    kinds = models / "kinds.py"
    kinds.write_text(kinds.read_text().replace("KINDS = {\n", "KINDS = {\n" + entry))

    variables = environment(
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        PYTHONPATH=os.pathsep.join([str(tmp_path / "model_export"), str(ROOT / "service")]),
    )
    [commands] = blocks("sh")
    done = subprocess.run(
        ["sh", "-ec", commands], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    reply = json.loads(done.stdout.splitlines()[-1])
    assert (reply["model"], reply["history_length"], reply["unknown_items"]) == ("newest", 1, [])
    assert 0 < reply["scores"][0] < 1
