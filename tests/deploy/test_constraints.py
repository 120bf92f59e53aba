"""Every install resolves against the public index, where torch needs other packages than a CPU build does.

Only the packages' metadata is fetched.
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.sampling import sampled
from support.servers import environment

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST, *_, NEWEST = re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["classifiers"]))
PLATFORMS = ("x86_64-manylinux_2_34", "aarch64-manylinux_2_34", "aarch64-apple-darwin")


def pins(text):
    lines = [line for line in text.splitlines() if not line.startswith("#")]
    return {(pin.name, str(pin.specifier)) for pin in map(Requirement, lines)}


def resolve(platform, python, *flags):
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--constraint=constraints.txt"]
    command += [f"--python-platform={platform}", f"--python-version={python}", "--no-python-downloads"]
    command += ["--no-annotate", "--only-binary=:all:"]
    if "darwin" in platform and python == "3.11":
        command += ["--no-binary=gevent"]  # it has no wheel there, so pip compiles it
    variables = environment(MACOSX_DEPLOYMENT_TARGET="15.0")
    result = subprocess.run([*command, *flags], cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, f"{flags}: {result.stderr}"
    return pins(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("python", sampled([OLDEST, NEWEST], OLDEST))
@pytest.mark.parametrize("platform", sampled(PLATFORMS, "x86_64-manylinux_2_34"))
def test_every_install_resolves_to_pinned_versions_with_one_onnx_runtime(platform, python):
    pinned = pins((ROOT / "constraints.txt").read_text())
    extras = [[f"--extra={extra}"] for extra in PROJECT["optional-dependencies"]]
    for flags in ([], *extras, ["--all-extras"]):
        resolved = resolve(platform, python, *flags)
        assert resolved <= pinned, f"{flags}: run `make constraints`"
        assert sum(name.startswith("onnxruntime") for name, _ in resolved) == 1, flags
