"""`penchant` command lines, run in this process."""

import json
import sys
from typing import NamedTuple

import pytest

from penchant.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def penchant(tmp_path, monkeypatch, capsys):
    """`penchant("promote models/dien/2").code`, in the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["penchant", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
