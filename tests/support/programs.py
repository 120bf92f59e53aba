"""Outside programs that tests need."""

import fcntl
import functools
import shutil
import subprocess
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"


@functools.cache
def find_program(name, conda_package):
    """The path of `name`: from PATH, else installed from conda-forge. Failing both, the test is skipped."""
    if found := shutil.which(name):
        return found
    prefix = TOOLS / conda_package
    program = prefix / "bin" / name
    problem = ""
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{conda_package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another test process may be half-way through installing it
        if not program.exists() and (micromamba := shutil.which("micromamba")):
            shutil.rmtree(prefix, ignore_errors=True)
            channel = ["--override-channels", "--channel", "conda-forge"]
            command = [micromamba, "create", "--yes", "--quiet", "--prefix", prefix, *channel, conda_package]
            result = subprocess.run(command, capture_output=True, text=True, timeout=900)
            problem = f" (micromamba could not: {result.stderr.strip()[-300:]})"
    if not program.exists():
        pytest.skip(f"install {name}, for example from conda-forge's {conda_package} package{problem}")
    return str(program)
