"""The wheel, installed as a user would: outside the checkout, and without torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.servers import Server, environment, eventually

ROOT = Path(__file__).parents[2]


def test_help_imports_nothing_heavy():
    heavy = "{'numpy', 'torch', 'pydantic', 'duckdb', 'redis', 'onnxruntime', 'numba', 'fastapi'}"
    script = f"import sys; from penchant.cli import build_app; build_app(); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("line", ["train --model lr --out m", "evaluate m", "study --out s"])
def test_without_the_extra_a_command_prints_the_install_line(line, tmp_path):
    absent = ["torch", "onnx", "scipy", "sklearn", "matplotlib", "jinja2", "filelock"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import penchant.cli as c; c.main()"
    command = [sys.executable, "-c", script, *line.split(), "--events", "log.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install '.[train]'" in done.stderr


@pytest.mark.slow
def test_the_wheel_runs_the_demo_without_torch(tmp_path):
    programs = tmp_path / "venv" / "bin"
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    install = ["install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([programs / "pip", *install, *tmp_path.glob("*.whl")], check=True)

    command = ("sh", "-c", 'exec "$@" > stdout', "sh", programs / "penchant", "demo")
    with Server(None, tmp_path, command=command):
        line = eventually((tmp_path / "stdout").read_text)
        reply = json.loads(subprocess.check_output(["sh", "-c", line], env=environment(no_proxy="*")))
    assert len(reply["scores"]) == 3

    train = [programs / "penchant", "train", "--events", "log.csv", "--model", "dien", "--out", "models"]
    refused = subprocess.run(train, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 2 and "pip install '.[train]'" in refused.stderr
