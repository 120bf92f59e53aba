"""The walk-through in docs/importing.md, run as it is written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import support.deepctr  # noqa: F401  keeps the library off the network
from support.servers import environment

PAGE = (Path(__file__).parents[2] / "docs" / "importing.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def test_moving_from_deepctr_ends_in_the_librarys_own_score(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("python")), names)
    assert blocks("text")[0] in capsys.readouterr().err

    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    [commands] = blocks("sh")
    done = subprocess.run(["sh", "-ec", commands], env=environment(PATH=path), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reply = json.loads(done.stdout.splitlines()[-1])
    assert reply["history_length"] == 2
    assert reply["scores"] == pytest.approx(names["theirs"][0], abs=1e-5)
